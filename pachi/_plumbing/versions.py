"""The versions that a result records."""

import platform
from functools import cache
from importlib.metadata import PackageNotFoundError, version

import pachi

_PACKAGES = (
    *(
        "numpy",
        "pillow",
        "cykooz_resizer",
        "openslide-python",
        "openslide-bin",
        "tifffile",
        "simplejpeg",
        "zarr",
    ),
    *("dask", "ncnn", "onnxruntime", "torch", "timm", "tiatoolbox"),
)


@cache
def versions() -> dict[str, str]:
    found = {"pachi": pachi.__version__, "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found
