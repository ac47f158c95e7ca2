import io
import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from hrvrl_fast.data.decoding import open_image, read_pixels
from hrvrl_fast.data.loading import load_framed
from hrvrl_fast.errors import HrvrlError, UngradableError, UnreadableError
from tests.data.image_files import TO_STORED, create_dicom, encode_image, save_dicom, save_oriented, write_file
from tools.synthetic import save_image


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("é ye.v2.png", "RGB", {}),
        ("eye.png", "RGBA", {}),
        ("eye.tif", "RGB", {"compression": "tiff_lzw"}),
        ("eye.TIFF", "RGBA", {}),
        ("eye.ppm", "RGB", {}),
        ("eye.bmp", "RGB", {}),
        ("eye.jp2", "RGB", {}),
        ("eye.webp", "RGB", {"lossless": True, "method": 0}),
        ("misnamed.jpg", "RGB", {"format": "PNG"}),
    ],
)
def test_lossless_formats_give_equal_pixels(photo, tmp_path, name, mode, options):
    Image.fromarray(photo).convert(mode).save(tmp_path / name, **options)
    assert np.array_equal(read_pixels(tmp_path / name), photo)


@pytest.mark.parametrize("name", ["eye.png", "eye.tif", "eye.ppm"])
@pytest.mark.parametrize("scale", [1, 4, 1023 / 255, 16, 4095 / 255, 64, 16383 / 255, 256, 257])
def test_8_to_16_bits_stored_in_16(photo, tmp_path, name, scale):
    samples = np.round(photo * float(scale)).astype(np.uint16)
    assert np.array_equal(read_pixels(save_image(tmp_path / name, samples)), photo)
    assert np.array_equal(read_pixels(samples), photo)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
def test_16_bit_grayscale(photo, tmp_path, suffix):
    path = write_file(tmp_path / f"eye{suffix}", cv2.imencode(suffix, photo[..., 1] * np.uint16(16))[1].tobytes())
    assert np.array_equal(read_pixels(path), photo[..., [1, 1, 1]])


def test_12_bits_under_a_16_bit_alpha(photo, tmp_path):
    samples = np.dstack([photo[..., ::-1] * np.uint16(16), np.full(photo.shape[:2], 65535, np.uint16)])
    assert np.array_equal(
        read_pixels(write_file(tmp_path / "eye.png", cv2.imencode(".png", samples)[1].tobytes())), photo
    )


def test_planar_tiff_is_decoded_or_refused(photo, tmp_path):
    path, planes = tmp_path / "eye.tif", photo.transpose(2, 0, 1)
    tifffile.imwrite(path, planes, photometric="rgb", planarconfig="separate")
    assert np.array_equal(read_pixels(path), photo)
    tifffile.imwrite(path, planes * np.uint16(257), photometric="rgb", planarconfig="separate")
    with pytest.raises(UnreadableError, match="separate colour planes"):  # OpenCV would scramble it
        read_pixels(path)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("eye.png", "L", {}),
        ("eye.png", "LA", {}),
        ("eye.png", "P", {}),
        ("eye.gif", "P", {}),
        ("eye.JPG", "RGB", {}),
        ("eye.jpg", "RGB", {"progressive": True}),
        ("eye.jpg", "RGB", {"subsampling": 0}),
        ("eye.jpg", "L", {}),
        ("eye.jpg", "CMYK", {}),
    ],
)
def test_other_modes_match_pillow(photo, tmp_path, name, mode, options):
    Image.fromarray(photo).convert(mode).save(tmp_path / name, **options)
    assert np.array_equal(read_pixels(tmp_path / name), Image.open(tmp_path / name).convert("RGB"))


def test_a_transparent_surround_is_black(photo):
    outside = ~photo.any(2, keepdims=True)
    assert np.array_equal(read_pixels(np.dstack([photo + outside * np.uint8(99), ~outside * np.uint8(255)])), photo)


@pytest.mark.parametrize("orientation", TO_STORED)
def test_exif_rotation(photo, tmp_path, orientation):
    for name in ("eye.png", "eye.tif"):
        assert np.array_equal(read_pixels(save_oriented(tmp_path / name, photo, orientation)), photo)
    samples = TO_STORED[orientation](photo) * np.uint16(257)
    tifffile.imwrite(tmp_path / "deep.tif", samples, extratags=[(274, "H", 1, orientation)])
    assert np.array_equal(read_pixels(tmp_path / "deep.tif"), photo)
    path = save_oriented(tmp_path / "eye.jpg", photo, orientation)
    assert np.array_equal(read_pixels(path), ImageOps.exif_transpose(Image.open(path)))


