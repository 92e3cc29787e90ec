import pytest
import timm
import torch
from timm.models._hub import save_for_hf

from pixelwall import ModelError
from pixelwall.attacks.batch import stack_pictures
from pixelwall.attacks.loop import gradient_of
from pixelwall.models.classifier import load_classifier
from pixelwall.models.surrogates import load_surrogate, model_kind
from tests.models.tiny import BUILDERS, VLMS, folder_of, smooth, tiny

PIXELS = stack_pictures([smooth(0, (50, 37)), smooth(1, (50, 37))])


def load(name, **options):
    return load_surrogate(folder_of(name), device="cpu", dtype=torch.float32, **options)


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("depth", [None, 1])
def test_every_family_gives_features_with_a_gradient(name, depth):
    surrogate, pixels = load(name, depth=depth), PIXELS.clone().requires_grad_()
    features = surrogate(pixels)
    assert features.pooled.ndim == features.summary.ndim == 2
    assert features.tokens.shape[::2] == (2, 32)
    if name not in ("qwen2-vl", "qwen2.5-vl", "florence2"):
        assert features.tokens.shape[1] == 16
    assert (features.logits is not None) == (name in ("timm", "vit") and depth is None)
    assert torch.autograd.grad(features.pooled[:, 0].sum(), pixels)[0].abs().amax(dim=(1, 2, 3)).all()
    assert not any(parameter.requires_grad for parameter in surrogate.parameters())
    assert model_kind(folder_of(name)) == (
        "vlm" if name in VLMS else "classifier" if name in ("timm", "vit") else "encoder"
    )


@pytest.mark.parametrize("name", ["timm", "vit", "dinov2", "clip", "idefics3", "qwen2.5-vl"])
def test_bfloat16_gives_nearly_the_same_gradient(name):
    fast = load_surrogate(folder_of(name), device="cpu", dtype=torch.bfloat16)
    gradients = (
        gradient_of(lambda x, model=model: model(x).pooled[:, 0], PIXELS) for model in (fast, load(name))
    )
    assert torch.cosine_similarity(*(gradient.flatten(1) for gradient in gradients)).min() > 0.98


def test_clip_gives_its_projected_embedding():
    picture, adapter = smooth(0, (32, 32)), tiny("clip")
    expected = adapter.model.get_image_features(**adapter.inputs([picture])).pooler_output
    torch.testing.assert_close(load("clip")(stack_pictures([picture])).pooled, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["timm", "dinov2", "clip", "siglip", "idefics3"])
def test_depth_and_size_make_a_smaller_model(name):
    whole, cut = load(name), load(name, depth=1, size=24)
    assert cut(PIXELS).tokens.shape[1] == 9
    assert sum(map(torch.numel, cut.parameters())) < sum(map(torch.numel, whole.parameters()))


@pytest.mark.parametrize("name", ["resnet", "vit"])
def test_a_classifiers_smooth_path_follows_its_own_preprocessing(name, tmp_path):
    if name == "resnet":
        torch.manual_seed(0)
        save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    folder = str(tmp_path) if name == "resnet" else folder_of(name)
    cropped, stretched = (load_classifier(folder, crop=crop, dtype=torch.float32) for crop in (True, False))
    deployed = cropped.deployed(PIXELS)
    assert (cropped(PIXELS) - deployed).norm() < (stretched(PIXELS) - deployed).norm() / 5


def test_unusable_models_are_named(tmp_path):
    with pytest.raises(ModelError, match="no classification head"):
        load_classifier(folder_of("dinov2"))
    with pytest.raises(ModelError, match=tmp_path.name):
        load_surrogate(str(tmp_path))
