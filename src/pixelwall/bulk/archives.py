"""The images inside a tar shard. Nothing is extracted to disk."""

import tarfile
from collections.abc import Iterator
from typing import Any, Self

from pixelwall.bulk.tables import is_table
from pixelwall.core.errors import ImageError, ImageTooLargeError
from pixelwall.images.formats import is_image
from pixelwall.images.frames import open_regular
from pixelwall.images.limits import Limits

SHARD_HEAD_BYTES = 512
"""How much of a file `is_tar` needs."""

_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_MAX_HEADER_BYTES = 2**20
_EXTENDED_HEADERS = (b"K", b"L", b"X", b"g", b"x")


def is_tar(name: str, head: bytes) -> bool:
    return head[257:262] == b"ustar" or name.lower().endswith(_SUFFIXES)


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the end, which would hide all that follows."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        try:
            header = super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            kind = type(error).__name__
            if kind == "EOFHeaderError":
                archive.end_marked = True
            elif kind != "EmptyHeaderError" or not getattr(archive, "end_marked", False):
                raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from error
            raise
        archive.end_marked = False
        return header

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if self.type in _EXTENDED_HEADERS and self.size > _MAX_HEADER_BYTES:
            raise tarfile.ReadError(f"a header of {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def tar_images(path: str, limits: Limits) -> Iterator[tuple[str, bytes | ImageError]]:
    """The name and bytes of each image. Links are left out: their targets are members too."""
    # With `ignore_zeros`, archives joined by `cat` are read to the end.
    with (
        open_regular(path) as file,
        tarfile.open(fileobj=file, tarinfo=_StrictHeader, ignore_zeros=True) as archive,
    ):
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # Or it grows with the archive.
            content = None if member.islnk() or member.issym() else archive.extractfile(member)
            if content is None:
                continue
            if not is_image(member.name, head := content.read(SHARD_HEAD_BYTES)):
                if is_tar(member.name, head) or is_table(member.name, head):
                    yield member.name, ImageError("a shard inside a shard is not opened; extract it first")
                continue
            try:
                limits.check_bytes(member.size)
            except ImageTooLargeError as error:
                yield member.name, error
            else:
                yield member.name, head + content.read()
