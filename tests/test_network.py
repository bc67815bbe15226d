import shutil

import numpy as np
import pytest
import torch
from conftest import TINY_BACKBONE
from safetensors.torch import load_file, save_file
from torch.nn import functional

import pachi
from pachi.errors import InputError
from pachi.models.backbone import Backbone, Backbones
from pachi.models.network import SwinHead, plain_head
from pachi.models.weights import find_weights, verified_weights


def trainable(module):
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


def test_parameter_counts_are_those_of_the_papers_table_5():
    network = pachi.DeepPachi(3, pretrained=False)
    assert trainable(network) == 766_291
    assert trainable(plain_head(1920, 3)) == 1_106_179
    assert trainable(plain_head(512, 3, (128, 64))) == 598_403
    assert network.train()(torch.rand(2, 3, 224, 224)).shape == (2, 3)
    assert not any(module.training for module in network.backbones[0].modules())


def test_the_heads_short_cuts_equal_its_layer_list():
    torch.manual_seed(0)
    head, maps = SwinHead(24, 3).eval(), torch.randn(2, 24, 7, 7)
    tokens = head.embed(functional.pad(maps, (0, 5, 0, 5))).permute(0, 2, 3, 1) + head.position
    windows = head.blocks(tokens).reshape(2, 3, 2, 3, 2, 64).permute(0, 1, 3, 2, 4, 5)
    merged = head.merge(windows.reshape(2, 9, 256))
    expected = head.classify(head.hidden(merged.mean(dim=1)).relu())
    torch.testing.assert_close(head(maps), expected)
    torch.testing.assert_close(head.explain(maps)[0], expected)


@pytest.mark.parametrize(
    "name",
    [
        "legacy_xception",
        "test_vit",
        "vit_small_patch14_reg4_dinov2",
        "swin_tiny_patch4_window7_224",
    ],
)
def test_any_timm_model_gives_seven_by_seven_maps(name):
    backbone = Backbone(name, None)
    maps = backbone(torch.rand(1, 3, 224, 224))
    assert maps.shape == (1, backbone.channels, 7, 7)
    assert np.isfinite(maps.numpy()).all()


def test_a_weights_folder_must_hold_the_very_weights(weights):
    with pytest.raises(InputError, match=r"hf download org/encoder --local-dir"):
        find_weights("hf-hub:org/encoder", weights)
    with pytest.raises(InputError, match="was trained on 000000"):
        verified_weights("test_resnet.r160_in1k", "0" * 64, weights)


def test_a_checkpoint_whose_keys_do_not_match_is_refused(weights, tmp_path):
    path = shutil.copytree(weights / TINY_BACKBONE, tmp_path / "copy") / "model.safetensors"
    save_file({name.replace("layer4", "stage4"): v for name, v in load_file(path).items()}, path)
    with pytest.raises(InputError, match=r"it lacks layer4\.0\.conv1\.weight"):
        Backbone(TINY_BACKBONE, path)


def test_a_block_gives_each_of_its_tiles_the_map_around_it():
    block = torch.zeros(1, 3, 512, 512)
    block[..., 32 + 112 : 32 + 224, 32 + 224 : 32 + 336] = 1  # Its second row and third column.
    maps = Backbones([torch.nn.AvgPool2d(32)])(block)
    assert maps.shape == (16, 3, 7, 7)
    assert maps[:, 0, 3, 3].tolist() == [n == 6 for n in range(16)]
