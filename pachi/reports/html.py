"""What the pages share. They work from disk, and ask for nothing from any network."""

import base64
import io
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image

from pachi._plumbing.files import write_text
from pachi.models.description import CATEGORY, Description


def data_uri(image: Image.Image) -> str:
    kind = "jpeg" if image.mode == "RGB" else "png"
    encoded = io.BytesIO()
    image.save(encoded, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"


def words(name: str) -> str:
    """A class or a status, as a page spells it."""
    return name.replace("_", " ")


@cache
def _templates() -> Environment:
    loader = FileSystemLoader(Path(__file__).with_name("templates"))
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"uri": data_uri, "words": words}
    environment.filters["percent"] = lambda share: "?" if share is None else f"{share:.0%}"
    return environment


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


def write_page(path: Path, template: str, model: Description, **values: Any) -> None:
    write_text(path, render(template, model=model, task=model.tasks[CATEGORY], **values))
