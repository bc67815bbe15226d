"""Results may change only together with the version number that makes old ones stale.

After raising RESULTS_VERSION or REPORTS_VERSION in pachi/pipeline/freshness.py, pin the new values:

    PACHI_PIN=1 pytest tests/test_versions.py
"""

import json
import os
from contextlib import nullcontext

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter
from support import ROOT, read_csv, run
from synthetic import GLASS, MPP, TILE, section

from pachi._plumbing.files import file_digest
from pachi._plumbing.pixels import sample_picture
from pachi.models.engines.choice import Engines
from pachi.pipeline.freshness import REPORTS_VERSION, RESULTS_VERSION
from pachi.pipeline.jobs import classify
from pachi.slides.pyramid import write_pyramid
from pachi.store.layout import store_attributes
from pachi.store.predictions import Predictions

PINNED = ROOT / "tests/data/pinned-results.json"
NOT_RESULTS = ("path", "fingerprint", "pachi_version")


class ColourEngine:
    """Scores that follow the pixels, with no network: a model's own hash guards its numbers."""

    name = "colour"

    def run(self, batches, maps=False):
        for tiles in batches:
            colour = tiles.mean(axis=(1, 2)) / 255
            severity = np.clip(12 * (0.72 - colour.mean(axis=1, keepdims=True)), -1, 1)
            tasks = [np.exp(severity * np.linspace(-4, 4, classes)) for classes in (4, 8)]
            yield {
                "probabilities": np.hstack(
                    [t / t.sum(1, keepdims=True) for t in tasks], dtype="f4"
                ),
                "evidence": np.ones((len(tiles), 4, 4, 4), "f4"),
            }


def _slides():
    marked = Image.fromarray(section("nnnXX", "nnnXX", "bbnXX"))
    ImageDraw.Draw(marked).line([(1.5 * TILE, 0), (1.5 * TILE, 3 * TILE)], (30, 150, 120), 130)
    box = (5 * TILE, 0, 7 * TILE, 5 * TILE)
    marked.paste(marked.crop(box).filter(ImageFilter.GaussianBlur(4)), box)
    real = np.pad(sample_picture(), ((300, 300), (300, 300), (0, 0)), constant_values=GLASS)
    return {"marked": (np.asarray(marked), MPP), "real": (real, 0.8), "blank": (section(" "), MPP)}


def _number(text):
    try:
        return float(text)
    except ValueError:
        return text


def _results(folder, names):
    values = {}
    for name in names:
        store = Predictions(folder / f"stores/{name}.zarr")
        for array in ("coords", "tile_status", "tile_coverage", "probabilities"):
            if array in store.group:
                values[f"{name} {array}"] = store[array].astype(float).round(4).ravel().tolist()
    return values


def _reports(folder, names):
    values = {}
    for path in sorted(folder.rglob("*.csv")):
        rows = [{k: v for k, v in row.items() if k not in NOT_RESULTS} for row in read_csv(path)]
        cells = [_number(cell) for row in rows for cell in row.values()]
        values[str(path.relative_to(folder))] = [path.read_text().partition("\n")[0], *cells]
    for name in names:
        features = json.loads((folder / f"qupath/{name}.geojson").read_text())["features"]
        values[f"{name} qupath"] = [",".join(sorted(f["properties"])) for f in features]
        heatmap = np.asarray(Image.open(folder / f"heatmaps/{name}.png").convert("RGB"))
        values[f"{name} heatmap"] = [
            *heatmap.shape,
            *(heatmap.mean((0, 1)) / 255).round(4).tolist(),
        ]
    templates = sorted((ROOT / "pachi/reports/templates").glob("*.*"))
    return values | {"templates": [file_digest(path)[:16] for path in templates]}


def _changed(now, pinned):
    return sorted(
        name
        for name in now.keys() | pinned.keys()
        if now.get(name, [None]) != pytest.approx(pinned.get(name, []), abs=0.005)
    )


def test_results_change_only_with_their_version(tmp_path, monkeypatch):
    for name, (pixels, mpp) in (slides := _slides()).items():
        write_pyramid(tmp_path / f"slides/{name}.tiff", pixels, mpp, compression="zlib")
    (tmp_path / "model").mkdir()
    model = store_attributes(ROOT / "tests/data/format-1.zarr")["model"]
    (tmp_path / "model/model.json").write_text(json.dumps(model))
    engines = Engines([ColourEngine()], ColourEngine())
    monkeypatch.setattr(classify, "open_engines", lambda *_: nullcontext(engines))
    run(**{name: tmp_path / name for name in ("slides", "model", "results")}, device="cpu")
    now = {
        "versions": {"results": RESULTS_VERSION, "reports": REPORTS_VERSION},
        "results": _results(tmp_path / "results", slides),
        "reports": _reports(tmp_path / "results", slides),
    }
    assert len(now["results"]["real coords"]) > 2

    pinned = json.loads(PINNED.read_text())
    if pinned["versions"]["results"] == RESULTS_VERSION:
        assert not _changed(now["results"], pinned["results"]), "Raise RESULTS_VERSION."
    if pinned["versions"] == now["versions"]:
        assert not _changed(now["reports"], pinned["reports"]), "Raise REPORTS_VERSION."
    else:
        assert os.environ.get("PACHI_PIN"), "Run PACHI_PIN=1 pytest tests/test_versions.py."
        PINNED.write_text(json.dumps(now).replace('], "', '],\n"') + "\n")
