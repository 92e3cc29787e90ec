"""`protect` on every family, with a dense detector that tells noisy pictures from smooth ones."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch

from pixelwall import AdversarialImageError, DetectorError, Firewall, ModelError, UsageError, protect
from pixelwall.fitting.recipe import Recipe, fit
from pixelwall.models.loading import load_model
from tests.models.tiny import BUILDERS, VLMS, folder_of, noisy, smooth, tiny

SHORT = {"max_new_tokens": 3, "do_sample": False}
WIDE = (64, 24)


@cache
def detector_for(name, layers=None, **preprocessing):
    """Its threshold lies midway between the scores of the test pictures."""
    adapter = tiny(name, **preprocessing)
    layers = layers or (
        ("vision.0", "projector", "language.1.mlp") if name in VLMS else ("vision.0", "vision.1.mlp")
    )
    sizes = [(40, 40), WIDE]
    clean, attacked = ([make(0, size) for size in sizes] for make in (smooth, noisy))
    detector = fit(adapter, clean * 8, attacked, Recipe(method="dense", layers=layers, fpr=0.2)).detector
    guard = protect(adapter.model, detector.with_record(calibration=threshold(detector, 1e9)))
    with guard:
        run(adapter, clean + attacked)
    scores = list(guard.scores.values())
    assert max(scores[:2]) < min(scores[2:])
    return detector.with_record(calibration=threshold(detector, (max(scores[:2]) + min(scores[2:])) / 2))


def threshold(detector, value):
    return detector.record.calibration.model_copy(update={"threshold": value})


@torch.no_grad()
def run(adapter, pictures, **options):
    """The model's usual call."""
    model = adapter.model
    if adapter.family.language_path:
        inputs = adapter.inputs(pictures, "describe this image .")
        answer = model.generate(
            **inputs, **SHORT, **options, output_logits=True, return_dict_in_generate=True
        )
        return torch.stack(answer.logits)
    pixels = adapter.inputs(pictures)["pixel_values"]
    output = getattr(model, "get_image_features", model)(pixels)
    return output if isinstance(output, torch.Tensor) else output[0]


def hooks_of(model):
    """Less those that transformers adds for itself on a first call."""
    hooks = [
        hook for m in model.modules() for hook in (*m._forward_hooks.values(), *m._forward_pre_hooks.values())
    ]
    return [hook for hook in hooks if "capturing" not in repr(hook)], [
        set(vars(m)) & {"forward", "generate"} for m in model.modules()
    ]


@pytest.mark.parametrize("name", BUILDERS)
def test_passes_clean_unchanged_names_flagged_rows_and_cleans_up(name):
    adapter, detector = tiny(name), detector_for(name)
    clean, mixed = [smooth(0), smooth(0, WIDE)], [smooth(0, WIDE), noisy(0), smooth(0), noisy(0, WIDE)]
    expected, before = run(adapter, clean), hooks_of(adapter.model)
    with protect(adapter.model, detector):
        assert torch.equal(run(adapter, clean), expected)
        with pytest.raises(AdversarialImageError) as caught:
            run(adapter, mixed)
        assert torch.equal(run(adapter, clean), expected)
    assert caught.value.indices == (1, 3)
    assert hooks_of(adapter.model) == before
    run(adapter, mixed)


@pytest.mark.parametrize("name", VLMS)
def test_stops_before_any_token_and_beams_keep_the_callers_rows(name):
    adapter, logits = tiny(name), []
    guard = protect(adapter.model, detector_for(name))
    head = adapter.model.get_output_embeddings().register_forward_hook(lambda *_: logits.append(1))
    with head, guard, pytest.raises(AdversarialImageError) as caught:
        run(adapter, [smooth(0, WIDE), noisy(0), smooth(0)], num_beams=2)
    assert caught.value.indices == (1,)
    assert not logits


@pytest.mark.parametrize("name", ["idefics3", "qwen2.5-vl", "llava"])
def test_several_images_in_a_prompt_are_judged_one_by_one(name):
    adapter = tiny(name)
    detector = detector_for(name, ("vision.0", "projector"))
    one = adapter.family.prompt(adapter.processor, "describe")

    def call(*rows):
        images = rows if name == "idefics3" else [image for row in rows for image in row]
        text = [one * len(row) or "describe" for row in rows]
        return adapter.model(
            **adapter.processor(images=list(images), text=text, padding=True, return_tensors="pt")
        )

    with protect(adapter.model, detector) as guard:
        call([smooth(0), smooth(0, WIDE)], [smooth(0)])
        with pytest.raises(AdversarialImageError) as caught:
            call([smooth(0), smooth(0, WIDE)], [], [smooth(0), noisy(0, WIDE), smooth(0)], [smooth(0)])
        assert caught.value.indices == (2,)
        assert list(guard.scores) == [0, 2, 3]
        adapter.model(input_ids=torch.tensor([[5, 6]]))


