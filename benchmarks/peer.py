"""One peer on a folder of slides, with one of pachi's networks, for speed.py to time.

    python benchmarks/peer.py PEER default|paper|ENCODER MPP SLIDES OUT

Its last line is the number of tiles and the seconds that they took, without imports or set-up.
"""

import shutil
import sys
import time
from pathlib import Path
from typing import Any

import torch

TILE_PX, CLASSES = 224, ["normal", "benign", "in_situ", "invasive"]
MODELS = ("default", "paper")


class Whole(torch.nn.Module):
    """From images in [0, 1] to a model's logits for the categories, or to an encoder's features."""

    def __init__(self, name: str) -> None:
        from pachi.models.backbone import load_backbones
        from pachi.models.description import model_folder, read_description, weights_folder
        from pachi.models.heads import load_heads
        from pachi.models.weights import hash_weights

        super().__init__()
        folder = model_folder(name) if name in MODELS else None
        backbones = (
            read_description(folder).backbones
            if folder
            else hash_weights([f"embedding:{name}"], None)
        )
        self.backbones = load_backbones(backbones, weights_folder(folder, None))
        self.heads = load_heads(folder) if folder else None
        self.eval()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        maps = self.backbones(images)
        return self.heads(maps)[0][:, : len(CLASSES)].log() if self.heads else maps.flatten(1)


def run_tiatoolbox(
    name: str, mpp: float, slides: Path, out: Path, fastest: bool
) -> tuple[int, float]:
    import zarr
    from tiatoolbox.data import stain_norm_target
    from tiatoolbox.models import DeepFeatureExtractor, PatchPredictor
    from tiatoolbox.models.models_abc import ModelABC
    from tiatoolbox.tools.stainnorm import MacenkoNormalizer

    layout = torch.channels_last if fastest else torch.contiguous_format

    class Model(ModelABC):
        def __init__(self) -> None:
            super().__init__()
            self.whole = Whole(name).to(memory_format=layout)

        def forward(self, images: torch.Tensor) -> torch.Tensor:
            return self.whole(images).exp() if name in MODELS else self.whole(images)

        @staticmethod
        def infer_batch(model: Any, batch_data: torch.Tensor, device: str) -> Any:
            with torch.inference_mode():
                images = batch_data.permute(0, 3, 1, 2).contiguous(memory_format=layout) / 255
                return model(images).numpy() if name in MODELS else [model(images).numpy()]

        @staticmethod
        def postproc(image: Any) -> Any:
            return image.argmax(axis=-1)

    model, normaliser = Model(), MacenkoNormalizer()
    if name == "paper" and not fastest:  # The others take raw pixels.
        normaliser.fit(stain_norm_target())

        def normalise(tile: Any) -> Any:
            try:
                return normaliser.transform(tile.copy())
            except ValueError:  # It finds no stain in a tile of glass.
                return tile

        model.preproc_func = normalise
    kind = PatchPredictor if name in MODELS else DeepFeatureExtractor
    predictor = kind(model, batch_size=2 if fastest and name == "paper" else 8, verbose=False)
    start = time.perf_counter()
    stores = predictor.run(
        sorted(slides.iterdir()),
        input_resolutions=[{"units": "mpp", "resolution": mpp}],
        patch_input_shape=(TILE_PX, TILE_PX),
        stride_shape=(TILE_PX, TILE_PX),
        patch_mode=False,
        save_dir=out,
        output_type="zarr",
    )
    seconds = time.perf_counter() - start
    return sum(zarr.open_group(path)["coordinates"].shape[0] for path in stores.values()), seconds


def run_wsinfer(name: str, mpp: float, slides: Path, out: Path) -> tuple[int, float]:
    from wsinfer.modellib import run_inference as inference
    from wsinfer.modellib.models import LocalModelTorchScript
    from wsinfer.patchlib import segment_and_patch_directory_of_slides
    from wsinfer_zoo.client import ModelConfiguration, TransformConfigurationItem

    steps = [
        TransformConfigurationItem("Resize", {"size": TILE_PX}),
        TransformConfigurationItem("ToTensor", None),
    ]
    config = ModelConfiguration("pachi", len(CLASSES), CLASSES, TILE_PX, mpp, steps)
    model = LocalModelTorchScript(config, str(out.with_name(f"{name}.pt")))
    compile_it, compiling = inference.jit_compile, []

    def timed_compile(module: Any) -> Any:
        began = time.perf_counter()
        module = compile_it(module)
        compiling.append(time.perf_counter() - began)
        return module

    inference.jit_compile = timed_compile
    start = time.perf_counter()
    segment_and_patch_directory_of_slides(slides, out, TILE_PX, mpp)
    # Its default batch of 32 is slower on a CPU.
    inference.run_inference(slides, out, model, batch_size=4, speedup=True)
    seconds = time.perf_counter() - start - sum(compiling)
    tables = out.glob("model-outputs-csv/*")
    return sum(len(path.read_text().splitlines()) - 1 for path in tables), seconds


if __name__ == "__main__":
    peer, name, mpp = sys.argv[1], sys.argv[2], float(sys.argv[3])
    slides, out = Path(sys.argv[4]), Path(sys.argv[5])
    shutil.rmtree(out, ignore_errors=True)
    if peer == "torchscript":  # WSInfer lives in an environment without pachi.
        script = torch.jit.trace(Whole(name), torch.rand(2, 3, TILE_PX, TILE_PX), check_trace=False)
        script.save(out.with_name(f"{name}.pt"))
    elif peer == "wsinfer":
        print("\n", *run_wsinfer(name, mpp, slides, out))
    else:
        print("\n", *run_tiatoolbox(name, mpp, slides, out, peer == "tiatoolbox-fastest"))
