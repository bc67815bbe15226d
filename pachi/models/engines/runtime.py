"""OpenVINO, the CPU engine's runtime, loaded so that it reports nothing to its maker."""

import platform
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pachi._plumbing.imports import without_module

# It sends usage data on import and on every conversion, unless this package cannot be imported.
with without_module("openvino_telemetry"):
    import openvino

__all__ = ["VERSION", "Runner", "has_bf16", "has_int8", "load", "openvino", "read"]

Runner = Callable[[NDArray[Any]], list[NDArray[Any]]]
VERSION = openvino.get_version()


@cache
def _core() -> Any:
    return openvino.Core()


@cache
def has_bf16() -> bool:
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def has_int8() -> bool:
    """On other processors, OpenVINO only imitates it for most layers."""
    return platform.machine() == "x86_64"


def read(path: Path) -> Any:
    return _core().read_model(path)


def load(graph: Any, workers: int, floats: str = "f32") -> Runner:
    """A function that ``workers`` threads may call at once, over one copy of the weights."""
    options = {
        "NUM_STREAMS": workers,
        "INFERENCE_NUM_THREADS": workers,
        "INFERENCE_PRECISION_HINT": floats,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,  # Two jobs would both take the first cores.
    }
    compiled, own = _core().compile_model(graph, "CPU", options), threading.local()

    def run(values: NDArray[Any]) -> list[NDArray[Any]]:
        if not hasattr(own, "request"):
            own.request = compiled.create_infer_request()
        return list(own.request.infer(values).values())

    # The bindings set themselves up in their first call, and deadlock if two threads make it.
    (port,) = compiled.inputs
    run(np.zeros(port.shape, port.element_type.to_dtype()))
    return run
