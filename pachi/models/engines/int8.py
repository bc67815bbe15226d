"""Convolutions in 8-bit integers, from the ranges that their inputs took on a model's own tiles.

Each input channel gets a step of its own, which the weights take over. With one step for a whole
layer, a few loud channels would leave the rest a handful of levels.
"""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from pachi._plumbing.files import file_digest
from pachi._plumbing.pixels import Array
from pachi.errors import InputError
from pachi.models.engines import runtime

# By a hash of a layer's weights, since the runtime's names and order may change between releases:
# the lowest, highest and mean value of each input channel, and its variance.
Ranges = dict[str, Array]

INPUT_STEPS = 255
# Processors without VNNI add the products of two neighbouring channels in 16 bits. If their weights
# add up to no more than this, that cannot overflow, and every processor gives the same sums.
PAIR_STEPS = 127
INPUT_SHARES = np.linspace(0, 1, 11)  # Of the channels' unevenness, that may move to the weights.
COSTLY_SHARE = 0.01  # Of a network's arithmetic.
MIN_WEIGHT_SHARE = 0.5  # Of a network's weights, that must be in such layers for any gain.

_WITHIN = (1, 2, 3)  # An output channel's weights.
_ops = runtime.openvino.opset13


def _constant(port: Any) -> Array | None:
    node = port.get_node()
    return np.asarray(node.get_data()) if node.get_type_name() == "Constant" else None


def _layers(graph: Any) -> dict[str, tuple[Any, Array]]:
    """The dense convolutions with their weights, but for the first, which reads the pixels."""
    nodes = [node for node in graph.get_ordered_ops() if node.get_type_name() == "Convolution"]
    return {
        hashlib.sha256(weights.tobytes()).hexdigest()[:16]: (node, weights)
        for node in nodes
        if (weights := _constant(node.input_value(1))) is not None and weights.shape[1] > 3
    }


def can_gain(graph: Any) -> bool:
    """False for a transformer, whose embeddings int8 would also move too far."""
    constants = [node for node in graph.get_ops() if node.get_type_name() == "Constant"]
    total = sum(int(np.prod(node.shape)) for node in constants)
    return sum(weights.size for _, weights in _layers(graph).values()) > MIN_WEIGHT_SHARE * total


def measure_ranges(graph: Any, tiles: Iterable[Array], workers: int) -> Ranges:
    layers, axes = _layers(graph), _ops.constant(np.array([0, 2, 3]))

    def moments(values: Any) -> Any:
        extremes = _ops.reduce_min(values, axes), _ops.reduce_max(values, axes)
        means = (_ops.reduce_mean(v, axes) for v in (values, _ops.multiply(values, values)))
        return _ops.result(_ops.concat([*extremes, *means], 0))

    outputs = [moments(node.input_value(0)) for node, _ in layers.values()]
    watch = runtime.load(runtime.openvino.Model(outputs, graph.get_parameters()), workers)
    with ThreadPoolExecutor(workers) as pool:
        seen = list(pool.map(lambda tile: watch(tile[None]), tiles))
    ranges = {}
    for key, rows in zip(layers, zip(*seen, strict=True), strict=True):
        low, high, *means = np.stack(rows).reshape(len(rows), 4, -1).transpose(1, 0, 2)
        mean, square = np.mean(means, axis=1)
        ranges[key] = np.stack([low.min(axis=0), high.max(axis=0), mean, square - mean**2])
    return ranges


def choices(graph: Any, ranges: Ranges) -> list[Ranges]:
    """Which layers to try, from the fastest choice on.

    The first layers round worst. And a few costly layers give much of the gain for few roundings.
    """
    costs = {
        key: w.size * np.prod(list(node.shape)[2:]) for key, (node, w) in _layers(graph).items()
    }
    keys, least = list(ranges), COSTLY_SHARE * sum(costs.values())
    costly = [key for key in keys if costs[key] >= least]
    chosen = dict.fromkeys(map(tuple, (keys, keys[2:], *(costly[n:] for n in (0, 4, 8, 16)))))
    return [{key: ranges[key] for key in own} for own in chosen if own]


