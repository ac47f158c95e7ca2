"""Classifying files by name and content: which may be photographs, and why some of those cannot be decoded."""

import mmap
import re
from pathlib import Path

HEAD_SIZE = 1024  # bytes that identify a file's type

EXTENSIONS = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".ppm", ".pgm", ".pnm", ".bmp", ".webp", ".gif"}
    | {".jp2", ".j2k", ".j2c", ".jpf", ".jpx", ".avif", ".heic", ".heif", ".jxl", ".dcm", ".dicom"}
)
# Tables, notes, metadata, databases, models and programs. Only an image signature makes such a file a photograph.
_DOCUMENT_NAME = re.compile(
    r"(^|\.)(csv|tsv|xls[xmb]?|ods|numbers|parquet|feather|sav|dta|rds|rdata|sas7bdat|txt|md|rtf|docx?|odt|pages|pptx?"
    r"|html?|log|jsonl?|xml|xmp|aae|ya?ml|toml|ini|md5|sha\d+|db|sqlite3?|mdb|accdb|np[yz]|mat|pkl|pth?|safetensors"
    r"|onnx|pyc?|ipynb|exe|dll|lnk|url|lock|readme|license|_success|icon\r)\Z",
    re.IGNORECASE,
)
_IMAGE_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II[*+]\0|MM\0[*+]|BM.{4}\0{4}|RIFF.{4}WEBP|\0\0\0\x0c(jP  |JXL )|\xffO\xffQ"
    rb"|.{4}ftyp|P[1-6]\s+(#[^\n]*\n\s*)*\d+\s+\d+\s|.{128}DICM",
    re.DOTALL,
)
_CONTROL_CHARACTER = re.compile(rb"[\0-\x08\x0e-\x19]")
_PDF_IMAGE = re.compile(rb"/Height\s+\d{3}")  # at least 100 pixels high; an image's dictionary is never compressed
_UNSUPPORTED_FORMATS = {
    rb".{4}ftyp(he[ivm]|mif1|msf1)": "HEIC cannot be decoded; convert it to JPEG or PNG",
    rb"\xff\x0a|\0\0\0\x0cJXL ": "JPEG XL cannot be decoded; convert it to JPEG or PNG",
    rb".{4}ftypcrx|II\*\0.{4}CR\x02\0|IIRO|IIU\0|FUJIFILM": "camera RAW cannot be decoded; export it as JPEG or PNG",
    rb".{4}ftyp(?!avi)|RIFF.{4}AVI|\x1aE\xdf\xa3": "a video, not a photograph; export a frame as JPEG or PNG",
    rb"%PDF": "a PDF, which may hold photographs; export each as JPEG or PNG, or move the file out of the input",
    rb"PK\x03\x04|\x1f\x8b|7z\xbc\xaf|Rar!|.{257}ustar": "an archive; extract it, and move it out of the input",
}


def is_dicom(head: bytes) -> bool:
    """Return whether a file that starts with `head` is DICOM."""
    return head[128:132] == b"DICM"


def get_unsupported_reason(head: bytes) -> str | None:
    """Return the cause and the fix if a file that starts with `head` has a known format that cannot be decoded."""
    return next((reason for pattern, reason in _UNSUPPORTED_FORMATS.items() if re.match(pattern, head, re.S)), None)


def has_image_suffix(path: Path) -> bool:
    """Return whether any suffix of `path` is an image's, as in `eye.jpg` and `eye.jpg.1`."""
    return not EXTENSIONS.isdisjoint(suffix.lower() for suffix in path.suffixes)


def may_be_photo(path: Path) -> bool:
    """Return False only if `path` is clearly not a photograph: a known type of document, or text.

    An empty, inaccessible or unrecognised file may be a photograph. Skipping it could clear a patient on the other eye.
    """
    if path.suffix.lower() in EXTENSIONS:
        return True
    is_document = bool(_DOCUMENT_NAME.search(path.name))
    try:
        if not path.is_file():  # a broken link, or a pipe, which would block when opened
            return not is_document
        with path.open("rb") as file:
            head = file.read(HEAD_SIZE)
            if head.startswith(b"%PDF"):
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    return bool(_PDF_IMAGE.search(data))
    except OSError:
        return not is_document
    is_text = bool(head) and (head.startswith((b"\xff\xfe", b"\xfe\xff")) or not _CONTROL_CHARACTER.search(head))
    return bool(_IMAGE_SIGNATURE.match(head)) or (not is_document and (has_image_suffix(path) or not is_text))
