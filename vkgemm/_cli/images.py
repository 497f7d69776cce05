"""Reads an image, as a viewer would show it. Importing this imports Pillow."""

import io
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow reads others too, and one by running Ghostscript


def read_image(path: str, data: bytes | None = None) -> Image.Image:
    """Its first frame, upright and in RGB, with white behind whatever is transparent. With data, `path` is a label."""
    try:
        with open(path, "rb") if data is None else io.BytesIO(data) as file, warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            return _in_rgb(ImageOps.exif_transpose(Image.open(file, formats=FORMATS)))
    except UnidentifiedImageError:
        cause = f"it is in none of the formats {', '.join(FORMATS)}"
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        cause = f"it has over {Image.MAX_IMAGE_PIXELS:,} pixels"
    except (OSError, SyntaxError, ValueError) as error:  # Pillow raises the second for a broken PNG
        cause = "only a local file can be read" if "://" in path else getattr(error, "strerror", None) or str(error)
    raise ValueError(f"cannot read the image {path!r}: {cause}")


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F"):
        raise ValueError("its pixels are 32-bit numbers, whose range is not known")
    if image.mode.startswith("I;16"):  # Pillow would clip these at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
