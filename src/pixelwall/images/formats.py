"""Recognising image files by their first bytes."""

import re
from pathlib import PurePath

HEAD_BYTES = 64
"""How much of a file `sniff` needs."""

SUPPORTED = ("JPEG", "PNG", "WebP", "GIF", "BMP", "TIFF", "AVIF", "HEIC")

# Other decoders open the formats past `SUPPORTED`. Knowing them turns a silent skip into an error.
_SIGNATURES = {
    name: re.compile(pattern, re.DOTALL)
    for name, pattern in {
        "JPEG": rb"\xff\xd8\xff",
        "PNG": rb"\x89PNG\r\n\x1a\n",
        "WebP": rb"RIFF....WEBP",
        "GIF": rb"GIF8[79]a",
        "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
        "TIFF": rb"(II|MM)([*+]\0|\0[*+])",
        "AVIF": rb"....ftyp(avi[fs]|m[is]f1(....)*?avi[fs])",
        "HEIC": rb"....ftyp(he[iv][cxms]|m[is]f1)",
        "JPEG 2000": rb"\0\0\0\x0cjP  \r\n|\xff\x4f\xff\x51",
        "JPEG XL": rb"\0\0\0\x0cJXL \r\n|\xff\x0a",
        "Netpbm": rb"P[1-6fFy]\s+(#|\d+\s+\d)|P7\s+(#|WIDTH)",
        "ICO": rb"\0\0[\x01\x02]\0[^\0]\0.{11}\0[^\0].\0\0",
        "ICNS": rb"icns\0",
        "Photoshop": rb"8BPS\0",
        "QOI": rb"qoif\0",
        "DDS": rb"DDS \x7c\0",
        "PCX": rb"\x0a[\0\x02\x03\x05][\0\x01][\x01\x02\x04\x08]",
        "SGI": rb"\x01\xda[\0\x01][\x01\x02]",
        "Sun raster": rb"\x59\xa6\x6a\x95",
        "TGA": rb".[\0\x01][\x01-\x03\x09-\x0b]\0\0...\0{4}((?!\0\0)..){2}[\x08\x10\x18\x20]",
        "DIB": rb"[\x28\x6c\x7c]\0\0\0..\0\0....\x01\0[\x01\x04\x08\x10\x18\x20]\0",
        "Radiance": rb"#\?(RADIANCE|RGBE)",
        "OpenEXR": rb"\x76\x2f\x31\x01",
    }.items()
}

_SUFFIXES = re.compile(
    r"\.(jpe?g|jpe|jfif|mpo|a?png|webp|gif|bmp|dib|tiff?|avifs?|hei[cf]s?|hif"
    r"|jp2|j2k|jxl|p[bgpna]m|ico|psd|qoi|dds|pcx|tga|exr)",
    re.IGNORECASE,
)


def sniff(head: bytes) -> str | None:
    """The name of the image format that these bytes begin, supported or not."""
    return next((name for name, signature in _SIGNATURES.items() if signature.match(head[:HEAD_BYTES])), None)


def is_image(name: str, head: bytes) -> bool:
    """Whether a file holds an image or claims to. A broken `cat.png` must be reported, not passed over."""
    if head.startswith(b"\0\x05\x16\x07") and PurePath(name).name.startswith("._"):
        return False  # macOS keeps the attributes of `cat.png` in `._cat.png`.
    return sniff(head) is not None or _SUFFIXES.fullmatch(PurePath(name).suffix) is not None
