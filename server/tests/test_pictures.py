"""Image files as people save them give the picture that a viewer shows."""

import struct
from io import BytesIO

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from text_generation_server.utils.errors import UserError
from text_generation_server.vision.pictures import decode
from vision_models import file_of, noise

RED, BLUE, WHITE, GREY = (200, 30, 30), (30, 30, 200), (255, 255, 255), (100, 100, 100)


def halves(mode, left, right):
    picture = Image.new(mode, (64, 32), left)
    picture.paste(Image.new(mode, (32, 32), right), (32, 0))
    return picture


def on_its_side(kind):
    """As a phone saves it: the tag tells a viewer to turn it clockwise."""
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    return file_of(COLOURS.transpose(Image.Transpose.ROTATE_90), kind, exif=exif)


COLOURS = halves("RGB", RED, BLUE)
CUT_OUT = halves("RGBA", (*RED, 255), (0, 0, 0, 0))
DEEP = Image.fromarray(np.repeat([[25700, 65535]], 32, 0).repeat(32, 1).astype(np.uint16))
FILES = {
    "png": (file_of(COLOURS), RED, BLUE),
    "progressive jpeg": (file_of(COLOURS, "JPEG", progressive=True), RED, BLUE),
    "cmyk jpeg": (file_of(COLOURS.convert("CMYK"), "JPEG"), RED, BLUE),
    "jpeg with a preview": (
        file_of(COLOURS, "MPO", save_all=True, append_images=[DEEP.convert("L")]),
        RED,
        BLUE,
    ),
    "webp": (file_of(COLOURS, "WEBP"), RED, BLUE),
    "animation": (file_of(COLOURS, "WEBP", save_all=True, append_images=[CUT_OUT]), RED, BLUE),
    "png with alpha": (file_of(CUT_OUT), RED, WHITE),
    "webp with alpha": (file_of(CUT_OUT, "WEBP"), RED, WHITE),
    "palette with alpha": (file_of(CUT_OUT.quantize()), RED, WHITE),
    "grey jpeg": (file_of(halves("L", 100, 255), "JPEG"), GREY, WHITE),
    "grey with alpha": (file_of(halves("LA", (100, 255), (0, 0))), GREY, WHITE),
    "16-bit grey": (file_of(DEEP), GREY, WHITE),
    **{f"rotated {kind}": (on_its_side(kind), RED, BLUE) for kind in ("JPEG", "PNG", "WEBP")},
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_upright_rgb_picture(name):
    file, left, right = FILES[name]
    picture = decode(file, max_pixels=64 * 32)
    assert (picture.mode, picture.size) == ("RGB", (64, 32))
    assert picture.getpixel((8, 16)) == pytest.approx(left, abs=4)
    assert picture.getpixel((56, 16)) == pytest.approx(right, abs=4)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_holds_beside_a_mistyped_tag(orientation):
    def with_tags(*others):
        tags = [struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, orientation), *others]
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + b"".join(tags) + bytes(4)
        return file_of(noise(0, 32, 16), "JPEG", exif=exif)

    resolution_as_text = struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 3, b"72")
    expected = ImageOps.exif_transpose(Image.open(BytesIO(with_tags())))
    assert np.array_equal(decode(with_tags(resolution_as_text), 512), expected)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"", "not a PNG, JPEG or WebP file"),
        (b"<svg></svg>", "not a PNG, JPEG or WebP file"),
        (file_of(COLOURS, "TIFF"), "not a PNG, JPEG or WebP file"),
        (file_of(COLOURS)[:-40], "damaged"),
        (file_of(COLOURS, "JPEG")[:-40], "damaged"),
        # The size is refused although the file ends just after its header.
        (file_of(Image.new("1", (3000, 2000)))[:60], "3000 x 2000 pixels, but the limit is 5000"),
    ],
)
def test_another_file_is_refused(file, message):
    with pytest.raises(UserError, match=message):
        decode(file, max_pixels=5000)
