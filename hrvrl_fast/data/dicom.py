"""DICOM ophthalmic photographs. Where the header and a compressed stream disagree, the stream is authoritative."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import numpy as np
from PIL import Image
from pydicom import Dataset, dcmread, encaps, uid
from pydicom.pixels import apply_color_lut, get_decoder, pixel_array
from pydicom.pixels.utils import get_expected_length, get_j2k_parameters

from hrvrl_fast.data.images import OpenImage, check_size, convert_to_rgb
from hrvrl_fast.data.jpeg import MAX_JPEG_REDUCTION, open_jpeg
from hrvrl_fast.errors import UnreadableError

_JPEG_SIGNATURE, _J2K_SIGNATURE = b"\xff\xd8\xff", b"\xffO\xffQ"
_ADOBE_RGB_SEGMENT = b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\0"  # declares RGB, unless a JFIF segment overrides it
_SINGLE_SAMPLE_TYPES = ("MONOCHROME1", "MONOCHROME2", "PALETTE COLOR")
_EYES: dict[str, Literal["left", "right"]] = {"L": "left", "OS": "left", "R": "right", "OD": "right"}
_HEADER_MISMATCH = "the DICOM header disagrees with its pixel data ({}); export the photograph again"


def open_dicom(file: IO[bytes]) -> OpenImage:
    """Open a DICOM `file`, or raise `UnreadableError`. pydicom's messages may quote the header, so none propagates."""
    try:
        file.seek(0)
        _check_header(header := dcmread(file, stop_before_pixels=True))
        file.seek(0)
        image = _decode_dataset(dcmread(file))
        image.eye = _get_eye(header)
        return image
    except UnreadableError:
        raise
    except Exception as error:
        raise UnreadableError("the DICOM file is truncated or damaged") from error


def _get_eye(header: Dataset) -> Literal["left", "right"] | None:
    """The image's laterality has precedence over that of its series. "B" (both) and "U" (unpaired) name no eye."""
    return _EYES.get(str(header.get("ImageLaterality") or header.get("Laterality")).strip().upper())


@dataclass(frozen=True, repr=False)
class DicomPatient:
    """The header fields that identify a patient. Each is "" if absent."""

    patient_id: str = ""
    issuer: str = ""
    birth_date: str = ""


def read_dicom_patient(path: Path) -> DicomPatient:
    """Read the patient of the DICOM file `path`, or raise `UnreadableError`, whose message has no header value."""
    keywords = ["PatientID", "IssuerOfPatientID", "PatientBirthDate"]
    if not path.is_file():  # opening a pipe would block
        raise UnreadableError("it is not a file")
    try:
        header = dcmread(path, stop_before_pixels=True, specific_tags=[*keywords])
        return DicomPatient(*(str(header.get(keyword) or "").strip() for keyword in keywords))
    except Exception:
        raise UnreadableError("it is not a DICOM file with a readable header") from None


def _check_header(header: Dataset) -> None:
    if "Rows" not in header:
        raise UnreadableError("the DICOM file holds no image")
    check_size(header.Rows, header.Columns)
    _check_frame_count(int(header.get("NumberOfFrames") or 1))


def _check_frame_count(frame_count: int) -> None:
    if frame_count > 1:
        raise UnreadableError(f"the DICOM file holds {frame_count} frames; save each photograph as its own file")


