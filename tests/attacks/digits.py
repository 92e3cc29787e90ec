"""A small classifier, trained in a second on scikit-learn's digits."""

from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import nn

from pixelwall.attacks.region import to_8bit


@cache
def digits():
    """The model, 32 pictures that it gets right and was not trained on, and their labels."""
    data = load_digits()
    grey = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16
    # Low contrast, so that everyday budgets such as 8/255 fool it on some pictures and not on others.
    pixels = to_8bit(
        0.35 + 0.3 * nn.functional.interpolate(grey, size=12, mode="bilinear").repeat(1, 3, 1, 1)
    )
    labels = torch.tensor(data.target)
    with torch.random.fork_rng(), torch.enable_grad():
        torch.manual_seed(0)
        layers = [nn.BatchNorm2d(3), nn.Conv2d(3, 8, 3, stride=2), nn.GELU(), nn.Flatten()]
        model = nn.Sequential(*layers, nn.Linear(200, 32), nn.GELU(), nn.Linear(32, 10))
        optimiser = torch.optim.Adam(model.parameters(), 0.01)
        for rows in torch.randint(1500, (150, 64)):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(pixels[rows]), labels[rows]).backward()
            optimiser.step()
    model.eval().requires_grad_(False)
    right = 1500 + (model(pixels[1500:]).argmax(dim=1) == labels[1500:]).nonzero()[:32, 0]
    return model, pixels[right], labels[right]
