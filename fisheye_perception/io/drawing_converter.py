"""The child process of `drawing.convert_drawing`, from standard input to standard output."""

import io
import os
import sys

from PIL import ExifTags, Image, ImageOps, ImageStat, UnidentifiedImageError

from fisheye_perception.errors import InputError

MAX_PIXELS = 150_000_000  # an A0 sheet at 300 dpi has 139 million
MAX_SIDE_PIXELS = 4096  # of the result
INPUT_ERROR_EXIT_CODE = 3
_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF")
_STRIP_ROW_COUNT = 128
_WEBP_QUALITY = 85
_MAX_DARK_LEVEL = 64  # a CAD program's screen is darker, and a dim photo of paper is lighter
_MIN_LIGHT_LEVEL = 192
_UNSUPPORTED_NAMES_BY_SIGNATURE = {
    b"AC10": "a DWG file",
    b"SECTION": "a DXF file",
    b"<svg": "an SVG file",
    b"ftyp": "a HEIC or AVIF photo, or a video",
    b"PK\x03\x04": "a ZIP archive or an Office document",
}
_EXPORT_ADVICE = "export it as PDF, PNG or JPEG, or take a screenshot of it"


def convert_to_webp(content: bytes) -> bytes:
    """Return an image file, or a PDF's first page, upright, opaque and without metadata.

    The result is dark on light, and at most MAX_SIDE_PIXELS wide and high.
    Raises InputError, which names the cause.
    """
    try:
        image = _render_pdf(content) if b"%PDF-" in content[:1024] else _open_image(content)
        image.load()  # which rotates a TIFF, and removes its orientation
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        if _is_converted(image):
            return content  # another lossy encoding would blur it
        image = _flatten_image(_downscale_image(image))
    except (OSError, SyntaxError, ValueError, EOFError):  # Pillow raises each for corrupt data
        raise InputError(f"is damaged or incomplete; {_EXPORT_ADVICE}") from None
    image.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    image.save(output := io.BytesIO(), "WEBP", quality=_WEBP_QUALITY, method=1)
    return output.getvalue()


def _open_image(content: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)  # reads only the header
    except UnidentifiedImageError:
        signatures = _UNSUPPORTED_NAMES_BY_SIGNATURE.items()
        names = (name for signature, name in signatures if signature in content[:1024])
        description = next(names, "not a readable PDF, PNG, JPEG, WebP, TIFF, BMP or GIF file")
        raise InputError(f"is {description}; {_EXPORT_ADVICE}") from None
    if image.width * image.height > MAX_PIXELS:
        raise InputError(
            f"has {image.width} x {image.height} pixels; the limit is {MAX_PIXELS // 10**6} "
            "million: crop it to the room, or scan it at a lower resolution"
        )
    image.draft(None, _limit_size(image))  # a JPEG is decoded at a fraction of its size
    return image


def _render_pdf(content: bytes) -> Image.Image:
    try:
        import pypdfium2  # ROS distributions do not package it
    except ImportError:
        raise InputError("is a PDF, which needs `pip install pypdfium2`; or use a PNG") from None
    try:
        page = pypdfium2.PdfDocument(content)[0]
        image: Image.Image = page.render(MAX_SIDE_PIXELS / max(page.get_size())).to_pil()
    except pypdfium2.PdfiumError as error:
        problem = "needs a password" if "password" in str(error) else "is damaged or incomplete"
        raise InputError(f"is a PDF that {problem}; take a screenshot of the drawing") from None
    return image


def _is_converted(image: Image.Image) -> bool:
    has_metadata = any(key in image.info for key in ("exif", "xmp", "icc_profile"))
    return (
        (image.format, image.mode, getattr(image, "n_frames", 1)) == ("WEBP", "RGB", 1)
        and max(image.size) <= MAX_SIDE_PIXELS
        and not (has_metadata or _is_dark(image))
    )


def _is_dark(image: Image.Image) -> bool:
    return ImageStat.Stat(image.convert("L")).median[0] < _MAX_DARK_LEVEL


def _limit_size(image: Image.Image) -> tuple[int, int]:
    scale = min(MAX_SIDE_PIXELS / max(image.size), 1)
    return max(round(image.width * scale), 1), max(round(image.height * scale), 1)


def _downscale_image(image: Image.Image) -> Image.Image:
    """Convert strip by strip, since a whole scan in RGBA would take up to 32 times its memory."""
    width, height = _limit_size(image)
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
    result = Image.new(mode, (width, height))
    for top in range(0, height, _STRIP_ROW_COUNT):
        bottom = min(top + _STRIP_ROW_COUNT, height)
        source_top, source_bottom = (round(row * image.height / height) for row in (top, bottom))
        strip = image.crop((0, source_top, image.width, source_bottom))
        if strip.mode.startswith("I"):  # 16 bits, which `convert` would clip
            strip = strip.convert("I").point(lambda level: level / 257)
        strip = strip.convert(mode).resize((width, bottom - top), Image.Resampling.BOX)
        result.paste(strip, (0, top))
    return result


def _flatten_image(image: Image.Image) -> Image.Image:
    """Return `image` as dark lines on an opaque, light background."""
    if image.mode == "RGBA":
        is_opaque = image.getchannel("A").point(lambda alpha: 255 * (alpha > 127))
        levels = image.convert("L").histogram(is_opaque)
        has_only_light_lines = any(levels) and not any(levels[:_MIN_LIGHT_LEVEL])
        background = Image.new("RGB", image.size, "black" if has_only_light_lines else "white")
        background.paste(image, mask=image)
        image = background
    if not _is_dark(image):
        return image
    luma, *chroma = image.convert("YCbCr").split()
    return Image.merge("YCbCr", [ImageOps.invert(luma), *chroma]).convert("RGB")


def main() -> None:
    """Write the result, or the message of an InputError with INPUT_ERROR_EXIT_CODE."""
    os.nice(10)  # counting has priority
    Image.MAX_IMAGE_PIXELS = None  # MAX_PIXELS replaces Pillow's lower limit
    try:
        sys.stdout.buffer.write(convert_to_webp(sys.stdin.buffer.read()))
    except InputError as error:
        sys.stdout.buffer.write(str(error).encode())
        sys.exit(INPUT_ERROR_EXIT_CODE)


if __name__ == "__main__":
    main()
