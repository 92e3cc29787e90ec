"""The contract of every pixel repair, and the purifier's training."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from safetensors.torch import save_file
from skimage import data
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from pixelwall import UsageError
from pixelwall.fitting.purifier.pairs import Pairs
from pixelwall.fitting.purifier.training import FeatureLoss, Stage, train
from pixelwall.repair import purifier, regions
from pixelwall.repair.base import PixelRepair
from pixelwall.repair.dither import bent
from pixelwall.repair.filters import Blur
from pixelwall.repair.methods import load_repair
from tests.models.tiny import folder_of

CPU = torch.device("cpu")
PHOTO = Image.fromarray(data.chelsea())
CLEAN = pil_to_tensor(PHOTO.resize((224, 224)))[None] / 255
SIGNS = torch.randn(CLEAN.shape, generator=torch.Generator().manual_seed(1)).sign()
NOISY = (CLEAN + 16 / 255 * SIGNS).clamp(0, 1)
QUICK = ["dithered", "purifier", "blur", "jpeg", "eigenshield"]


@pytest.mark.parametrize("name", QUICK)
def test_a_repair_takes_most_of_a_perturbation_away(name):
    repair = load_repair(name)
    assert isinstance(repair, PixelRepair)
    trial = NOISY.clone().requires_grad_()
    result = repair(trial)
    assert (result - CLEAN).abs().mean() < 0.6 * (NOISY - CLEAN).abs().mean()
    assert result.requires_grad == repair.differentiable


def test_the_default_bends_a_faint_attack_and_leaves_a_strong_one_in_place():
    repair, faint = load_repair(), CLEAN.lerp(NOISY, 0.3)
    trial = torch.cat([faint, NOISY]).requires_grad_()
    result = repair(trial)
    assert torch.equal(result[:1], load_repair("bent")(faint))
    assert torch.equal(result[1:], replace(repair, bend=False)(NOISY))
    assert abs(((result[:1] - bent(CLEAN)) * bent(SIGNS)).mean()) < 0.3 * (faint - CLEAN).abs().mean()
    assert torch.autograd.grad(result.sum(), trial)[0].flatten(1).any(1).all()
    assert (repair(CLEAN) - bent(CLEAN)).abs().mean() < 2 / 255


def test_the_tiles_of_a_picture_are_all_bent_or_all_left_in_place():
    picture = to_pil_image(torch.cat([NOISY, NOISY, CLEAN], 3)[0, :, :64])
    result = regions.repaired(picture, load_repair(), CPU)
    assert result == regions.repaired(picture, replace(load_repair(), bend=False), CPU)


def test_the_bend_moves_the_middle_and_holds_the_edges():
    result = bent(CLEAN)
    torch.testing.assert_close(result[..., 48:176, 48:176], CLEAN[..., 42:170, 42:170], atol=1e-4, rtol=0)
    torch.testing.assert_close(result[..., ::223, ::223], CLEAN[..., ::223, ::223], atol=1e-4, rtol=0)
    rim = bent(CLEAN, inset=True) - CLEAN
    assert max(rim[..., ::223, :].abs().max(), rim[..., ::223].abs().max()) < 1e-4 < rim.abs().mean()
    sources = bent(torch.arange(224.0).expand(1, 1, 1, -1)).flatten()
    assert 0.7 < sources.diff().min() <= sources.diff().max() < 1.3


@pytest.mark.parametrize("name", QUICK)
@pytest.mark.parametrize("size", [(1, 1), (3, 70), (37, 19)])
def test_any_size_and_a_flat_picture_come_back_in_range(name, size):
    pixels = torch.cat([NOISY[..., : size[0], : size[1]], torch.full((1, 3, *size), 0.6)])
    result = load_repair(name)(pixels)
    assert (result.shape, result.dtype) == (pixels.shape, torch.float32)
    assert 0 <= result.min() <= result.max() <= 1
    assert (result[1] - 0.6).abs().mean() < 0.03


def test_diffpure_with_the_real_model_denoises_a_picture_of_part_tiles():
    pytest.importorskip("diffusers")
    clean, noisy = (each[..., 90:114, 90:130] for each in (CLEAN, CLEAN + 48 / 255 * SIGNS))
    result = load_repair("diffpure").denoiser(noisy.clamp(0, 1), time=150, calls=2)
    assert (result - clean).abs().mean() < 0.5 * (noisy - clean).abs().mean()


def test_blur_is_pillows():
    wanted = pil_to_tensor(PHOTO.filter(ImageFilter.GaussianBlur(1.5))) / 255
    assert (Blur(1.5)(pil_to_tensor(PHOTO)[None] / 255)[0] - wanted).abs().mean() < 0.5 / 255


def test_tiles_give_what_the_whole_picture_would():
    picture = Image.fromarray(np.tile(np.asarray(PHOTO), (2, 2, 1))[:580, :640])
    for repair, most in (
        (Blur(), 1),
        (lambda pixels: bent(pixels).clamp(0, 1), 1),
        (purifier.Purifier.load().float(), 4),
    ):
        whole = (repair(pil_to_tensor(picture)[None] / 255)[0] * 255).round()
        assert (pil_to_tensor(regions.repaired(picture, repair, CPU)) - whole).abs().max() <= most


def test_each_group_of_cells_is_repaired_as_a_picture_of_its_own():
    cells = np.zeros((30, 41), bool)
    cells[2:12, 3:13] = cells[25:, 30:] = True
    result, wanted = regions.repaired(PHOTO, load_repair(), CPU, cells), PHOTO.copy()
    for box in ((33, 20, 143, 120), (330, 250, 451, 300)):
        wanted.paste(regions.repaired(PHOTO.crop(box), replace(load_repair(), inset=True), CPU), box)
    assert result == wanted != PHOTO.copy()


def test_the_shipped_weights_are_small_and_others_are_checked(tmp_path):
    assert purifier.SHIPPED.stat().st_size < 3_000_000
    weights = {name: value.contiguous() for name, value in purifier.Purifier().state_dict().items()}
    save_file({"other": torch.ones(1)}, tmp_path / "other.safetensors")
    save_file(weights | {"head.bias": torch.full((12,), torch.nan)}, tmp_path / "nan.safetensors")
    (tmp_path / "text.safetensors").write_text("no weights")
    for name in ("other", "nan", "text", "missing"):
        with pytest.raises(UsageError, match=f"{name}.safetensors"):
            load_repair(str(tmp_path / f"{name}.safetensors"))


def test_training_lowers_the_error_and_the_result_can_be_loaded(tmp_path):
    clean, attacked = ((each * 255).round().byte().repeat(3, 1, 1, 1) for each in (CLEAN, NOISY))
    shards = [{"clean": clean, "attacked": attacked, "eps": torch.full((3,), 16)}, {"patch": clean}]
    pairs = Pairs(shards, CPU, np.random.default_rng(0))
    torch.manual_seed(0)
    net = purifier.Purifier()
    train(net, pairs, Stage(steps=60, batch=4, side=16, learning_rate=8e-3))
    features = FeatureLoss(folder_of("dinov2"), 32, 1, CPU)
    assert features(CLEAN, CLEAN) < 1e-3 < features(NOISY, CLEAN)
    train(net, pairs, Stage(steps=2, batch=4, side=16, learning_rate=1e-3, feature_weight=1), [features])
    net.save(tmp_path / "new.safetensors")
    result = load_repair(str(tmp_path / "new.safetensors")).purifier(NOISY)
    assert (result - CLEAN).abs().mean() < 0.9 * (NOISY - CLEAN).abs().mean()
