"""The two CPU runtimes, each as a single-threaded function over one tile."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ncnn
import numpy as np
from numpy.typing import NDArray

# ONNX Runtime reports usage to its maker unless this is set before it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

Runner = Callable[[NDArray[Any]], list[NDArray[Any]]]

ONNX_FILE = "net.onnx"
NCNN_FILE = "net.ncnn.param"
VERSIONS = f"ncnn {ncnn.__version__}, onnxruntime {onnxruntime.__version__}"


def load_onnx(path: Path) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda values: list(session.run(None, {name: values}))


def load_ncnn(path: Path) -> Runner:
    net = ncnn.Net()
    net.opt.num_threads = 1
    net.opt.use_vulkan_compute = False
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.opt.use_bf16_packed = net.opt.use_bf16_storage = False
    if net.load_param(str(path)) or net.load_model(str(path.with_suffix(".bin"))):
        raise RuntimeError(f"ncnn cannot load {path}")

    def run(values: NDArray[Any]) -> list[NDArray[Any]]:
        image = np.ascontiguousarray(values[0])  # ncnn borrows this memory.
        extractor = net.create_extractor()
        extractor.input("in0", ncnn.Mat(image))
        failed, output = extractor.extract("out0")
        if failed:
            raise RuntimeError(f"ncnn cannot run {path}")
        return [np.array(output)[None]]

    return run


LOADERS: dict[str, Callable[[Path], Runner]] = {NCNN_FILE: load_ncnn, ONNX_FILE: load_onnx}
