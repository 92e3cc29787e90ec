import subprocess
import sys

import pytest
import torch

from pixelwall.detectors.detector import Detector
from pixelwall.detectors.window_settings import WindowSettings
from pixelwall.firewall.backbone_cache import load_backbone, plain_backbone

CPU = torch.device("cpu")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
def test_the_cached_graph_computes_what_the_model_does(dtype, tolerance, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    detector = Detector.load()
    settings = WindowSettings.model_validate(detector.record.preprocessing)
    load_backbone(detector, settings, CPU, dtype)
    (cached,) = (tmp_path / "pixelwall").iterdir()
    if dtype == torch.bfloat16:
        whole = cached.read_bytes()
        cached.write_bytes(whole[:-4] + b"junk")
        load_backbone(detector, settings, CPU, dtype)
        assert cached.read_bytes() == whole
    frozen, plain = (
        load_backbone(detector, settings, CPU, dtype).exact,
        plain_backbone(detector, settings, CPU, dtype),
    )
    for count, side in zip((3, 1), settings.sides, strict=True):
        pixels = torch.rand(count, 3, side, side, generator=torch.Generator().manual_seed(0))
        ours = frozen(pixels)
        for layer, expected in plain(pixels).items():
            assert (ours[layer] - expected).float().norm() <= tolerance * expected.float().norm()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the cache is for CPUs")
def test_a_second_start_needs_no_transformers(firewall, clean_examples):
    code = (
        "import sys, pixelwall; print(pixelwall.Firewall.load().scan(sys.argv[1]).verdict);"
        "print('transformers' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code, clean_examples[0]], capture_output=True, text=True)
    assert result.stdout.split() == ["clean", "False"]
