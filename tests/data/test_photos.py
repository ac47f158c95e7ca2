import logging
import os
import random
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hrvrl_fast.data.photos import PhotoFile, assign_output_stems, find_photos, normalize_file_name
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.progress import log
from tests.data.image_files import create_dicom, encode_image, save_dicom, write_file


def touch_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def find_names(*inputs):
    return [photo.name for photo in find_photos(inputs)]


def assign_stems(*photo_names):
    return assign_output_stems([PhotoFile(Path(name), name) for name in photo_names])


def test_directory_listing_excludes_system_files(tmp_path, photo):
    touch_files(tmp_path, "b.JPG", "a.v2.png", "sub/é ye.tif", "labels.csv", "README")
    touch_files(tmp_path, ".DS_Store", "._b.JPG", "Thumbs.db", "__MACOSX/b.JPG", ".cache/b.jpg")
    for name in ("IM0001", "1.2.840.99"):
        save_dicom(tmp_path / name, create_dicom(photo))
    assert find_names(tmp_path) == ["1.2.840.99", "IM0001", "a.v2.png", "b.JPG", "sub/é ye.tif"]


def test_several_inputs_give_each_photograph_once_under_its_own_name(tmp_path, monkeypatch):
    touch_files(tmp_path, "train/eye.jpg", "test/eye.jpg", "test/._eye.jpg", "test/eye.raw")
    monkeypatch.chdir(tmp_path)
    assert find_names("train", tmp_path / "test", "./train/eye.jpg") == [
        "test/eye.jpg",
        "test/eye.raw",
        "train/eye.jpg",
    ]
    assert find_names(*Path("test").iterdir()) == ["eye.jpg", "eye.raw"]


def test_links_are_followed_without_cycles(tmp_path):
    touch_files(tmp_path, "store/eye.jpg", "photos/own.jpg")
    (tmp_path / "photos" / "linked").symlink_to(tmp_path / "store")
    (tmp_path / "store" / "back").symlink_to(tmp_path / "photos")
    assert find_names(tmp_path / "photos") == ["linked/eye.jpg", "own.jpg"]


def test_links_list_no_file_twice_and_the_direct_path_is_preferred(tmp_path):
    touch_files(tmp_path, "photos/z/eye.jpg", "store/other.jpg")
    for link, target in {"a": "photos/z", "b.jpg": "photos/z/eye.jpg", "c": "store", "d": "store"}.items():
        (tmp_path / "photos" / link).symlink_to(tmp_path / target)
    (tmp_path / "alias").symlink_to(tmp_path / "photos")
    assert find_names(tmp_path / "photos") == find_names(tmp_path / "alias") == ["c/other.jpg", "z/eye.jpg"]
    assert find_names(tmp_path / "alias", tmp_path / "photos/z") == ["alias/c/other.jpg", "photos/z/eye.jpg"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs named pipes")
def test_broken_link_and_pipe_are_listed_without_being_opened(tmp_path):
    (tmp_path / "IM0001").symlink_to(tmp_path / "missing")
    os.mkfifo(tmp_path / "IM0002")
    assert find_names(tmp_path) == ["IM0001", "IM0002"]


@pytest.fixture(scope="module")
def file_catalog(photo):
    """(name pattern, content, whether it must get a row) for each kind of file."""
    jpeg, ascii_ppm = encode_image(photo), b"P3\n# camera\n2 2\n255\n" + b"9 " * 12
    heic, j2k = b"\0\0\0\x1cftypheic" + bytes(50), encode_image(photo[:32, :32], "JPEG2000", no_jp2=True)
    names = "{}.jpg", "{}", "{}.jpg.1", "{}.HEIC", "{}.j2k", "{}.bak", ".{}.jpg", ".{}.jpg.icloud"
    photos = [(name, data) for name in names for data in (jpeg, heic, j2k, ascii_ppm, b"", bytes(range(256)))]
    photos += [("{}.txt", jpeg), ("{}.jpg.1", b"<html>404</html>"), ("{}.pdf", encode_image(photo, "PDF"))]
    photos += [("{}.zip", b"PK\x03\x04\0")]
    others = [("{}.csv", b"image,grade\n"), ("{}.csv", b""), ("{}.xlsx", b"PK\x03\x04\0"), ("{}.jpg.json", b"{}")]
    others += [("{}", b"P1 left eye blurred"), ("{}.notes", "眼底".encode("utf-16")), ("{}.pdf", b"%PDF-1.4 \0 text")]
    others += [
        ("._{}.jpg", bytes(9)),
        (".{}", bytes(9)),
        ("{}.docx", b"PK\x03\x04\0"),
        ("{}.tab", "é".encode("cp1252")),
    ]
    return [(*entry, True) for entry in photos] + [(*entry, False) for entry in others] * 3


@pytest.mark.parametrize("seed", range(20))
def test_every_input_file_is_listed_once_or_logged_as_skipped(tmp_path, file_catalog, caplog, monkeypatch, seed):
    generator, expected, skipped = random.Random(seed), ["eye.jpg"], []
    touch_files(tmp_path, "eye.jpg", "a/b/.keep")
    for index, (pattern, data, is_photo) in enumerate(generator.choices(file_catalog, k=40)):
        name = generator.choice(["", "a/", "a/b/"]) + pattern.format(f"é {index}")
        write_file(tmp_path / name, data)
        (expected if is_photo else skipped).append(name)
    for index, name in enumerate(generator.sample(expected, 3)):
        (tmp_path / f"{index} link.jpg").symlink_to(tmp_path / name)
        skipped.append(f"{index} link.jpg")
    monkeypatch.setattr(log, "propagate", True)
    with caplog.at_level(logging.DEBUG, log.name):
        assert find_names(tmp_path, tmp_path / "a") == sorted(expected)
    assert all(repr(name) in caplog.text for name in skipped)
    assert not any(repr(name) in caplog.text for name in expected)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_utf8_can_be_written(tmp_path):
    touch_files(tmp_path, os.fsdecode(b"caf\xe9.jpg"))
    assert find_names(tmp_path) == ["caf\\xe9.jpg"]


def test_no_photographs(tmp_path):
    with pytest.raises(HrvrlError, match="no photographs"):
        find_photos([tmp_path])
    with pytest.raises(HrvrlError, match="gone: no such file"):
        find_photos([tmp_path / "gone"])


def test_stems_omit_the_extension_unless_they_collide():
    assert assign_stems("a.v1.jpg", "a.v2.jpg", "x/é ye.png", "y/é ye.png") == ["a.v1", "a.v2", "x/é ye", "y/é ye"]
    assert assign_stems("a.jpg", "a.png", "a_png.tif", "A.JPG") == ["a_jpg", "a_png_2", "a_png", "A_JPG_2"]


NAME_FRAGMENTS = st.sampled_from(
    ["a", "A", "é", "e\u0301", "_jpg", "_2", ".jpg", ".png", "/", "..", "<", "?", "x" * 150]
)


@given(
    st.lists(
        st.lists(NAME_FRAGMENTS, max_size=4).map(lambda pieces: "".join(pieces) + "a.jpg"), unique=True, max_size=8
    )
)
def test_stems_are_unique_and_stay_in_the_output_directory(photo_names):
    actual = assign_stems(*photo_names)
    assert len({normalize_file_name(stem) for stem in actual}) == len(photo_names)
    for path in map(Path, actual):
        assert not path.is_absolute()
        assert all(part != ".." and len(part.encode()) < 230 and not set(part) & set("<?") for part in path.parts)
