"""Repairing, diagnosing and attacking."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from http.client import HTTPConnection

from benchmarks.attack_common import clean_paths, load
from benchmarks.serving_rig import CHAT, post, request
from benchmarks.suite.bench import Bench, Row
from pixelwall.attacks.goals import Misclassify
from pixelwall.attacks.harness import run_attack
from pixelwall.attacks.methods import make_attack
from pixelwall.firewall.diagnose import Diagnostician
from pixelwall.firewall.repairer import Repairer
from pixelwall.models.classifier import load_classifier

CLASSIFIER = "timm/resnet18.a1_in1k"


def repair(bench: Bench) -> Iterator[Row]:
    repairer = Repairer(bench.firewall)

    def in_python(file: bytes) -> None:
        if (outcome := repairer.repair(file).outcome) != "repaired":
            raise RuntimeError(f"the image was {outcome}, so this would not time a repair")

    def over_http(file: bytes) -> None:
        with closing(HTTPConnection("127.0.0.1", bench.server[0])) as connection:
            post(connection, CHAT, request(bench.unseen(file)))

    for (name, file), repeats in zip(bench.attacked.items(), (5, 1), strict=True):
        jobs = {"Python": in_python, "HTTP": over_http, "scan": bench.firewall.scan}
        times = bench.times({who: partial(job, file) for who, job in jobs.items()}, repeats)
        yield Row("Python", name, times["Python"], "`scan` alone", times["scan"])
        yield Row("HTTP", name, times["HTTP"], "`repair` in Python", times["Python"])
    name, file = next(iter(bench.attacked.items()))
    yield bench.command(name, "repair", bench.file("image.png", file), out="repaired")


def diagnose(bench: Bench) -> Iterator[Row]:
    diagnostician = Diagnostician(bench.firewall)
    for name, file in bench.attacked.items():
        ours, scan = (partial(job, file) for job in (diagnostician.diagnose, bench.firewall.scan))
        yield bench.versus("Python", name, ours, "`scan` alone", scan)
    name, file = next(iter(bench.attacked.items()))
    yield bench.command(name, "diagnose", bench.file("image.png", file))


def attack(bench: Bench) -> Iterator[Row]:
    from benchmarks.attack_peers import STEPS, Logits, equal_settings  # Only this needs torchattacks.

    classifier, eps = load_classifier(CLASSIFIER, device=bench.device, crop=False), 1 / 255
    model, paths = (
        Logits(classifier.model),
        clean_paths(bench.data, "imagenet", "dev", 6 if bench.quick else 32),
    )
    settings, peer = equal_settings("pgd", model, eps, 0)
    for count in (1, len(paths)):
        pixels = load(paths[:count], bench.device)
        labels = classifier.predict(pixels)
        ours = partial(
            run_attack, make_attack("pgd", settings), Misclassify(classifier, labels), pixels, eps=eps
        )
        name = f"PGD-{STEPS} on ResNet-18, batch of {count}"
        yield bench.versus("Python", name, ours, "torchattacks", partial(peer, pixels, labels))
    options = ("--model", CLASSIFIER, "--eps", 1, "--steps", STEPS, "--size", 224)
    yield bench.command(name, "attack", "pgd", *paths, *options, out="attacked")
