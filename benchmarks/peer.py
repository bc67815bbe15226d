"""One peer on a folder of slides, with pachi's `paper` model. speed.py runs it in a fresh process.

Its last line is the number of tiles and the seconds that they took, without imports or set-up.
"""

import shutil
import sys
import time
from pathlib import Path
from typing import Any

import torch

MPP, TILE_PX, CLASSES = 1.3, 224, ["normal", "benign", "in_situ", "invasive"]


class Whole(torch.nn.Module):
    """pachi's backbones and heads, from images in [0, 1] to the categories' logits."""

    def __init__(self) -> None:
        from pachi.models.backbone import Backbone, Backbones
        from pachi.models.description import model_folder, read_description
        from pachi.models.heads import load_heads
        from pachi.models.weights import find_weights

        super().__init__()
        names = read_description(model_folder("paper")).backbones
        self.backbones = Backbones(Backbone(name, find_weights(name)) for name in names)
        self.heads = load_heads(model_folder("paper"))
        self.eval()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.heads(self.backbones(images))[0][:, : len(CLASSES)].log()


def run_tiatoolbox(slides: Path, out: Path, fastest: bool) -> tuple[int, float]:
    import zarr
    from tiatoolbox.data import stain_norm_target
    from tiatoolbox.models import PatchPredictor
    from tiatoolbox.models.models_abc import ModelABC
    from tiatoolbox.tools.stainnorm import MacenkoNormalizer

    layout = torch.channels_last if fastest else torch.contiguous_format

    class Model(ModelABC):
        def __init__(self) -> None:
            super().__init__()
            self.whole = Whole().to(memory_format=layout)

        def forward(self, images: torch.Tensor) -> torch.Tensor:
            return self.whole(images).exp()

        @staticmethod
        def infer_batch(model: Any, batch_data: torch.Tensor, device: str) -> Any:
            with torch.inference_mode():
                return model(
                    batch_data.permute(0, 3, 1, 2).contiguous(memory_format=layout) / 255
                ).numpy()

        @staticmethod
        def postproc(image: Any) -> Any:
            return image.argmax(axis=-1)

    model, normaliser = Model(), MacenkoNormalizer()
    if not fastest:
        normaliser.fit(stain_norm_target())

        def normalise(tile: Any) -> Any:
            try:
                return normaliser.transform(tile.copy())
            except ValueError:  # It finds no stain in a tile of glass.
                return tile

        model.preproc_func = normalise
    predictor = PatchPredictor(model, batch_size=2 if fastest else 8, verbose=False)
    start = time.perf_counter()
    stores = predictor.run(
        sorted(slides.iterdir()),
        input_resolutions=[{"units": "mpp", "resolution": MPP}],
        patch_input_shape=(TILE_PX, TILE_PX),
        stride_shape=(TILE_PX, TILE_PX),
        patch_mode=False,
        save_dir=out,
        output_type="zarr",
    )
    seconds = time.perf_counter() - start
    return sum(zarr.open_group(path)["coordinates"].shape[0] for path in stores.values()), seconds


def run_wsinfer(slides: Path, out: Path) -> tuple[int, float]:
    from wsinfer.modellib import run_inference as inference
    from wsinfer.modellib.models import LocalModelTorchScript
    from wsinfer.patchlib import segment_and_patch_directory_of_slides
    from wsinfer_zoo.client import ModelConfiguration, TransformConfigurationItem

    steps = [
        TransformConfigurationItem("Resize", {"size": TILE_PX}),
        TransformConfigurationItem("ToTensor", None),
    ]
    config = ModelConfiguration("pachi", len(CLASSES), CLASSES, TILE_PX, MPP, steps)
    model, compile_it, compiling = (
        LocalModelTorchScript(config, str(out.with_name("model.pt"))),
        inference.jit_compile,
        [],
    )

    def timed_compile(module: Any) -> Any:
        began = time.perf_counter()
        module = compile_it(module)
        compiling.append(time.perf_counter() - began)
        return module

    inference.jit_compile = timed_compile
    start = time.perf_counter()
    segment_and_patch_directory_of_slides(slides, out, TILE_PX, MPP)
    inference.run_inference(slides, out, model, speedup=True)
    seconds = time.perf_counter() - start - sum(compiling)
    return sum(
        len(path.read_text().splitlines()) - 1 for path in out.glob("model-outputs-csv/*")
    ), seconds


if __name__ == "__main__":
    peer, slides, out = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    shutil.rmtree(out, ignore_errors=True)
    if peer == "torchscript":  # WSInfer lives in an environment without pachi.
        torch.jit.trace(Whole(), torch.rand(2, 3, TILE_PX, TILE_PX), check_trace=False).save(
            out.with_name("model.pt")
        )
    elif peer == "wsinfer":
        print("\n", *run_wsinfer(slides, out))
    else:
        print("\n", *run_tiatoolbox(slides, out, fastest=peer == "tiatoolbox-fastest"))
