"""Which way of calling slides a model's rule asks for."""

from pachi.aggregate.attention import AttentionCaller
from pachi.aggregate.call import SlideCaller
from pachi.aggregate.lesions import LesionCaller
from pachi.aggregate.thresholds import ThresholdCaller
from pachi.models.rules import Pooling, Rule


def caller_of(rule: Rule) -> SlideCaller:
    if isinstance(rule, Pooling):
        return AttentionCaller(rule)
    return LesionCaller(rule, rule.fit) if rule.fit else ThresholdCaller(rule)
