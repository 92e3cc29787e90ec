"""One contract, run over every family."""

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torchvision.transforms.functional import to_tensor

from pixelwall.core.errors import ImageError, ModelError, UsageError
from pixelwall.models.loading import family_of, load_model, name_of
from pixelwall.models.preprocessing import build_processor, run_processor, timm_settings
from pixelwall.models.token_maps import token_maps
from tests.models.tiny import BUILDERS, VLMS, folder_of, noisy, smooth, tiny

# (views, tokens) of a 40 px square at vision.0, and after the projector.
SHAPES = dict.fromkeys(BUILDERS, ((1, 16), (1, 16))) | {
    "idefics3": ((5, 16), (5, 4)),
    "smolvlm": ((5, 16), (5, 4)),
    "qwen2-vl": ((1, 100), (1, 25)),
    "qwen2.5-vl": ((1, 100), (1, 25)),
    "blip-2": ((1, 16), (1, 4)),
    "instructblip": ((1, 16), (1, 4)),
    "florence2": ((1, 64), (1, 17)),
}
every_family = pytest.mark.parametrize("name", BUILDERS)


@every_family
def test_each_layer_gives_image_tokens_only_and_batching_changes_nothing(name):
    adapter = tiny(name)
    pictures = [smooth(0), noisy(1, (64, 24))]
    together = adapter.activations(pictures, adapter.layers)
    vision, projected = SHAPES[name]
    assert together[0]["vision.0"].shape == together[0]["vision.0.mlp"].shape == (*vision, 32)
    for layer in ("projector", "language.2", "language.0.mlp") if name in VLMS else ():
        assert together[0][layer].shape == (*projected, 32)
    for picture, batched in zip(pictures, together, strict=True):
        for layer in adapter.layers:
            alone = adapter.activations([picture], [layer])[0][layer]
            torch.testing.assert_close(batched[layer], alone, atol=2e-4, rtol=1e-4)


@every_family
def test_stops_after_the_last_layer_wanted_and_leaves_no_hooks(name):
    adapter, calls = tiny(name), []
    with adapter.module("vision.1").register_forward_pre_hook(lambda *_: calls.append(1)):
        adapter.activations([smooth(0)], ["vision.0"])
        assert not calls
        adapter.activations([smooth(0)], ["vision.1"])
        assert calls
    assert not any("Tap" in repr(hook) for hook in adapter.module("vision.0")._forward_hooks.values())


@every_family
def test_tensors_match_pictures_and_carry_gradients(name):
    adapter = tiny(name)
    layer = "language.1" if name in VLMS else "vision.2"
    pixels = to_tensor(smooth(3))[None].requires_grad_()
    tokens = adapter.encoder(layer)(pixels)
    expected = adapter.activations([smooth(3)], [layer])[0][layer]
    assert torch.cosine_similarity(tokens.flatten(), expected.flatten(), dim=0) > 0.995
    assert torch.autograd.grad(tokens[..., 0].sum(), pixels)[0].abs().max() > 0


@every_family
def test_a_module_path_is_the_same_as_its_friendly_name(name):
    adapter = tiny(name)
    path = next(
        path for path, module in adapter.model.named_modules() if module is adapter.module("vision.1")
    )
    found = adapter.activations([smooth(0)], [path, "vision.1"])[0]
    assert torch.equal(found[path], found["vision.1"])
    with pytest.raises(ModelError, match=r"vision\.0 to vision\.2"):
        adapter.activations([smooth(0)], ["vision.3"])


@every_family
def test_token_maps_put_a_change_where_it_was_made(name):
    adapter, before = tiny(name), smooth(0, (48, 48))
    after = before.copy()
    after.paste(noisy(0, (12, 10)), (34, 14))
    old, new = (token_maps(adapter, picture, ["vision.0.mlp"])[-1] for picture in (before, after))
    change = (old.grids["vision.0.mlp"] - new.grids["vision.0.mlp"]).norm(dim=-1)
    row, column = np.unravel_index(change.argmax().item(), change.shape)
    assert 0.25 < (row + 0.5) / change.shape[0] < 0.5 and (column + 0.5) / change.shape[1] > 0.7
    assert new.box == pytest.approx((0, 0, 1, 1), abs=0.08)


