import numpy as np
import pytest
import torch
from PIL import Image
from scipy.fft import dctn
from torchvision.transforms.functional import to_tensor

from pixelwall import Firewall, load_image
from pixelwall.core.errors import DetectorError
from pixelwall.detectors import referee
from pixelwall.detectors.detector import Detector
from pixelwall.detectors.stability import instability
from pixelwall.fitting.shipped.refereeing import fit_referee


@pytest.fixture(scope="module")
def plain():
    return Firewall.load(device="cpu", dtype=torch.float32)


@pytest.fixture
def faint(clean_examples, attacked_examples):
    """It reaches every appeal."""
    return Image.blend(load_image(clean_examples[2]), load_image(attacked_examples[2]), 0.13)


def test_the_spectrum_is_the_mean_log_cosine_transform_of_off_grid_blocks():
    pixels = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    shown = referee.exhibits(pixels, torch.zeros(1, 1, 4, 4), torch.ones(1, 16, 2))
    brightness = 255 * pixels[0].sum(0).numpy()[3:59, 3:59] / 3**0.5
    blocks = brightness.reshape(7, 8, 7, 8).swapaxes(1, 2)
    means = np.log(abs(dctn(blocks, axes=(2, 3), norm="ortho")) + 0.3).mean((0, 1))
    assert shown[0, 0, :36].numpy() == pytest.approx(((means + means.T) / 2)[np.triu_indices(8)], abs=1e-3)
    assert shown.shape == (1, 1, referee.SPECTRUM + 2)


@pytest.mark.parametrize("level", [0.0, 0.5, 1.0])
def test_a_blank_window_has_finite_opinions_and_gradients(plain, level):
    net, pixels = plain.engine.net, torch.full((1, 3, 224, 224), level, requires_grad=True)
    corrections = net.opinions.referee(net.exhibits(pixels, net(pixels), ["perturbation"]))
    total = corrections.sum() + instability(net.opinions.encoder, pixels).sum()
    assert corrections.abs().max() <= 5
    assert total.isfinite().all() and torch.autograd.grad(total, pixels)[0].isfinite().all()


def test_an_attack_that_moves_the_model_is_less_stable_than_its_clean_twin(
    plain, clean_examples, attacked_examples
):
    clean, attacked = (
        instability(plain.engine.net.opinions.encoder, torch.stack([to_tensor(load_image(p)) for p in paths]))
        for paths in (clean_examples[2:], attacked_examples[2:])
    )
    assert (attacked > clean + 1).all()


def test_appeals_move_only_doubtful_windows_and_alike_in_a_batch(
    plain, faint, clean_examples, attacked_examples
):
    pictures = [load_image(clean_examples[2]), faint, load_image(attacked_examples[2])]
    unheard = plain.engine.without_appeals()
    before, after = ([m.score for m in engine.measure(pictures)] for engine in (unheard, plain.engine))
    assert [abs(old - new) > 0.01 for old, new in zip(before, after, strict=True)] == [False, True, False]
    assert plain.scan(faint).score == pytest.approx(after[1], abs=0.01)


@pytest.mark.parametrize("broken", ["referee", "encoder"])
def test_a_broken_opinion_never_reads_as_clean(faint, broken):
    firewall = Firewall.load(device="cpu", dtype=torch.float32)
    net = firewall.engine.net
    if broken == "referee":
        net.opinions.referee.heads[0].scale.fill_(torch.nan)
    else:
        encoder = net.opinions.encoder
        net.opinions = net.opinions._replace(encoder=lambda pixels: encoder(pixels) * torch.nan)
    with pytest.raises(DetectorError, match="not a number"):
        firewall.scan(faint)


def test_appeals_without_a_referee_are_refused():
    detector = Detector.load()
    with pytest.raises(DetectorError, match="different kinds"):
        Firewall.load(Detector(detector.record, detector.parts[:3]))


def test_a_fitted_referee_corrects_scores_that_are_wrong():
    torch.manual_seed(0)
    attacked = torch.rand(900) < 0.5
    shown = torch.randn(900, referee.SPECTRUM + 4)
    shown[:, :40] += attacked[:, None]
    cases = {"a.exhibits": shown[:600], "a.scores": torch.ones(600), "a.attacked": attacked[:600]}
    corrected = 1 + fit_referee(["a"], [cases])(shown[600:, None])[:, 0]
    assert ((corrected > 0) == attacked[600:]).float().mean() > 0.9
