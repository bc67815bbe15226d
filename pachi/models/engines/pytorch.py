"""The PyTorch engine: half precision on CUDA, and the fp32 reference on a CPU."""

import copy
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from pachi._plumbing.sizes import TILE_PX
from pachi.errors import JobError
from pachi.models.engines.base import HEAD_OUTPUTS, Scores, in_batches, join

log = logging.getLogger(__name__)

CPU_BATCH = 8
MAX_GPU_BATCH = 256
GPU_BYTES_PER_TILE = 40 * 2**20  # An estimate with room to spare; a wrong one only costs a retry.


def fold_batch_norm(network: nn.Module) -> int:
    """Fold each batch norm that alone consumes a convolution's output into it. Returns how many.

    Pairs are found by running the network and watching the autograd graph, which works for any
    timm model, traceable or not.
    """
    convolutions: dict[Any, nn.Conv2d] = {}
    norms: list[tuple[Any, nn.BatchNorm2d]] = []

    def watch(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if type(module) is nn.Conv2d:
            convolutions[output.grad_fn] = module
        elif isinstance(module, nn.BatchNorm2d):
            norms.append((inputs[0].grad_fn, module))

    hooks = [module.register_forward_hook(watch) for module in network.modules()]
    with torch.enable_grad():
        output = network(torch.zeros(1, 3, TILE_PX, TILE_PX, requires_grad=True))
    for hook in hooks:
        hook.remove()
    consumers: dict[Any, int] = {}
    unvisited = [output.grad_fn]
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            consumers[node] = consumers.get(node, 0) + 1
            if node is not None and consumers[node] == 1:
                unvisited.append(node)
    pairs = [
        (convolutions[node], norm)
        for node, norm in norms
        if node in convolutions and consumers.get(node) == 1
    ]
    for convolution, norm in pairs:
        fused = fuse_conv_bn_eval(convolution, norm)
        convolution.weight, convolution.bias = fused.weight, fused.bias
        # timm's norm layers carry the activation that follows them.
        activation = getattr(norm, "act", nn.Identity())
        for parent in list(network.modules()):
            for name, child in parent.named_children():
                if child is norm:
                    setattr(parent, name, activation)
    return len(pairs)


@dataclass
class _Launched:
    inputs: NDArray[Any]
    outputs: dict[str, Tensor]
    ready: Any  # A CUDA event, or None on a CPU.


def _regroup(batches: Iterable[NDArray[Any]], size: Callable[[], int]) -> Iterator[NDArray[Any]]:
    """The same rows, in batches of the size that suits the device."""
    held: list[NDArray[Any]] = []
    for batch in batches:
        if held and held[0].dtype != batch.dtype:
            yield np.concatenate(held)
            held = []
        held.append(batch)
        while sum(map(len, held)) >= (rows := size()):
            joined = np.concatenate(held) if len(held) > 1 else held[0]
            held = [joined[rows:]] if len(joined) > rows else []
            yield joined[:rows]
    if held:
        yield np.concatenate(held)


class TorchEngine:
    """On CUDA, one batch is uploaded and launched while the one before is still computing."""

    _fast: Any

    def __init__(
        self, backbones: nn.Module, heads: nn.Module | None, device: str, tuned: bool = False
    ) -> None:
        self._device = torch.device(device)
        self._cuda = self._device.type == "cuda"
        self._fast = copy.deepcopy(backbones) if self._cuda or tuned else backbones
        if tuned:
            fold_batch_norm(self._fast)
        self._dtype = torch.float16 if self._cuda else torch.float32
        self._fast.to(self._device, self._dtype, memory_format=torch.channels_last)
        self._exact = backbones.to(self._device)
        self._heads = heads.to(self._device) if heads else None
        self.batch_size = CPU_BATCH
        if self._cuda:
            torch.cuda.set_device(self._device)
            self._uploads = torch.cuda.Stream()
            fits = torch.cuda.mem_get_info()[0] // GPU_BYTES_PER_TILE
            self.batch_size = int(np.clip(fits, 1, MAX_GPU_BATCH))
            torch.backends.cudnn.benchmark = tuned
        route = "folded" if tuned else "plain"
        self.name = f"pytorch {self._device.type} {'fp16' if self._cuda else 'fp32'} ({route})"

    def _upload(self, inputs: NDArray[Any]) -> Tensor:
        values = torch.from_numpy(np.require(inputs, requirements=("C", "W")))
        if not self._cuda:
            return values
        with torch.cuda.stream(self._uploads):
            values = values.pin_memory().to(self._device, non_blocking=True)
        torch.cuda.current_stream().wait_stream(self._uploads)
        values.record_stream(torch.cuda.current_stream())
        return values

    def _maps(self, values: Tensor, exact: bool) -> Tensor:
        if values.dtype != torch.uint8:
            return values.float()
        images = values.permute(0, 3, 1, 2)  # This view of the tiles is channels-last already.
        network, dtype = (self._exact, torch.float32) if exact else (self._fast, self._dtype)
        with torch.backends.cudnn.flags(True, allow_tf32=False) if exact else nullcontext():
            maps: Tensor = network(images.to(dtype) / 255)
        return maps.float()

    @torch.inference_mode()
    def _launch(self, inputs: NDArray[Any], keep_maps: bool, exact: bool) -> _Launched:
        maps = self._maps(self._upload(inputs), exact)
        outputs = {"features": maps.mean(dim=(2, 3))}
        if self._heads:
            outputs.update(zip(HEAD_OUTPUTS, self._heads(maps), strict=True))
        if keep_maps:
            outputs["maps"] = maps.half().contiguous()
        outputs = {name: value.to("cpu", non_blocking=True) for name, value in outputs.items()}
        ready = torch.cuda.current_stream().record_event() if self._cuda else None
        return _Launched(inputs, outputs, ready)

    def _launch_all(self, inputs: NDArray[Any], keep_maps: bool, exact: bool) -> list[_Launched]:
        """Launch ``inputs``, in smaller batches from now on if memory runs out."""
        launched, start = [], 0
        while start < len(inputs):
            part = inputs[start : start + self.batch_size]
            try:
                launched.append(self._launch(part, keep_maps, exact))
                start += len(part)
                continue
            except torch.OutOfMemoryError as error:
                if len(part) == 1:
                    raise JobError("The GPU has too little free memory for one tile.") from error
            self.batch_size = len(part) // 2
            torch.cuda.empty_cache()  # Out here, once the traceback has let go of its tensors.
            log.warning("Out of GPU memory: going on with batches of %d.", self.batch_size)
        return launched

    def _collect(self, launched: _Launched, keep_maps: bool, exact: bool = False) -> Scores:
        if launched.ready:
            launched.ready.synchronize()
        # Copied, so that pinned memory goes back to the allocator.
        scores = {name: value.numpy().copy() for name, value in launched.outputs.items()}
        if exact or np.isfinite(scores["features"]).all():
            return scores
        log.warning("A batch overflowed, and is being redone in fp32.")
        again = self._launch_all(launched.inputs, keep_maps, exact=True)
        return join([self._collect(part, keep_maps, exact=True) for part in again])

    def _stream(self, batches: Iterable[NDArray[Any]], keep_maps: bool) -> Iterator[Scores]:
        flying: deque[_Launched] = deque()
        for inputs in _regroup(batches, lambda: self.batch_size):
            flying.extend(self._launch_all(inputs, keep_maps, exact=False))
            while len(flying) > 1:
                yield self._collect(flying.popleft(), keep_maps)
        while flying:
            yield self._collect(flying.popleft(), keep_maps)

    def run(self, batches: Iterable[NDArray[Any]], maps: bool = False) -> Iterator[Scores]:
        return in_batches(lambda tiles: self._stream(tiles, maps), batches)
