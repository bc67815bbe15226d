"""The versions that a result records, and the hash of the code that made it."""

import platform
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import pachi
from pachi._plumbing.files import digest, file_digest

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
    *("dask", "openvino", "torch", "timm", "transformers", "tiatoolbox"),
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


@cache
def code_digest(*patterns: str) -> str:
    """A hash of the package's modules that match, for caches that must not outlive their code."""
    root = Path(__file__).parents[1]
    paths = sorted(path for pattern in patterns for path in root.glob(f"{pattern}.py"))
    assert paths, patterns
    return digest([file_digest(path) for path in paths])
