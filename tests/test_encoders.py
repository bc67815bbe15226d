"""Each listed encoder, as a shrunken stand-in that is built the way its makers build it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import synthetic
import timm
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import save_file
from support import options_of
from timm.layers import SwiGLUPacked

import pachi
from pachi._plumbing.pixels import sample_tiles
from pachi.errors import InputError
from pachi.models.backbone import Backbone
from pachi.models.encoders import ENCODERS, encoder_of
from pachi.models.engines.base import drift, join
from pachi.models.engines.choice import open_engines
from pachi.models.engines.devices import Compute
from pachi.models.weights import find_weights, hash_weights
from pachi.training.train import train

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
HALVES = [0.5] * 3, [0.5] * 3
BIOPTIMUS = [0.707223, 0.578729, 0.703617], [0.211883, 0.230117, 0.177517]
LUNIT = [0.70322989, 0.53606487, 0.66096631], [0.21716536, 0.26081574, 0.20723464]
SMALL = {"embed_dim": 48, "depth": 2, "num_heads": 2}
SWIGLU, SCALED = {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU}, {"init_values": 1e-5}
UNI2 = {"img_size": 224, "patch_size": 14, "mlp_ratio": 2.66667 * 2, "no_embed_class": True}
TOKENS = {"img_size": 224, "global_pool": "", **SCALED}
# The architecture, the arguments in its config.json, those that its makers add, and its scaling.
TIMM = {
    "uni": ("vit_large_patch16_224", {}, SCALED, IMAGENET),
    "uni2-h": ("vit_giant_patch14_224", {}, UNI2 | SCALED | SWIGLU | {"reg_tokens": 8}, IMAGENET),
    "virchow2": (
        "vit_huge_patch14_224",
        TOKENS | {"reg_tokens": 4, "mlp_ratio": 5.3375},
        SWIGLU,
        IMAGENET,
    ),
    "h-optimus-0": ("vit_giant_patch14_reg4_dinov2", {}, SCALED | {"img_size": 224}, BIOPTIMUS),
    "h0-mini": ("vit_base_patch14_reg4_dinov2", TOKENS | {"mlp_ratio": 5.33334}, SWIGLU, BIOPTIMUS),
    "prov-gigapath": (
        "vit_giant_patch14_dinov2",
        {"img_size": 224, "patch_size": 16, "mlp_ratio": 5.33334},
        {},
        IMAGENET,
    ),
    "kaiko-vits16": ("vit_small_patch16_224", {}, {}, HALVES),
    "kaiko-vits8": ("vit_small_patch8_224", {}, {}, HALVES),
    "kaiko-vitb16": ("vit_base_patch16_224", {}, {}, HALVES),
    "kaiko-vitb8": ("vit_base_patch8_224", {}, {}, HALVES),
    "kaiko-vitl14": ("vit_large_patch14_reg4_dinov2", {}, {"dynamic_img_size": True}, HALVES),
    "lunit-vits16": ("vit_small_patch16_224", {}, {}, LUNIT),
    "lunit-vits8": ("vit_small_patch8_224", {}, {}, LUNIT),
}
TRANSFORMERS = {
    "phikon": ("vit", {"intermediate_size": 96}, IMAGENET),
    "phikon-v2": ("dinov2", {"patch_size": 16}, IMAGENET),
    "midnight": ("dinov2", {"image_size": 518, "use_swiglu_ffn": True}, HALVES),
}
TILES = sample_tiles()[3:5]
IMAGES = torch.from_numpy(TILES).permute(0, 3, 1, 2) / 255


def scaled(scaling):
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in scaling)
    return (IMAGES - mean) / std


@torch.no_grad()
def stirred(net):
    """Or a layer scale of 1e-5 would hide all that the blocks do."""
    for values in net.parameters():
        values.add_(0.1 * torch.randn_like(values))
    return net.eval()


@torch.no_grad()
def stand_in(name, folder):
    """Writes it, and returns its published embedding of IMAGES."""
    torch.manual_seed(0)
    folder.mkdir()
    if name in TRANSFORMERS:
        kind, options, scaling = TRANSFORMERS[name]
        small = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.AutoConfig.for_model(kind, **small, **options)
        (net := stirred(transformers.AutoModel.from_config(config))).save_pretrained(folder)
        tokens = net(scaled(scaling)).last_hidden_state
        mean = [tokens[:, 1:].mean(dim=1)] if name == "midnight" else []
        return torch.cat([tokens[:, 0], *mean], dim=1)
    architecture, stated, added, scaling = TIMM[name]
    net = stirred(timm.create_model(architecture, num_classes=0, **SMALL | stated | added))
    side = net.patch_embed.img_size[0]
    described = {"input_size": [3, side, side], "fixed_input_size": True, "num_classes": 0}
    config = {"architecture": architecture, "model_args": SMALL | stated}
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": described}))
    torch.save(net.state_dict(), folder / "pytorch_model.bin")
    output = net(scaled(scaling))
    if name == "virchow2":
        return torch.cat([output[:, 0], output[:, 5:].mean(dim=1)], dim=1)
    return output[:, 0] if name == "h0-mini" else output


def embedded(name, weights=None, engine="auto"):
    backbones = hash_weights([f"embedding:{name}"], weights)
    with open_engines(backbones, None, Compute("cpu", engine, None, weights)) as opened:
        return opened.name, join(list(opened.features.run([TILES])))


@pytest.mark.parametrize("name", ENCODERS)
def test_a_listed_encoder_gives_its_published_embedding(name, tmp_path):
    expected = stand_in(name, tmp_path / name)
    found = embedded(name, tmp_path, "torch")[1]["features"]
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["virchow2", "midnight"])
def test_the_cpu_engine_runs_a_folder_that_is_named_for_an_encoder(name, tmp_path):
    expected = stand_in(name, tmp_path / name.title())
    engine, found = embedded(tmp_path / name.title())
    assert engine.startswith("openvino")
    assert drift(found, {"features": expected.numpy()}).min_cosine > 0.999


@pytest.mark.parametrize("name", ["vit_small_patch14_dinov2.lvd142m", "facebook/dinov2-small"])
@torch.no_grad()
def test_real_weights_give_what_their_own_library_gives(name):
    if "/" in name:
        expected = transformers.AutoModel.from_pretrained(name)(scaled(IMAGENET)).pooler_output
    else:
        expected = timm.create_model(name, True, dynamic_img_size=True).eval()(scaled(IMAGENET))
    assert drift(embedded(name)[1], {"features": expected.numpy()}).min_cosine > 0.999


def test_under_the_tile_head_no_token_is_dropped(tmp_path):
    expected = stand_in("virchow2", tmp_path / "virchow2")
    backbone = Backbone("encoder:virchow2", find_weights("virchow2", tmp_path))
    maps = backbone(IMAGES)
    assert maps.shape == (2, backbone.channels, 7, 7) == (2, 96 + 48, 7, 7)
    np.testing.assert_allclose(maps[:, :96, 3, 5], expected, atol=1e-4)
    np.testing.assert_allclose(maps[:, 96:].mean(dim=(2, 3)), expected[:, 48:], atol=1e-4)


def test_one_command_trains_the_tile_head_on_an_encoder(datasets, tmp_path):
    stand_in("phikon", tmp_path / "phikon")
    config = {"weights": tmp_path, "results": tmp_path / "results", "device": "cpu"}
    choices = {"encoder": "phikon", "model_mpp": 1.3, "copies": 0, "epochs": 1, "engine": "torch"}
    folder = train(options_of(**config, **choices, bach=datasets["bach"]))
    model = pachi.load_model(folder, "cpu", weights=tmp_path)
    assert (list(model.description.backbones), model.description.channels) == (
        ["encoder:phikon"],
        96,
    )
    assert model.description.stain["method"] == "none"
    tiles = np.stack([synthetic.tissue(kind) for kind in ("normal", "invasive")])
    assert model.predict(tiles).idxmax(axis=1).tolist() == ["prob_normal", "prob_invasive"]


def test_the_file_that_is_hashed_is_the_file_that_is_loaded(tmp_path):
    expected = stand_in("uni", tmp_path / "uni")
    state = torch.load(tmp_path / "uni/pytorch_model.bin")
    save_file(state, tmp_path / "uni/model.safetensors")
    torch.save(
        {name: 2 * values for name, values in state.items()}, tmp_path / "uni/pytorch_model.bin"
    )
    assert find_weights("uni", tmp_path).name == "model.safetensors"
    np.testing.assert_allclose(
        embedded("uni", tmp_path, "torch")[1]["features"], expected, atol=1e-4
    )


def test_weights_that_do_not_fit_and_names_that_do_not_exist_are_named(tmp_path):
    stand_in("uni", tmp_path / "other")
    with pytest.raises(InputError, match=r"pytorch_model.bin cannot be loaded.*ls1\.gamma"):
        embedded(tmp_path / "other")
    with pytest.raises(InputError, match="Did you mean virchow2"):
        find_weights("virchow")
    assert encoder_of("hf-hub:mahmoodlab/uni@abc") == encoder_of("UNI@abc")
    assert [encoder_of(n).spelling for n in ("MahmoodLab/UNI", "other/uni")] == ["uni", "other/uni"]


def test_a_gated_encoder_says_how_to_get_access(tmp_path, monkeypatch):
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append((self.path, self.headers["User-Agent"]))
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        with pytest.raises(InputError, match=r"gated: ask for access.*hf auth login"):
            find_weights("uni2-h@v1")
        server.shutdown()
    assert asked[0][0] == "/MahmoodLab/UNI2-h/resolve/v1/config.json"
    assert asked[0][1].startswith("pachi/")
