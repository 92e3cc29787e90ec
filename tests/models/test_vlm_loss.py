import pytest
import torch
from torchvision.transforms.functional import to_pil_image

from pixelwall import ModelError
from pixelwall.attacks.batch import stack_pictures
from pixelwall.models.vlm_loss import TextLoss, _unfuse, load_text_loss
from tests.models.tiny import VLMS, folder_of, noisy, smooth, tiny

PIXELS = stack_pictures([smooth(0, (32, 32)), noisy(1, (32, 32))])
PAIRS = [("describe this image .", "this image"), ("describe", "image . this . describe"), ("describe", ".")]


@pytest.mark.parametrize("name", VLMS)
def test_scoring_pairs_together_equals_scoring_each_alone(name):
    vlm, pixels = TextLoss(tiny(name)), PIXELS.clone().requires_grad_()
    together = vlm.score(pixels, PAIRS)
    alone = [[vlm.score(pixels[row : row + 1], [pair]) for pair in PAIRS] for row in range(2)]
    for field in range(2):
        plain = torch.stack([torch.cat([scores[field][0] for scores in row]) for row in alone])
        torch.testing.assert_close(together[field], plain, atol=1e-4, rtol=0)
        fast_gradient, plain_gradient = (
            torch.autograd.grad(each.sum(), pixels, retain_graph=True)[0] for each in (together[field], plain)
        )
        assert plain_gradient.abs().max() > 0
        assert (fast_gradient - plain_gradient).norm() <= 1e-2 * plain_gradient.norm()
    assert len(vlm.generate(PIXELS, "describe", 2)) == 2


def test_loss_equals_the_models_own_and_the_tower_runs_once():
    adapter = tiny("llava")
    inputs = adapter.inputs([to_pil_image(PIXELS[0])], "describe")
    answer = torch.tensor([adapter.processor.tokenizer("this image", add_special_tokens=False).input_ids])
    ids = torch.cat([inputs["input_ids"], answer], dim=1)
    labels = torch.cat([torch.full_like(inputs["input_ids"], -100), answer], dim=1)
    expected = adapter.model(input_ids=ids, pixel_values=inputs["pixel_values"], labels=labels).loss
    batches = []
    with adapter.family.tower.register_forward_hook(lambda _, __, out: batches.append(len(out[0]))):
        loss = TextLoss(adapter).score(PIXELS[:1], [("describe", "this image"), *PAIRS]).loss
    torch.testing.assert_close(loss[0, 0], expected, atol=1e-4, rtol=0)
    assert batches == [1]


@pytest.mark.parametrize("name", VLMS)
def test_plain_attention_gives_what_the_fused_kernel_does(name):
    plain = load_text_loss(folder_of(name), device="cpu", dtype=torch.float32)
    pictures = [smooth(0, (48, 32)), noisy(1, (32, 32))]  # One is padded, where the model pads.
    fused = plain.adapter.activations(pictures, ["projector"])
    _unfuse(plain.adapter.family.tower)
    torch.testing.assert_close(plain.adapter.activations(pictures, ["projector"]), fused, atol=1e-4, rtol=0)


def test_tiles_are_a_choice_and_an_encoder_is_refused():
    for tiles in (False, True):
        vlm = load_text_loss(folder_of("idefics3"), device="cpu", tiles=tiles)
        assert vlm.adapter.inputs(PIXELS)["pixel_values"].shape[1] == (5 if tiles else 1)
        assert vlm.score(PIXELS, PAIRS).loss.isfinite().all()
    with pytest.raises(ModelError, match="no language model"):
        TextLoss(tiny("dinov2"))


def test_a_classifier_and_a_prompt_with_its_own_image_token_are_refused():
    with pytest.raises(ModelError, match="no language model"):
        load_text_loss(folder_of("timm"), device="cpu", dtype=torch.bfloat16)
    with pytest.raises(ModelError, match="leave <image> out"):
        TextLoss(tiny("llava")).score(PIXELS, [("<image> describe", "this")])
