"""Decodes an image, upright and in RGB, in a bounded amount of memory however well its file is compressed."""

import contextlib
import io
import math
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import psutil
from PIL import ExifTags, Image

MAX_PIXELS = 2**27
MAX_SIDE = 2**18
MAX_DECODED_BYTES = 2**28 + 2**27
KEPT_PIXELS = 25_000_000  # A larger image is shrunk as it is decoded.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "HEIF")  # Not EPS: Pillow runs a program.
DAMAGED_EXIF = "with damaged EXIF data, which cannot be turned upright"
_SHRUNK_PIXELS = 2**23
_STRIP_PIXELS = 2**19
_COPYING_DECODERS = {"HEIF": 8, "AVIF": 12, "WEBP": 16}  # Bytes a pixel that they hold.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ONE_AT_A_TIME = ThreadPoolExecutor(1, "meshwright-shrink")  # With a lock, each thread would keep its own freed memory.

pillow_heif.register_heif_opener()
# glibc hands a freed block back at once only if it is over 32 MiB. Smaller ones stay with the thread that had them.
Image.core.set_block_size(2**29)
# Both are counted in the notes.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", message=".*EXIF", module=r"PIL\.")


class _Budget:
    """Bytes that threads take and give back. One that wants more than there are waits for all of them."""

    def __init__(self, size: int) -> None:
        self._size = self._free = size
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def holding(self, size: int) -> Iterator[None]:
        size = min(size, self._size)
        with self._changed:
            self._changed.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._changed:
                self._free += size
                self._changed.notify_all()


_BUDGET = _Budget(max(MAX_DECODED_BYTES, psutil.virtual_memory().total // 64))  # For all the images under way.


def open_image(content: bytes, formats: tuple[str, ...] = FORMATS) -> Image.Image:
    with contextlib.suppress(Image.DecompressionBombError):  # Pillow's own limit is higher than ours.
        image = Image.open(io.BytesIO(content), formats=formats)
        if image.width * image.height <= MAX_PIXELS:
            return image
    raise ValueError(f"larger than the limit of {MAX_PIXELS:,} pixels")


def decode_image(content: bytes, roughly: bool, remarks: list[str]) -> Image.Image:
    """`roughly` lets a JPEG come out smaller, which is quicker. What was changed or left out goes into `remarks`."""
    image = open_image(content)
    num_pixels = image.width * image.height
    if max(image.size) > MAX_SIDE:
        raise ValueError(f"larger than the limit of {MAX_SIDE:,} pixels a side")
    if num_pixels * _bytes_a_pixel(image) > MAX_DECODED_BYTES:
        most = MAX_DECODED_BYTES // _bytes_a_pixel(image)
        raise ValueError(f"larger than the limit of {most:,} pixels for such a {image.format} file")
    is_shrunk = num_pixels > KEPT_PIXELS
    if is_shrunk:
        remarks.append(f"shrunk from over {KEPT_PIXELS:,} pixels")
    if image.format in ("GIF", "TIFF", "PNG", "WEBP") and getattr(image, "is_animated", False):
        remarks.append("with several frames or pages, of which the first is used")
    if roughly or is_shrunk:
        factor = _shrinking(image)
        image.draft(None, (1, 1) if roughly else (image.width // factor or 1, image.height // factor or 1))

    with _BUDGET.holding(image.width * image.height * (_bytes_a_pixel(image) + 4)):
        if is_shrunk:
            return _ONE_AT_A_TIME.submit(_loaded, image, _shrinking(image), remarks).result()
        return _loaded(image, 1, remarks)


def _loaded(image: Image.Image, factor: int, remarks: list[str]) -> Image.Image:
    image.load()
    turn = _turn_of(image, remarks)
    result = _in_strips(image, factor)
    if result is not image:
        image.close()
    return result if turn is None else result.transpose(turn)


def _bytes_a_pixel(image: Image.Image) -> int:
    if image.format in ("JPEG", "MPO"):  # It is shrunk while it is decoded, unless it comes in several passes.
        return 2 * len(image.getbands()) if image.info.get("progressive") else 1
    return _COPYING_DECODERS.get(str(image.format)) or (1 if image.mode in ("1", "L", "P") else 4)


def _shrinking(image: Image.Image) -> int:
    return math.ceil(math.sqrt(image.width * image.height / _SHRUNK_PIXELS))


def _turn_of(image: Image.Image, remarks: list[str]) -> Image.Transpose | None:
    with contextlib.suppress(Exception):  # A damaged block fails in many ways, and the pixels are none the worse.
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    remarks.append(DAMAGED_EXIF)
    return None


def _in_strips(image: Image.Image, factor: int) -> Image.Image:
    """Converting takes several copies, so of a large image it is done a part at a time."""
    if factor == 1 and image.mode == "RGB" and not image.has_transparency_data:
        return image
    height = factor * max(1, _STRIP_PIXELS // image.width // factor)
    result = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    for top in range(0, image.height, height):
        strip = image.crop((0, top, image.width, min(top + height, image.height)))
        result.paste(in_rgb(strip).reduce(factor), (0, top // factor))
    return result


def in_rgb(image: Image.Image) -> Image.Image:
    """On white where it is transparent."""
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
        values = np.asarray(image, np.float32)
        white = 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= white):
            raise ValueError(f"its values run from {values.min():g} to {values.max():g}, not within 0 to {white}")
        image = Image.fromarray(np.round(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
