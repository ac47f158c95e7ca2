import io

import cv2
import numpy as np
import pytest
from PIL import Image
from pydicom import uid
from pydicom.pixels import convert_color_space, get_decoder

from hrvrl_fast.data.decoding import read_pixels
from hrvrl_fast.errors import UnreadableError
from tests.data.image_files import create_compressed_dicom, create_dicom, encode_image, save_dicom, write_file

ADOBE_YCC_SEGMENT = b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\x01"
MISMATCHES = [{}, {"PlanarConfiguration": 1}, {"Rows": 320, "Columns": 280}, {"SamplesPerPixel": 1}]


def decode_dataset(dataset):
    return read_pixels(save_dicom(io.BytesIO(), dataset))


def replace_first_segment(stream, segment=b""):
    return stream[:2] + segment + stream[4 + int.from_bytes(stream[4:6]) :]


def test_dicom(photo, tmp_path):
    def read_dicom(dataset):
        return read_pixels(save_dicom(tmp_path / "eye.dcm", dataset)).astype(int)

    gray = photo[..., 1]
    assert np.array_equal(read_dicom(create_dicom(photo)), photo)
    assert np.array_equal(read_dicom(create_dicom(photo * np.uint16(4), bits=10)), photo)
    assert np.array_equal(read_dicom(create_dicom(photo * np.uint16(16), bits=16)), photo)
    assert np.array_equal(read_dicom(create_dicom(gray, "MONOCHROME2"))[..., 0], gray)
    assert np.array_equal(read_dicom(create_dicom(~gray, "MONOCHROME1"))[..., 0], gray)
    assert (
        np.abs(read_dicom(create_dicom(convert_color_space(photo, "RGB", "YBR_FULL"), "YBR_FULL")) - photo).max() <= 2
    )
    stream = encode_image(photo, subsampling=1)
    assert np.abs(read_dicom(create_compressed_dicom(photo, stream)) - Image.open(io.BytesIO(stream))).max() <= 1


def test_invalid_dicom_error_contains_no_patient_field(photo, tmp_path):
    whole = save_dicom(tmp_path / "whole.dcm", create_dicom(photo)).read_bytes()
    report, oversized = create_dicom(photo), create_dicom(photo)
    del report.Rows
    oversized.Rows = oversized.Columns = 15000
    cases = {
        "truncated": write_file(tmp_path / "cut.dcm", whole[:9000]),
        "premature end": save_dicom(
            tmp_path / "grey.dcm", create_compressed_dicom(photo, encode_image(photo)[:5000] + b"\xff\xd9")
        ),
        "2 frames": save_dicom(tmp_path / "frames.dcm", create_dicom(np.stack([photo, photo]))),
        "no image": save_dicom(tmp_path / "report.dcm", report),
        "200 megapixels": save_dicom(tmp_path / "huge.dcm", oversized),
    }
    for cause, path in cases.items():
        with pytest.raises(UnreadableError, match=cause) as caught:
            read_pixels(path)
        assert "private" not in str(caught.value).lower()


@pytest.mark.parametrize("photometric", ["YBR_FULL_422", "RGB"])
@pytest.mark.parametrize("marker", ["JFIF", "Adobe", "none"])
@pytest.mark.parametrize("subsampling", [0, 2])
def test_ycbcr_jpeg_is_converted_once(photo, photometric, marker, subsampling):
    stream = encode_image(photo, subsampling=subsampling)
    expected = Image.open(io.BytesIO(stream))
    if marker != "JFIF":
        stream = replace_first_segment(stream, ADOBE_YCC_SEGMENT if marker == "Adobe" else b"")
    dataset = create_compressed_dicom(photo, stream, PhotometricInterpretation=photometric)
    assert np.array_equal(decode_dataset(dataset), expected)


