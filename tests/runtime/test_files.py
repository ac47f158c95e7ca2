import pytest
from hypothesis import given
from hypothesis import strategies as st

from hrvrl_fast.data.photos import find_photos
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.files import escape_cell, require_empty_directory, unescape_cell, write_atomically
from hrvrl_fast.spec import locate_model
from hrvrl_fast.tables.reader import read_blocks


def test_a_failed_write_leaves_the_old_file_whole(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), write_atomically(path) as scratch:
        scratch.write_text("half")
        raise OSError("disk full")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_an_occupied_folder_is_refused(tmp_path):
    require_empty_directory(tmp_path)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(HrvrlError, match="already exists"):
        require_empty_directory(tmp_path)


@given(st.text("'=+-@\t1.a", max_size=6))
def test_escaping_a_cell_reverses(text):
    assert unescape_cell(escape_cell(text)) == text


@pytest.mark.parametrize(("text", "cell"), [("=1+1", "'=1+1"), ("@x", "'@x"), ("-1", "-1"), ("eye.jpg", "eye.jpg")])
def test_formulas_stay_text(text, cell):
    assert escape_cell(text) == cell


@pytest.mark.parametrize(
    "find", [locate_model, lambda path: find_photos([path]), lambda path: next(read_blocks(path, bool))]
)
def test_a_path_that_cannot_be_looked_at_is_not_called_missing(tmp_path, find):
    (tmp_path / "locked").symlink_to("locked")  # fails as a directory without permission does, but for root too
    with pytest.raises(HrvrlError, match=r"cannot be read \(Too many levels"):
        find(tmp_path / "locked" / "inside")