def _decode_dataset(dataset: Dataset) -> OpenImage:
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax not in uid.AllTransferSyntaxes:
        raise UnreadableError("the DICOM transfer syntax is not supported; export it uncompressed, or as PNG")
    if syntax.is_encapsulated:
        _, *fragments = encaps.generate_fragments(dataset.PixelData)  # the first item is the offset table
        _check_frame_count(sum(fragment.startswith((_JPEG_SIGNATURE, _J2K_SIGNATURE)) for fragment in fragments))
        stream = b"".join(fragments)
        if syntax == uid.JPEGBaseline8Bit or (syntax == uid.JPEGExtended12Bit and dataset.BitsStored == 8):
            return _open_jpeg_stream(stream, dataset.PhotometricInterpretation)
        if syntax in (uid.JPEG2000Lossless, uid.JPEG2000):
            _copy_j2k_attributes(stream, dataset)
        elif syntax in (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1):
            dataset.PlanarConfiguration = 0  # the decoders always interleave the colours
        _check_decoder(dataset)
    elif len(dataset.PixelData) > 1.01 * get_expected_length(dataset) + 1:  # pydicom would drop the excess as padding
        raise UnreadableError(_HEADER_MISMATCH.format("more bytes than its rows, columns and samples need"))

    photometric = dataset.PhotometricInterpretation
    if dataset.SamplesPerPixel != (1 if photometric in _SINGLE_SAMPLE_TYPES else 3):
        raise UnreadableError(_HEADER_MISMATCH.format("the samples per pixel do not fit the colour space"))
    pixels = pixel_array(dataset)  # converts YBR to RGB
    _check_frame_count(pixels.size // (dataset.Rows * dataset.Columns * dataset.SamplesPerPixel))
    if photometric == "PALETTE COLOR":
        return OpenImage.from_pixels(convert_to_rgb(apply_color_lut(pixels, dataset)))
    return OpenImage.from_pixels(convert_to_rgb(pixels, dataset.BitsStored, inverted=photometric == "MONOCHROME1"))


def _check_decoder(dataset: Dataset) -> None:
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        plugins = get_decoder(syntax).available_plugins
    except NotImplementedError as error:
        raise UnreadableError(f"DICOM in {syntax.name} is not supported; export it uncompressed, or as PNG") from error
    # Above 8 bits, Pillow decodes only greyscale JPEG 2000.
    exceeds_pillow = dataset.BitsStored > 8 and (dataset.SamplesPerPixel > 1 or syntax == uid.JPEGExtended12Bit)
    if not set(plugins) - ({"pillow"} if exceeds_pillow else set()):
        raise UnreadableError(f"DICOM in {syntax.name} needs a decoder: pip install 'pylibjpeg[all]'")


def _copy_j2k_attributes(stream: bytes, dataset: Dataset) -> None:
    """Overwrite the pixel attributes of `dataset` with those of its JPEG 2000 `stream`."""
    header = Image.open(io.BytesIO(stream), formats=["JPEG2000"])
    check_size(header.height, header.width)
    dataset.Rows, dataset.Columns, dataset.SamplesPerPixel = header.height, header.width, len(header.getbands())
    precision = int(get_j2k_parameters(stream).get("precision", dataset.BitsStored))
    dataset.BitsAllocated, dataset.PlanarConfiguration = 8 if precision <= 8 else 16, 0
    dataset.BitsStored = min(dataset.BitsStored, precision) if dataset.BitsStored > 8 else precision
    coding_style = stream.index(b"\xff\x52\x00", stream.index(_J2K_SIGNATURE))  # the COD segment
    if stream[coding_style + 8]:  # it has a multiple component transform, which the decoder inverts
        dataset.PhotometricInterpretation = "RGB"


def _open_jpeg_stream(stream: bytes, photometric: str) -> OpenImage:
    """Decode with libjpeg, which follows the stream's markers. pydicom would fill a truncated stream with grey."""
    header = Image.open(io.BytesIO(stream), formats=["JPEG"])
    check_size(header.height, header.width)
    if photometric == "MONOCHROME1" and header.mode == "L":
        return OpenImage.from_pixels(~open_jpeg(stream, header).reduce_by().pixels)
    if photometric == "RGB" and header.mode == "RGB" and _has_unmarked_rgb(stream, header):
        stream = stream[:2] + _ADOBE_RGB_SEGMENT + stream[2:].replace(b"JFIF\0", bytes(5), 1)
    return open_jpeg(stream, header)


def _has_unmarked_rgb(stream: bytes, header: Image.Image) -> bool:
    """Return whether `stream` stores RGB components that libjpeg would assume to be YCbCr.

    A header that says RGB is common for both, so the content decides. On a fundus and its surround, Cr stays near or
    above 128, whereas blue is far lower in at least some of the image.
    """
    if "adobe_transform" in header.info or bytes(layer[0] for layer in header.layer) == b"RGB":  # type: ignore[attr-defined]
        return False
    components = Image.open(io.BytesIO(stream), formats=["JPEG"])
    components.draft("YCbCr", (max(header.width // MAX_JPEG_REDUCTION, 1), max(header.height // MAX_JPEG_REDUCTION, 1)))
    return np.percentile(np.asarray(components)[..., 2], 5) < 100
