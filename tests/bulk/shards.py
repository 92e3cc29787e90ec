"""Small data sets for tests."""

import tarfile
from io import BytesIO

import numpy as np

from tests.images.files import encode


def picture(number):
    """A smooth PNG that differs for each number."""
    y, x = np.mgrid[:48, :64]
    return encode(np.dstack([2 * x + number % 100, 3 * y + number // 100, x + y]).astype(np.uint8))


def tar(members, mode="w"):
    with tarfile.open(fileobj=(file := BytesIO()), mode=mode) as archive:
        for name, data in members:
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, BytesIO(data))
    return file.getvalue()
