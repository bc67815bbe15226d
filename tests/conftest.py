import os

import pytest
import synthetic
from hypothesis import settings
from support import options_of

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150
)
settings.load_profile("seeded")

# Two pytest workers share the cores, and PyTorch's idle threads would spin on them.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

TINY_BACKBONE = "test_resnet.r160_in1k"


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ.setdefault("PACHI_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """A folder with one very small backbone of random weights, so that tests run in seconds."""
    import timm
    import torch
    from timm.models._hub import save_for_hf

    folder = tmp_path_factory.mktemp("weights")
    torch.manual_seed(0)
    network = timm.create_model(TINY_BACKBONE, zero_init_last=False)
    save_for_hf(network, folder / TINY_BACKBONE, safe_serialization=True)
    return folder


@pytest.fixture(scope="session")
def datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets")
    return {
        "bach": synthetic.write_bach(folder / "bach"),
        "breakhis": synthetic.write_breakhis(folder / "breakhis"),
    }


@pytest.fixture(scope="session")
def training(tmp_path_factory, weights):
    """Settings for quick training."""
    results = tmp_path_factory.mktemp("training")
    return {
        "results": results,
        "weights": weights,
        "backbones": TINY_BACKBONE,
        "copies": 1,
        "epochs": 1,
    }


@pytest.fixture(scope="session")
def tiny(training, datasets):
    """Settings that name a model with both heads, trained on the synthetic tissue."""
    from pachi.training.train import train

    folder = train(options_of(**training | {"copies": 4}, **datasets, name="tiny"))
    return {"model": folder, "weights": training["weights"], "device": "cpu"}


@pytest.fixture
def job(tmp_path, tiny):
    """Settings for the tiny model on an empty folder of slides."""
    (tmp_path / "slides").mkdir()
    return {**tiny, "slides": tmp_path / "slides", "results": tmp_path / "results"}
