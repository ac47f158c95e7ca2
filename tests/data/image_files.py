"""Writers for image files with an EXIF orientation, and for DICOM files."""

import io

import numpy as np
from PIL import ExifTags, Image
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate

# For each EXIF orientation, the transform from the upright image to the stored one.
TO_STORED = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


def save_oriented(path, pixels, orientation, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(TO_STORED[orientation](pixels)).save(path, exif=exif, **options)
    return path


def create_dicom(pixels, colors="RGB", bits=8):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.SOPClassUID = uid.OphthalmicPhotography8BitImageStorage
    dataset.PatientName, dataset.PatientID = "Private^Name", "PRIVATE-7"
    dataset.set_pixel_data(np.ascontiguousarray(pixels), colors, bits)
    return dataset


def save_dicom(path, dataset):
    dataset.save_as(path, enforce_file_format=True)
    return path


def encode_image(pixels, format_name="JPEG", **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format_name, **options)
    return buffer.getvalue()


def write_file(path, data):
    path.write_bytes(data)
    return path


def create_compressed_dicom(photo, *streams, syntax=uid.JPEGBaseline8Bit, **attributes):
    dataset = create_dicom(photo)
    dataset.update({"PhotometricInterpretation": "YBR_FULL_422", **attributes})
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.PixelData = encapsulate(list(streams))
    return dataset
