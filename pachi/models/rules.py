"""What a model records of how its tiles make a slide call. ``pachi.aggregate`` applies it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from pachi.errors import InputError

THRESHOLDS = ("min_confidence", "min_area_mm2", "min_fraction", "focus_confidence", "max_risk")


@dataclass(frozen=True)
class LesionFit:
    """From a slide's lesions to its probabilities; see ``pachi.aggregate.lesions``."""

    levels: list[float]  # The tile probabilities at which lesions are outlined.
    # For each class above the background: a constant, a weight for each level, and one for tissue.
    weights: list[list[float]]
    max_risk: float  # The greatest chance that a call of tumour may have of being wrong.


@dataclass(frozen=True)
class CallRule:
    """For a model of tiles. Without a ``fit``, as up to format 3, its thresholds alone decide."""

    # Category classes from the background up to the most severe. The last tier's are tumour.
    tiers: list[list[str]]
    # For each tier above the background, the probability that makes a tile confident.
    confidence: list[float]
    min_area_mm2: float
    min_fraction: float
    certain_area_mm2: float
    focus_confidence: float  # The probability of tumour that makes a tile suspicious.
    # The subtypes that fit a category, and the probability from which one is named, if any.
    subtypes: dict[str, list[str]] = field(default_factory=dict)
    subtype_confidence: dict[str, float | None] = field(default_factory=dict)
    fit: LesionFit | None = None

    def overridden(self, thresholds: Mapping[str, float | None]) -> CallRule:
        """With those of the user's THRESHOLDS that are set, each exactly as it was set."""
        given = {name: value for name, value in thresholds.items() if value is not None}
        # A tile that is confident is suspicious too, so the one that is not set gives way.
        focus = given.get("focus_confidence", self.focus_confidence)
        confident = given.get("min_confidence", max(self.confidence[-1], focus))
        if "focus_confidence" in given and focus > confident:
            raise InputError(
                f"focus_confidence={focus:g} is above min_confidence={confident:g}, but a "
                "confident tile must be a suspicious one. Leave one of them out."
            )
        if "max_risk" in given and not self.fit:
            raise InputError(
                "max_risk= has no effect on this model, which calls slides by thresholds alone. "
                "Set focus_confidence=, or train it again."
            )
        return replace(
            self,
            confidence=[*self.confidence[:-1], confident],
            focus_confidence=min(focus, confident),
            min_area_mm2=given.get("min_area_mm2", self.min_area_mm2),
            min_fraction=given.get("min_fraction", self.min_fraction),
            fit=self.fit and replace(self.fit, max_risk=given.get("max_risk", self.fit.max_risk)),
        )

    @property
    def tumour(self) -> list[str]:
        return self.tiers[-1]

    @property
    def thresholds(self) -> dict[str, float | None]:
        """Under the names of their settings, as the tables record them."""
        values = self.confidence[-1], self.min_area_mm2, self.min_fraction, self.focus_confidence
        others = {
            f"min_confidence_{tier[0]}": None if self.fit else level
            for tier, level in zip(self.tiers[1:-1], self.confidence, strict=False)
        }
        risk = self.fit.max_risk if self.fit else None
        return {
            **dict(zip(THRESHOLDS, (*values, risk), strict=True)),
            **others,
            "certain_area_mm2": self.certain_area_mm2,
        }


@dataclass(frozen=True)
class Pooling:
    """For a slide-level model; see ``pachi.aggregate.attention``."""

    target: str  # The column of the sheet that it learnt.
    labels: list[str]  # The `labels` setting that it was trained with.
    tumour_only: bool  # It pools the default model's foci alone, and its class is their subtype.
    min_confidence: float | None  # From which a class is named. None if that was never reliable.
    foci_from: str | None = None  # The hash of the default model whose foci it was trained on.

    def overridden(self, thresholds: Mapping[str, float | None]) -> Pooling:
        given = thresholds.get("min_confidence")
        return self if given is None else replace(self, min_confidence=given)

    @property
    def tumour(self) -> list[str]:
        """Its classes have no order."""
        return []

    @property
    def thresholds(self) -> dict[str, float | None]:
        return {"min_confidence": self.min_confidence}


Rule = CallRule | Pooling