@pytest.mark.parametrize("orientation", TO_STORED)
@pytest.mark.parametrize("factor", [2, 8, 16])
def test_reduced_jpeg_has_block_means_at_the_raster_offset(photo, tmp_path, orientation, factor):
    path = save_oriented(tmp_path / "eye.jpg", photo[:275, :317], orientation, subsampling=0, quality=95)
    raster = open_image(path).reduce_by(factor)
    full = read_pixels(path)[factor + raster.top :, factor + raster.left :][: 15 * factor, : 15 * factor]
    means = full.reshape(15, factor, 15, factor, 3).mean((1, 3))
    assert np.abs(raster.pixels[1:16, 1:16] - means).mean() < 0.6


def insert_padding(data):
    """Bytes between two segments, as some cameras write. libjpeg warns about them."""
    return data.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("retained", [0.3, 0.6, 0.97])
@pytest.mark.parametrize("ending", [b"", b"\xff\xd9", bytes(20000)], ids=["cut", "closed", "zero-filled"])
@pytest.mark.parametrize("change", [bytes, insert_padding])
def test_a_truncated_jpeg_is_never_graded(photo, tmp_path, progressive, retained, ending, change):
    data = change(encode_image(photo, progressive=progressive))
    with pytest.raises(UnreadableError, match=r"truncated|damaged"):
        load_framed(write_file(tmp_path / "eye.jpg", data[: int(retained * len(data))] + ending), "disc", 64)


def test_harmless_extra_bytes_in_a_jpeg(photo, tmp_path):
    data = encode_image(photo)
    for variant in (insert_padding(data), data + b"trailer", data[:-2] + bytes(16) + data[-2:]):
        assert np.array_equal(read_pixels(write_file(tmp_path / "eye.jpg", variant)), Image.open(io.BytesIO(data)))


