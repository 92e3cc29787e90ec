import threading

import pytest
import torch

from pixelwall.core.errors import DetectorError, ModelError
from pixelwall.detectors.diagnoser import Behaviour, DiagnoserConfig, Disruption
from pixelwall.detectors.gates import Gates, GatesConfig
from pixelwall.diagnosis.behaviours import disruptions, name_of, summarised
from pixelwall.models.loading import load_model
from pixelwall.models.vit import class_tokens, inspect, network_of
from pixelwall.repair.shift import Shift
from tests.models.tiny import ENCODERS, folder_of, noisy, smooth, tiny

HARMLESS = Disruption(shift=0.05, flattening=0.05)


def inputs_of(adapter):
    return adapter.inputs([smooth(0), noisy(1), smooth(2)])


def gates_for(adapter, scrambled=False, **settings):
    behaviours = (Behaviour(name="shifting", typical=HARMLESS, share=0.5),) * 2
    diagnoser = DiagnoserConfig(block=0, width=32, components=2, behaviours=behaviours, harmless=HARMLESS)
    settings = {"tokens": inspect(adapter, inputs_of(adapter), [0]).tokens} | settings
    with torch.random.fork_rng():
        torch.manual_seed(0)
        gates = Gates(GatesConfig(diagnoser=diagnoser, blocks=(1, 2), heads=2, **settings)).requires_grad_(
            False
        )
        for parameter in gates.per_block.parameters() if scrambled else ():
            parameter.normal_(std=0.5)
    return gates


def output(adapter, inputs):
    return network_of(adapter).encode(inputs["pixel_values"]).tokens


def eager(name):
    adapter = load_model(folder_of(name), device="cpu", dtype=torch.float32)
    if name == "timm":
        for block in adapter.model.blocks:
            block.attn.fused_attn = False
    else:
        adapter.model.set_attn_implementation("eager")
    return adapter


@pytest.mark.parametrize("name", ENCODERS)
def test_gates_start_as_the_identity_and_touch_only_their_rows(name):
    adapter = tiny(name)
    inputs = inputs_of(adapter)
    usual = output(adapter, inputs)
    with gates_for(adapter).attached(adapter, inputs, [0, 1, 2]):
        torch.testing.assert_close(output(adapter, inputs), usual)
    with gates_for(adapter, scrambled=True).attached(adapter, inputs, [1]):
        gated = output(adapter, inputs)
    assert torch.equal(gated[[0, 2]], usual[[0, 2]])
    assert not torch.allclose(gated[1], usual[1], atol=1e-5)
    assert torch.equal(output(adapter, inputs), usual)


@pytest.mark.parametrize("name", ["timm", "vit", "clip-vision"])
def test_fused_and_eager_attention_are_gated_alike(name):
    gates, results = gates_for(tiny(name), scrambled=True), []
    for adapter in (tiny(name), eager(name)):
        with gates.attached(adapter, inputs := inputs_of(adapter), [0, 2]):
            results.append(output(adapter, inputs))
    torch.testing.assert_close(*results)


def test_inspection_gives_the_models_own_class_token_and_attention():
    adapter = eager("vit")
    own = adapter.model(**inputs_of(adapter), output_attentions=True, output_hidden_states=True)
    seen = inspect(tiny("vit"), inputs_of(adapter), [1])
    torch.testing.assert_close(seen.summaries[1], own.hidden_states[2][:, 0])
    torch.testing.assert_close(seen.attention[1].flatten(2), own.attentions[1][:, :, 0, 1:])


def test_the_token_mean_stands_in_for_a_missing_class_token():
    adapter = tiny("siglip-vision")
    mean = adapter.activations([smooth(0)], ["vision.1"])[0]["vision.1"].mean(1)
    torch.testing.assert_close(class_tokens(adapter, adapter.inputs([smooth(0)]), [1])[1], mean)


@pytest.mark.parametrize("reads_tokens", [False, True])
def test_each_image_of_a_batch_gets_its_own_gate_and_rows_sum_to_one(reads_tokens):
    gates = gates_for(tiny("vit"), scrambled=True, reads_tokens=reads_tokens)
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(1, 2, 17, 17, generator=generator).expand(2, -1, -1, -1)
    tokens = torch.randn(1, 17, 32, generator=generator).expand(2, -1, -1)
    routes = gates.routes(torch.tensor([0, 1]))
    together = gates.edit(routes)(1, logits, tokens)
    torch.testing.assert_close(together[1:], gates.edit(routes[1:])(1, logits[1:], tokens[1:]))
    torch.testing.assert_close(together.sum(-1), torch.ones(2, 2, 17))
    assert (together[0] - together[1]).abs().max() > 0.1


def test_another_thread_is_not_gated():
    adapter, results = tiny("timm"), []
    inputs = inputs_of(adapter)
    with gates_for(adapter, scrambled=True).attached(adapter, inputs, [0, 1, 2]):
        other = threading.Thread(target=lambda: results.append(output(adapter, inputs)))
        other.start()
        other.join()
    assert torch.equal(results[0], output(adapter, inputs))


def test_what_cannot_be_gated_is_refused():
    adapter = tiny("timm")
    inputs = inputs_of(adapter)
    other_size = gates_for(adapter, tokens=50).attached(adapter, inputs, [0])
    with pytest.raises(DetectorError, match="fitted on 50 tokens"), other_size:
        output(adapter, inputs)
    hidden = eager("timm")
    hidden.model.blocks[1].attn = torch.nn.Sequential()
    hidden.model.blocks[1].attn.forward = lambda tokens, **_: tokens
    with pytest.raises(ModelError, match=r"cannot reach the attention map of vision\.1"):
        inspect(hidden, inputs, [1])
    with pytest.raises(ModelError, match="is a VLM"):
        network_of(tiny("llava"))


@pytest.mark.parametrize("size", [(40, 56), (1, 3)])
def test_shift_moves_a_picture_by_half_a_patch_and_keeps_its_size(size):
    pixels = torch.zeros(1, 3, *size)
    pixels[..., 16:24, 24:32] = 1
    torch.testing.assert_close(Shift()(pixels), pixels.roll((8, 8), (2, 3)), atol=0.05, rtol=0)


def test_planted_behaviours_get_their_names():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(20, 3, 49, generator=generator) + 4 * torch.randn(20, 1, 49, generator=generator)

    def named(changed):
        maps = (each.softmax(-1).unflatten(-1, (7, 7)) for each in (changed, logits))
        return name_of(summarised(disruptions(*maps)), HARMLESS)

    assert named(logits.roll(10, -1)) == "shifting"
    assert named(logits * 2) == "shifting"
    assert named(logits / 4) == "attenuation"
    assert named(logits + 0.02 * torch.randn(logits.shape, generator=generator)) == "clean-like"