def load_ranges(path: Path, sha256: str) -> Ranges:
    if not path.is_file() or file_digest(path) != sha256:
        raise InputError(f"{path} is missing or is not the file that model.json describes.")
    return load_file(path)


def _floats(values: Any) -> Any:
    return _ops.constant(np.asarray(values, np.float32))


def _add_bias(node: Any, shift: Array) -> None:
    readers = list(node.output(0).get_target_inputs())
    follower = readers[0].get_node()
    is_bias = len(readers) == 1 and follower.get_type_name() == "Add"
    if is_bias and (bias := _constant(follower.input_value(1))) is not None:
        follower.input(1).replace_source_output(_floats(bias + shift).output(0))
        return
    shifted = _ops.add(node, _floats(shift))
    for reader in readers:
        reader.replace_source_output(shifted.output(0))


def _units(weights: Array) -> Array:
    """For each output channel, the value of one step of its weights."""
    even = np.pad(weights, ((0, 0), (0, weights.shape[1] % 2), (0, 0), (0, 0)))
    first, second = even[:, 0::2], even[:, 1::2]
    most = np.maximum(np.abs(first + second), np.maximum(np.abs(first), np.abs(second)))
    return np.asarray(most.max(axis=_WITHIN, keepdims=True) / PAIR_STEPS + 1e-30)


def _steps(weights: Array, width: Array, variance: Array) -> Array:
    """For each input channel, the step with which rounding is expected to do least harm."""
    largest = np.abs(weights).max(axis=_WITHIN, keepdims=True) + 1e-30
    reach = (np.abs(weights) / largest).max(axis=(0, 2, 3), keepdims=True).clip(1e-3)
    energy = (weights**2).sum(axis=(0, 2, 3), keepdims=True)

    def harm(step: Array) -> float:
        by_weights = (_units(weights * step) ** 2).sum() * (variance / step**2).sum()
        return float((energy * step**2).sum() + weights[0, 0].size * by_weights)

    shapes = (width**share / reach ** (1 - share) for share in INPUT_SHARES.tolist())
    return np.asarray(min((s * (width / s).max() / INPUT_STEPS for s in shapes), key=harm))


def _quantise(node: Any, weights: Array, ranges: Array) -> None:
    low, high, mean, variance = ranges[:, None, :, None, None]
    if any(node.get_attributes()["pads_begin"] + node.get_attributes()["pads_end"]):
        if low.min() < 0:
            return  # Padding would read as the lowest value, where it must be zero.
        low = np.zeros_like(low)
    step = _steps(weights, (high - low).clip(1e-6), variance)
    unit = _units(weights * step)
    integers = np.round(weights * step / unit)
    # The bias makes up for the inputs' shift, and for what rounding does to the mean output.
    shift = (weights * mean - integers * unit * (mean - low) / step).sum(axis=_WITHIN)

    limits = map(_floats, (low, low + INPUT_STEPS * step, 0, INPUT_STEPS))
    inputs = _ops.fake_quantize(node.input_value(0), *limits, INPUT_STEPS + 1)
    node.input(0).replace_source_output(inputs.output(0))
    stored = _ops.convert(_ops.constant(integers.astype(np.int8)), "f32")
    node.input(1).replace_source_output(_ops.multiply(stored, _floats(unit)).output(0))
    _add_bias(node, shift[None, :, None, None])


def quantised(graph: Any, ranges: Ranges) -> Any:
    """A layer without ranges stays in floating point."""
    graph = graph.clone()
    layers = _layers(graph)
    if not ranges.keys() <= layers.keys():
        raise ValueError("its layers are not those that were calibrated")
    for key, own in ranges.items():
        _quantise(*layers[key], own)
    graph.validate_nodes_and_infer_types()
    return graph