def test_rgb_jpeg_is_not_converted(photo):
    marked = encode_image(photo, keep_rgb=True, quality=95)
    buffer = io.BytesIO()  # Pillow stores YCbCr input unchanged, so this stream has RGB components and a JFIF marker
    Image.frombytes("YCbCr", (320, 280), photo.tobytes()).save(buffer, "JPEG", subsampling=0, quality=95)
    mislabelled = buffer.getvalue()
    cases = (marked, "RGB"), (marked, "YBR_FULL"), (mislabelled, "RGB"), (replace_first_segment(mislabelled), "RGB")
    for stream, photometric in cases:
        pixels = decode_dataset(create_compressed_dicom(photo, stream, PhotometricInterpretation=photometric))
        assert np.abs(pixels.astype(int) - photo).mean() < 2


@pytest.mark.parametrize("attributes", MISMATCHES)
def test_jpeg_stream_overrides_the_header(photo, attributes):
    stream = encode_image(photo)
    pixels = decode_dataset(create_compressed_dicom(photo, stream, **attributes))
    assert np.array_equal(pixels, Image.open(io.BytesIO(stream)))


@pytest.mark.parametrize("attributes", MISMATCHES)
@pytest.mark.parametrize(("photometric", "mct"), [("YBR_RCT", 1), ("YBR_FULL", 1), ("RGB", 1), ("RGB", 0)])
def test_jpeg_2000_stream_overrides_the_header(photo, attributes, photometric, mct):
    stream = encode_image(photo[::4, ::4], "JPEG2000", no_jp2=True, mct=mct)
    dataset = create_compressed_dicom(
        photo, stream, syntax=uid.JPEG2000Lossless, PhotometricInterpretation=photometric, **attributes
    )
    assert np.array_equal(decode_dataset(dataset), photo[::4, ::4])


@pytest.mark.parametrize("syntax", [uid.DeflatedExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.RLELossless])
def test_lossless_transfer_syntaxes(photo, syntax):
    dataset = create_dicom(photo)
    if syntax.is_compressed:
        dataset.compress(syntax)
    dataset.file_meta.TransferSyntaxUID = syntax
    assert np.array_equal(decode_dataset(dataset), photo)


@pytest.mark.parametrize(("bits", "scale", "white"), [(12, 16, 4095), (16, 16, 4095), (16, 16, 65535)])
def test_16_bit_monochrome1(photo, bits, scale, white):
    samples = white - photo[..., 1] * np.uint16(scale)
    assert np.array_equal(decode_dataset(create_dicom(samples, "MONOCHROME1", bits))[..., 0], photo[..., 1])


@pytest.mark.parametrize(
    "attributes",
    [{"SamplesPerPixel": 1}, {"PhotometricInterpretation": "MONOCHROME2"}, {"Rows": 140}, {"Columns": 300}],
)
def test_header_that_disagrees_with_uncompressed_data_is_refused(photo, attributes):
    dataset = create_dicom(photo)
    dataset.update(attributes)
    with pytest.raises(UnreadableError, match="header disagrees"):
        decode_dataset(dataset)


def test_undeclared_second_frame_is_refused(photo):
    with pytest.raises(UnreadableError, match="2 frames"):
        decode_dataset(create_compressed_dicom(photo, encode_image(photo), encode_image(photo[::-1])))


def test_oversized_stream_is_refused_whatever_the_header_says(photo):
    with pytest.raises(UnreadableError, match="aspect ratio"):
        decode_dataset(create_compressed_dicom(photo, encode_image(photo[:8])))


@pytest.mark.skipif(get_decoder(uid.JPEG2000).available_plugins != ("pillow",), reason="another decoder is installed")
def test_16_bit_color_jpeg_2000_error_has_the_install_hint(photo):
    data = cv2.imencode(".jp2", photo * np.uint16(257))[1].tobytes()
    attributes = {"PhotometricInterpretation": "RGB", "BitsAllocated": 16, "BitsStored": 16}
    dataset = create_compressed_dicom(photo, data[data.index(b"\xffO\xffQ") :], syntax=uid.JPEG2000, **attributes)
    with pytest.raises(UnreadableError, match="pip install 'pylibjpeg"):
        decode_dataset(dataset)
