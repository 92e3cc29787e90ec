import pytest

from pixelwall.core.errors import UsageError
from pixelwall.models.runtime import pick_device


@pytest.mark.parametrize("name", ["meta", "gpu", "cuda:99", "hpu", "xla"])
def test_an_unusable_device_is_refused_in_one_short_line(name):
    with pytest.raises(UsageError, match=rf"^cannot use device '{name}': .{{10,250}}$"):
        pick_device(name)
