"""A photo's EXIF orientation, which says how a viewer turns it."""

import re
import struct

from PIL import Image

_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)

# These are a JPEG's two kinds of segment that hold a TIFF directory. Byte stuffing keeps their
# markers out of the compressed pixels.
_DIRECTORY = re.compile(rb"\xff[\xe1\xe2](?=..(?:Exif\0|MPF)\0)", re.DOTALL)
_EXIF = re.compile(rb"\xff\xe1(..)Exif\0\0", re.DOTALL)
_UNASSIGNED_MARKER = b"\xff\xef"


def split_exif(data: bytes) -> tuple[bytes, bytes | None]:
    """Hides a JPEG's directories from Pillow. Returns the file and its EXIF block.

    Pillow copies the data of every entry as it opens a file. Entries can all point to the same
    bytes, so a small file could fill the memory.
    """
    if not data.startswith(b"\xff\xd8"):
        return data, None
    found = _EXIF.search(data)
    exif = data[found.end() : found.start(1) + int.from_bytes(found[1])] if found else None
    return _DIRECTORY.sub(_UNASSIGNED_MARKER, data), exif


def upright_size(image: Image.Image) -> tuple[int, int]:
    """The width and height that `upright` will give, without decoding."""
    return (image.height, image.width) if _orientation(image) in _SIDEWAYS else image.size


def upright(image: Image.Image) -> Image.Image:
    turn = _TURNS.get(_orientation(image))
    return image if turn is None else image.transpose(turn)


def _orientation(image: Image.Image) -> int:
    """Reads one entry of the first TIFF directory. A damaged block leaves the photo as it is."""
    exif = image.info.get("exif")
    tiff = exif.removeprefix(b"Exif\0\0") if isinstance(exif, bytes) else b""
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (start,) = struct.unpack_from(f"{order}I", tiff, 4)
        for entry in range(*struct.unpack_from(f"{order}H", tiff, start)):
            tag, _, _, value = struct.unpack_from(f"{order}HHIH", tiff, start + 2 + 12 * entry)
            if tag == _ORIENTATION_TAG:
                return value
    except struct.error:
        pass
    return 1