@pytest.mark.parametrize("format_name", ["PNG", "TIFF", "BMP", "PPM", "WEBP"])
def test_other_truncated_files(photo, tmp_path, format_name):
    data = encode_image(photo, format_name)
    with pytest.raises(UnreadableError, match=r"truncated|damaged"):
        read_pixels(write_file(tmp_path / "eye", data[: len(data) // 2]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "TIFF", "BMP", "PPM", "WEBP", "DICOM"])
def test_corrupted_file_is_decoded_or_gives_a_one_line_error(photo, tmp_path, format_name):
    random = np.random.default_rng(0)
    small = photo[::2, ::2]
    data = (
        save_dicom(tmp_path / "eye", create_dicom(small)).read_bytes()
        if format_name == "DICOM"
        else encode_image(small, format_name)
    )
    reasons = []
    for _ in range(30):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[random.integers(random.choice([60, 700, len(data)]), size=3)] = random.integers(256, size=3)
        try:
            load_framed(write_file(tmp_path / "eye", damaged.tobytes()), "disc", 32)
        except HrvrlError as error:
            reasons.append(str(error))
    assert reasons
    assert all(reason and "\n" not in reason for reason in reasons)


def test_invalid_sources_are_unreadable(photo, tmp_path):
    tifffile.imwrite(tmp_path / "float.tif", photo[..., 0] / np.float32(255))
    cases = [
        (write_file(tmp_path / "empty.jpg", b""), "empty"),
        (write_file(tmp_path / "text.png", b"<html>Not found</html>"), "not an image"),
        (tmp_path / "missing.jpg", "no such file"),
        (tmp_path, "not a file"),
        (tmp_path / "float.tif", "floating-point"),
        (photo / 255, "float64"),
        (photo.transpose(2, 0, 1), r"shape \(3, 280, 320\)"),
        (photo[:0], "shape"),
        (None, "NoneType"),
    ]
    for source, cause in cases:
        with pytest.raises(UnreadableError, match=cause):
            read_pixels(source)


def create_png_header(side, height=None):
    chunk = b"IHDR" + struct.pack(">IIBBBBB", side, height or side, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + chunk + struct.pack(">I", zlib.crc32(chunk)) + b"\0\0\0\0IDAT"


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("side", "cause"), [(14143, "200 megapixels"), (60000, "200 megapixels"), (13000, "truncated")]
)
def test_the_pixel_limit_is_read_from_the_header(tmp_path, side, cause):
    with pytest.raises(UnreadableError, match=cause):
        read_pixels(write_file(tmp_path / "huge.png", create_png_header(side)))


@pytest.mark.parametrize(("width", "height"), [(20_000_000, 1), (1, 5_000_000), (1001, 100)])
def test_aspect_ratio_limit_is_read_from_the_header(tmp_path, width, height):
    with pytest.raises(UnreadableError, match="aspect ratio limit of 10"):
        load_framed(write_file(tmp_path / "thin.png", create_png_header(width, height)), "pad", 64, gate=False)
    with pytest.raises(UnreadableError, match="aspect ratio"):
        read_pixels(np.broadcast_to(np.uint8(0), (height, width)))


@pytest.mark.parametrize("bit_depth", [10, 12, 14, 16])
def test_bit_depth_of_noisy_and_of_dark_samples(photo, bit_depth):
    shift = bit_depth - 8
    noise = np.random.default_rng(0).integers(0, 1 << shift, photo.shape, np.uint16)
    assert np.array_equal(read_pixels((photo.astype(np.uint16) << shift) + noise), photo)
    dark = photo // 5
    for scale in 1 << shift, (2**bit_depth - 1) / 255:
        assert np.array_equal(read_pixels(np.round(dark * float(scale)).astype(np.uint16)), dark)


def test_ppm_maximum_declares_the_bit_depth(photo):
    samples = (photo // 5 * np.uint16(16) + 7).astype(">u2")
    assert np.array_equal(read_pixels(b"P6 320 280 4095\n" + samples.tobytes()), photo // 5)


@pytest.mark.parametrize("scale", [16, 257])
def test_16_bit_color_jpeg_2000(photo, scale):
    data = cv2.imencode(".jp2", photo[..., ::-1] * np.uint16(scale), [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000])[1]
    assert np.abs(read_pixels(data.tobytes()).astype(int) - photo).max() <= 1


@pytest.mark.parametrize(("dtype", "scale", "white"), [("u1", 1, 255), ("u2", 257, 65535), ("u2", 16, 4095)])
def test_white_is_zero_tiff(photo, tmp_path, dtype, scale, white):
    gray = photo[..., 1]
    tifffile.imwrite(tmp_path / "eye.tif", (white - gray.astype(int) * scale).astype(dtype), photometric="miniswhite")
    assert np.array_equal(read_pixels(tmp_path / "eye.tif")[..., 0], gray)


@pytest.mark.parametrize("format_name", ["TIFF", "GIF", "PNG", "WEBP", "MPO"])
@pytest.mark.parametrize("gate", [False, True])
def test_multi_page_file_is_refused(photo, format_name, gate):
    data = encode_image(photo, format_name, save_all=True, append_images=[Image.fromarray(photo[::-1])])
    with pytest.raises(UngradableError, match="several pages"):
        load_framed(data, "disc", 64, gate)


@pytest.mark.parametrize(("step", "subfile_type"), [(1, 1), (4, 0)])
def test_tiff_preview_is_not_a_second_page(photo, tmp_path, step, subfile_type):
    tifffile.imwrite(tmp_path / "eye.tif", photo)
    tifffile.imwrite(tmp_path / "eye.tif", photo[::step, ::step], append=True, subfiletype=subfile_type)
    assert np.array_equal(read_pixels(tmp_path / "eye.tif"), photo)


def test_jpeg_gain_map_or_dropped_frame_is_not_a_second_page(photo):
    expected = read_pixels(encode_image(photo))
    data = encode_image(photo, "MPO", save_all=True, append_images=[Image.fromarray(photo[::2, ::2, 0])])
    assert np.array_equal(read_pixels(data), expected)
    assert np.array_equal(read_pixels(data[: data.rindex(b"\xff\xd8\xff")]), expected)


def test_raw_file_is_not_graded_on_its_preview(photo, tmp_path):
    tifffile.imwrite(tmp_path / "eye.nef", photo, subfiletype=1)
    with pytest.raises(UnreadableError, match="camera RAW; export"):
        read_pixels(tmp_path / "eye.nef")


@pytest.mark.parametrize(
    ("head", "reason"),
    [
        (b"\0\0\0\x1cftypheic\0\0\0\0mif1heicmiaf", "HEIC .*; convert it to JPEG"),
        (b"\0\0\0\x14ftypqt  ", "video.*; export a frame"),
        (b"\xff\x0a\xfa", "JPEG XL .*; convert"),
        (b"PK\x03\x04", "archive; extract"),
        (b"%PDF-1.7", "PDF.*; export"),
        (b"\x01\x02\x03", "known format.*; export it as JPEG"),
    ],
)
def test_undecodable_format_error_names_the_fix(head, reason):
    with pytest.raises(UnreadableError, match=reason):
        read_pixels(head + bytes(300))


def test_avif(photo):
    assert np.abs(read_pixels(encode_image(photo, "AVIF", quality=95, speed=10)).astype(int) - photo).mean() < 2


def test_loading_imports_no_slow_module(photo, tmp_path):
    code = (
        "import sys, hrvrl_fast.data.lesions, hrvrl_fast.data.loading as loading;"
        "loading.load_framed(sys.argv[1], 'disc', 64);"
        "print(*{'torch', 'numba', 'scipy', 'skimage', 'pandas', 'pydicom'} & set(sys.modules))"
    )
    assert not subprocess.check_output([sys.executable, "-c", code, save_image(tmp_path / "eye.jpg", photo)]).strip()
