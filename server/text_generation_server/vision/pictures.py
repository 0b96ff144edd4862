"""Decodes an image file into the upright RGB picture that a viewer would show."""

from io import BytesIO

from PIL import ExifTags, Image, UnidentifiedImageError

from text_generation_server.utils.errors import UserError

_FORMATS = ("PNG", "JPEG", "WEBP")
# What each EXIF orientation asks a viewer to do.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# The limit of each request takes the place of Pillow's own.
Image.MAX_IMAGE_PIXELS = None


def decode(file: bytes, max_pixels: int) -> Image.Image:
    """Transparent parts are white, and an animation gives its first frame."""
    try:
        picture = Image.open(BytesIO(file), formats=_FORMATS)  # This reads only the header.
        if picture.width * picture.height > max_pixels:
            raise UserError(
                f"it has {picture.width} x {picture.height} pixels, but the limit is {max_pixels} "
                "in all; scale it down, or raise --max-image-pixels"
            )
        return _on_white(_upright(picture))
    except UnidentifiedImageError as error:
        raise UserError("it is not a PNG, JPEG or WebP file; convert it to one of these") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"its file is damaged ({error}); send the whole file") from error


def _upright(picture: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` writes all tags again, and fails on any that is mistyped."""
    turn = _TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    return picture if turn is None else picture.transpose(turn)


def _on_white(picture: Image.Image) -> Image.Image:
    if picture.mode == "I;16":  # Pillow's conversion would clip these values at 255.
        picture = picture.point(lambda value: value / 257 + 0.5).convert("L")
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    white = Image.new("RGBA", picture.size, "white")
    return Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")
