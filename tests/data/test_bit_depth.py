import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from burnjax import InputError, data
from burnjax.run.config.data.images import max_pixel_of

SAMPLES = np.random.default_rng(0).integers(0, 4096, (4, 6, 4), np.uint16)


def png(values):
    """Pillow cannot write 16-bit colour."""

    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    height, width, bands = values.shape
    header = struct.pack(">2I5B", width, height, 16, [0, 4, 2, 6][bands - 1], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


def tiff(values, order="<", deflate=False, changed=()):
    height, width, bands = values.shape
    body = values.astype(values.dtype.newbyteorder(order)).tobytes()
    body = zlib.compress(body) if deflate else body
    body += b"\0" * (len(body) % 2)
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if deflate else 1}
    tags |= {262: 1 + (bands > 1), 273: 8, 277: bands, 278: height, 279: len(body)}
    tags |= {339: " uif".index(values.dtype.kind), **dict(changed)}
    entries = [struct.pack(f"{order}2HI2H", tag, 3, 1, tags[tag], 0) for tag in sorted(tags)]
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return start + body + struct.pack(f"{order}H", len(tags)) + b"".join(entries) + bytes(4)


def pnm(values, white=65_535):
    kind = 5 if values.shape[2] == 1 else 6
    return b"P%d 6 4 %d\n" % (kind, white) + values.astype(">u2").tobytes()


@pytest.fixture
def read(tmp_path):
    def read(content, shape, **options):
        (tmp_path / "image").write_bytes(content)
        return data.load_images([tmp_path / "image"], shape, **options)[0][0].transpose(1, 2, 0)

    return read


@pytest.mark.parametrize("top", [128, 4096])
@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize(
    "write",
    [
        png,
        pnm,
        tiff,
        lambda x: tiff(x, ">"),
        lambda x: tiff(x, ">", True),
        lambda x: tiff(x, "<", True),
    ],
)
def test_16_bits_are_kept(read, write, bands, top):
    values = SAMPLES[..., :bands] % top
    pixels = read(write(values), (bands, 4, 6))
    assert pixels.dtype == np.float32
    assert_allclose(pixels * 257, values, rtol=1e-6)


@pytest.mark.parametrize("bands", [2, 4])
def test_16_bits_of_alpha_are_composited_onto_white(read, bands):
    values = SAMPLES[..., :bands] * 16
    alpha = values[..., -1:] / 65_535
    expected = values[..., :-1] / 257 * alpha + 255 * (1 - alpha)
    assert_allclose(read(png(values), (bands - 1, 4, 6)), expected, rtol=1e-5)


def test_a_files_own_white_and_orientation_count(read):
    colour, grey = SAMPLES[..., :3], SAMPLES[..., :1]
    assert_allclose(read(pnm(colour, 4095), (3, 4, 6)), colour / 4095 * 255, rtol=1e-6)
    assert_allclose(read(tiff(grey, changed={262: 0}), (1, 4, 6)), 255 - grey / 257, rtol=1e-6)
    turned = tiff(np.rot90(colour), changed={274: 6})
    assert_allclose(read(turned, (3, 4, 6)) * 257, colour, rtol=1e-6)
    with pytest.raises(InputError, match="separate planes"):
        read(tiff(colour, deflate=True, changed={284: 2}), (3, 4, 6))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("bands", [1, 3])
def test_16_bits_are_resized_and_converted_like_8(read, bands, channels):
    values = SAMPLES[..., :bands] * 16
    whole, rounded = (read(png(values), (channels, 3, 2), depth=depth) for depth in (None, 8))
    assert rounded.dtype == np.uint8
    assert_allclose(whole, rounded, atol=2)  # The 8 bits are rounded after each of four steps.


@pytest.mark.parametrize(
    ("dtype", "scale"), [("i2", -1), ("i4", -1000), ("u4", 2**20), ("f4", 1e-6)]
)
def test_pixels_of_no_known_range_stay_as_they_are(read, dtype, scale):
    values = (SAMPLES[..., :1].astype(int) * scale).astype(dtype)
    assert_array_equal(read(tiff(values), (1, 4, 6)), values)
    with pytest.raises(InputError, match=r"float pixels, but the model was trained on 8- or 16"):
        read(tiff(values), (1, 4, 6), depth=16)


def test_a_set_has_one_scale(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    Image.new("L", (6, 4), 200).save(tmp_path / "a/1.png")
    (tmp_path / "b/1.png").write_bytes(png(SAMPLES[..., :1]))
    images, _ = data.load_image_folder(tmp_path).train.batch(np.arange(2))
    assert_allclose(images[:, 0], [np.full((4, 6), 200), SAMPLES[..., 0] / 257], rtol=1e-6)
    Image.new("F", (6, 4), 0.5).save(tmp_path / "b/2.tif")
    with pytest.raises(
        InputError, match=r"1\.png has 8- or 16-bit pixels, but .*2\.tif has signed"
    ):
        data.load_image_folder(tmp_path)


@pytest.mark.parametrize("write", [png, pnm, tiff, lambda x: tiff(x, deflate=True)])
def test_8_bits_that_were_saved_as_16_stay_8(read, write):
    values = SAMPLES[..., :3].astype(np.uint8)
    assert_array_equal(read(write(values * np.uint16(257)), (3, 4, 6)), values, strict=True)


@pytest.mark.parametrize(("scale", "white"), [(16, 255), (1, None)])
def test_12_bits_in_16_are_not_normalized_as_a_dark_image(tmp_path, scale, white):
    (tmp_path / "a.png").write_bytes(png(SAMPLES[..., :1] * scale))
    assert max_pixel_of(data.ImageDataset([tmp_path / "a.png"], (1, 4, 6), np.zeros(1))) == white