@pytest.mark.parametrize("name", VLMS)
def test_probe_attention_covers_the_image_tokens_of_every_head(name):
    adapter, probe = tiny(name), "probe:Is there a clock?"
    found = adapter.activations([smooth(0)], [probe, "vision.0"])[0]
    views, tokens = SHAPES[name][1]
    assert found[probe].shape == (1, views * tokens, 3 * 2)
    assert 0 < found[probe].sum(1).min() <= found[probe].sum(1).max() <= 1
    torch.testing.assert_close(
        found["vision.0"], adapter.activations([smooth(0)], ["vision.0"])[0]["vision.0"]
    )


def test_tokens_are_the_models_own_hidden_states():
    adapter = tiny("dinov2-registers")
    states = adapter.model(**adapter.inputs([smooth(0)]), output_hidden_states=True).hidden_states
    assert torch.equal(adapter.activations([smooth(0)], ["vision.1"])[0]["vision.1"], states[2][:, 5:])


def test_padded_patches_are_left_out():
    adapter = tiny("idefics3", do_image_splitting=False)
    inputs = adapter.inputs([smooth(0), smooth(1)])
    inputs["pixel_attention_mask"][1, :, 16:] = 0
    views = adapter.read(inputs, [adapter.family.point("vision.0")])["vision.0"]
    assert [len(view) for view in views] == [16, 8]


def test_a_prompt_has_room_for_a_smaller_view():
    adapter = load_model(str(folder_of("idefics3")), preprocessing={"max_image_size": {"longest_edge": 16}})
    inputs = adapter.inputs([smooth(0)], "What is this?")
    assert adapter.model(**inputs).logits.isfinite().all()


def test_a_sample_of_views_keeps_the_whole_picture():
    adapter = tiny("idefics3")
    every, some = (
        adapter.activations([smooth(0)], ["vision.0"], max_views=n)[0]["vision.0"] for n in (None, 2)
    )
    assert len(some) == 2
    torch.testing.assert_close(some[-1], every[-1])


def test_timm_preprocessing_matches_timms_own():
    model = timm.create_model("vit_tiny_patch16_224", depth=1)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    picture = noisy(0, (300, 300))
    ours = run_processor(build_processor(timm_settings(model)), [picture])["pixel_values"][0]
    assert (ours - transform(picture)).abs().max() < 0.02


def test_a_hook_that_never_fires_is_an_error():
    adapter = load_model(folder_of("vit"))
    adapter.family.tower.add_module("unused", torch.nn.Identity())
    with pytest.raises(ModelError, match="never fired"):
        adapter.activations([smooth(0)], ["vit.unused"])


def test_what_cannot_be_used_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"'ResNet'.*qwen2_5_vl"):
        family_of(timm.create_model("resnet10t"))
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"'bert'.*llava"):
        load_model(str(tmp_path))
    with pytest.raises(ModelError, match="cannot find the model"):
        load_model(str(tmp_path / "missing"))
    with pytest.raises(UsageError, match=r"'splitting'.*do_image_splitting"):
        load_model(folder_of("idefics3"), preprocessing={"splitting": False})
    with pytest.raises(UsageError, match="cannot preprocess"):
        load_model(folder_of("idefics3"), preprocessing={"size": "big"})
    with pytest.raises(ModelError, match="not one vector an image token"):
        tiny("deit").activations([smooth(0)], ["pooler"])
    with pytest.raises(ImageError, match="200 times"):
        tiny("clip").activations([Image.new("RGB", (1, 20_000))], ["vision.0"])


def test_a_timm_model_from_the_hub_is_named_without_its_revision():
    name = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    assert name_of(load_model(name).model) == name
