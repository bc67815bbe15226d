"""Breast H&E whole-slide images in, per-slide subtype reports out. For research, not diagnosis."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pachi.errors import PachiError

if TYPE_CHECKING:
    from pachi.models.network import DeepPachi
    from pachi.pipeline.predict import load_model
    from pachi.store.results import open_results

__version__ = "0.5.0"
__all__ = ["DeepPachi", "PachiError", "load_model", "open_results"]

# Resolved on first use: the Snakefile imports this package, and must not pay for torch.
_LAZY = {
    "DeepPachi": "pachi.models.network",
    "load_model": "pachi.pipeline.predict",
    "open_results": "pachi.store.results",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'pachi' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
