import pytest
import torch
from torch import nn
from torchvision.transforms.functional import pil_to_tensor

from pixelwall import load_image
from pixelwall.detectors.detector import Detector
from pixelwall.detectors.screen import Int8Screen, Screen
from pixelwall.models import int8
from pixelwall.models.frozen import Frozen, freeze
from pixelwall.models.quantise import Quantiser, input_ranges

pytestmark = pytest.mark.skipif(not int8.available(torch.device("cpu")), reason="this CPU lacks VNNI")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(32, 32), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, tokens):
        return self.mlp(self.left(tokens) + self.right(tokens))


@pytest.mark.parametrize("seed", range(3))
def test_a_quantised_graph_follows_the_plain_one_whatever_the_batch(seed):
    torch.manual_seed(seed)
    block = Block().requires_grad_(False)
    # Channels of unlike offset and spread, as a layer norm leaves them.
    examples, tokens = (torch.randn(8, 50, 32) * (0.2 + torch.rand(32)) + 3 * torch.randn(32)).chunk(2)
    program, tensors = freeze(block, examples, "block")
    quantised = Quantiser(tensors, input_ranges(program, tensors, examples))(program)
    (ours,), (plain,) = quantised(tokens), Frozen(program, tensors)(tokens)
    assert 0 < (ours - plain).norm() < 0.05 * plain.norm()
    assert torch.equal(quantised(tokens[:1])[0], ours[:1])


def test_the_int8_screen_follows_the_plain_one(clean_examples, attacked_examples):
    (screen,) = (part for part in Detector.load().parts if isinstance(part, Screen))
    levels = torch.stack([pil_to_tensor(load_image(path)) for path in clean_examples + attacked_examples])
    ours, plain = (votes[:, 0].clamp(-6, 6) for votes in (Int8Screen(screen)(levels), screen(levels)))
    assert (ours - plain).abs().mean() < 0.1 * plain.std()