def test_scores_equal_those_of_scan():
    adapter, detector = tiny("idefics3"), detector_for("idefics3", ("vision.0", "projector"))
    with protect(adapter.model, detector) as guard:
        run(adapter, [smooth(0)])
    firewall = Firewall.load(detector, device="cpu")
    assert guard.scores[0] == pytest.approx(firewall.scan(smooth(0)).score, abs=0.01)


def test_concurrent_calls_get_their_own_verdicts():
    adapter, detector = tiny("llava"), detector_for("llava")
    guard, together = protect(adapter.model, detector), threading.Barrier(4)

    def request(index):
        with guard:
            try:
                return run(adapter, [(noisy if index % 2 else smooth)(0)])
            except AdversarialImageError:
                return None

    def wait(*_):
        """Holds all four inside the model at once, between two of the layers read."""
        together.wait(20)

    expected = run(adapter, [smooth(0)])
    with adapter.module("vision.1").register_forward_hook(wait), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(request, range(8)))
    assert [result is None for result in results] == [False, True] * 4
    assert all(torch.equal(result, expected) for result in results[::2])
    assert "generate" not in vars(adapter.model)


def test_blocks_may_close_in_any_order_and_cover_inner_entry_points():
    adapter = tiny("timm")
    first, second = (protect(adapter.model, detector_for("timm")) for _ in range(2))
    pixels = adapter.inputs([noisy(0)])["pixel_values"]
    first.__enter__()
    with second:
        first.__exit__()
        with pytest.raises(AdversarialImageError):
            adapter.model.forward_features(pixels)
    adapter.model(pixels)


@pytest.mark.parametrize(
    ("name", "fitted", "used", "named"),
    [
        ("idefics3", {"do_image_splitting": False}, {}, "do_image_splitting=False"),
        ("idefics3", {}, {"do_image_splitting": False}, "do_image_splitting=True"),
        ("idefics3", {}, {"size": {"longest_edge": 96}}, "size="),
        ("qwen2-vl", {}, {"min_pixels": 6400, "max_pixels": 9000}, "max_pixels=2304"),
        ("dinov2", {}, {"crop_size": {"height": 24, "width": 24}}, "crop_size="),
        ("vit", {}, {"image_std": [0.05] * 3}, "image_std="),
    ],
)
def test_another_preprocessing_is_refused_by_name(name, fitted, used, named):
    detector, other = (
        detector_for(name, **fitted),
        load_model(folder_of(name), preprocessing=used, dtype=torch.float32),
    )
    with protect(other.model, detector), pytest.raises(DetectorError, match=named):
        run(other, [smooth(0)])
    with pytest.raises(DetectorError, match="size=" if "qwen" in name else named):
        protect(other.model, detector, processor=other.image_processor)


def test_a_detector_for_another_model_points_to_fit():
    detector, changed = detector_for("vit"), copy.deepcopy(tiny("vit").model)
    changed.vit.embeddings.patch_embeddings.projection.weight.neg_()
    hub_named = copy.deepcopy(tiny("vit").model)
    hub_named.name_or_path = "maker/other"
    cases = [
        (changed, detector),
        (tiny("vit").model, detector_for("llava")),
        (tiny("vit").model, detector.with_record(views="windows")),
        (hub_named, detector.with_record(model={"id": "maker/first"})),
    ]
    for model, wrong in cases:
        with pytest.raises(DetectorError, match="pixelwall fit --model"):
            protect(model, wrong)


def test_what_cannot_be_scored_is_refused():
    adapter = tiny("qwen2-vl")
    inputs = adapter.inputs([smooth(0)], "describe")
    with protect(adapter.model, detector_for("qwen2-vl")):
        with pytest.raises(UsageError, match="pixel_values_videos"):
            adapter.model(**inputs, pixel_values_videos=inputs["pixel_values"])
        with pytest.raises(ModelError, match=r"language\.1\.mlp never fired"):
            adapter.model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"])
        with pytest.raises(DetectorError, match="not a number"):
            adapter.model(**inputs | {"pixel_values": inputs["pixel_values"] * torch.nan})


def test_images_passed_under_another_name_are_still_scored():
    adapter = tiny("vit")
    model = copy.deepcopy(adapter.model)
    model.forward = lambda *images: model.vit(*images)
    with protect(model, detector_for("vit")), pytest.raises(AdversarialImageError):
        model(adapter.inputs([noisy(0)])["pixel_values"])
