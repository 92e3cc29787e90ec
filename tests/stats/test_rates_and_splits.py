import pytest
from scipy.stats import binomtest
from sklearn.metrics import precision_recall_fscore_support

from pixelwall import UsageError
from pixelwall.stats.rates import Confusion, Rate
from pixelwall.stats.splits import split_by_picture


@pytest.mark.parametrize(("hits", "total"), [(0, 40), (3, 100), (100, 100)])
def test_intervals_agree_with_scipy(hits, total):
    assert Rate(hits, total).interval == pytest.approx(tuple(binomtest(hits, total).proportion_ci()))


def test_an_empty_rate_claims_nothing():
    assert (Rate.of([]).value, Rate.of([]).interval) == (None, (0, 1))
    with pytest.raises(UsageError):
        Rate(2, 1)


def test_confusion_agrees_with_scikit_learn():
    attacked, clean = [1, 1, 1, 0, 0], [1, 0, 0, 0]
    result = Confusion.of(attacked=attacked, clean=clean)
    expected = precision_recall_fscore_support([1] * 5 + [0] * 4, attacked + clean, average="binary")
    assert (result.precision.value, result.recall.value, result.f1) == pytest.approx(expected[:3])


def test_a_picture_stays_on_one_side_whatever_the_order():
    items = [(f"picture {number}", version) for number in range(50) for version in range(3)]

    def split(items, seed=0):
        return split_by_picture(items, (0.6, 0.2, 0.2), picture=lambda item: item[0], seed=seed)

    parts = split(items)
    assert [(len(part), len({name for name, _ in part})) for part in parts] == [(90, 30), (30, 10), (30, 10)]
    assert [part[::-1] for part in split(items[::-1])] == parts != split(items, seed=1)
    with pytest.raises(UsageError):
        split_by_picture(items, (0.5, 0.2))
