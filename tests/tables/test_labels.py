import csv
import random

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.tables import reader
from hrvrl_fast.tables.label_table import read_labels
from hrvrl_fast.tables.labels import Columns, resolve_class_names, sort_classes
from hrvrl_fast.tables.names import match_names
from hrvrl_fast.tables.patients import parse_photo_name


@pytest.fixture
def read_text_table(tmp_path):
    def write_and_read(text, fields=("image", "label"), **columns):
        path = tmp_path / "labels.csv"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return read_rows(path, fields, **columns)

    return write_and_read


def read_rows(path, fields=("image", "label"), **columns):
    table = read_labels(path, Columns(**columns))
    cells = {"image": table.names, "label": table.labels, "patient": table.patients, "split": table.splits}
    return list(zip(*(cells[field] for field in fields), strict=True))


def write_workbook(path, merged=(), **tables):
    book = openpyxl.Workbook()
    for title, rows in tables.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
    book.save(path)
    return path


NAMES = st.text("abcé眼019 ,;|\"'._-", min_size=1, max_size=8).map(lambda text: f"0{text}7")
RECORDS = st.lists(
    st.tuples(NAMES, st.sampled_from(["0", "2", "11", "None", "no DR", ""]), st.sampled_from(["007", "P1", "Zoë"])),
    min_size=1,
    max_size=8,
    unique_by=lambda record: record[0],
)


@settings(max_examples=200)
@given(
    records=RECORDS,
    separator=st.sampled_from([",", ";", "\t", "|", "xlsx"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    titles=st.lists(
        st.sampled_from([["Grades, 2024; site_model B"], [], ["Exported", "today"], ["Diagnosis"]]), max_size=3
    ),
    order=st.permutations(range(3)),
    decimals=st.sampled_from(["", ".0", ",0", ".000e+00"]),
    padding=st.sampled_from(["", " ", "\u00a0"]),
    empty_columns=st.integers(0, 2),
    blank_rows=st.booleans(),
)
def test_format_variants_give_the_same_rows(
    tmp_path_factory,
    records,
    separator,
    encoding,
    ending,
    case,
    titles,
    order,
    decimals,
    padding,
    empty_columns,
    blank_rows,
):
    rows = [[case(heading) for heading in ("image name", "diagnosis", "patient_id")]]
    rows += [[name, label + decimals * (label in ("0", "2")), patient] for name, label, patient in records]
    rows = [[row[column] + padding for column in order] + [""] * empty_columns for row in rows]
    rows = titles + [line for row in rows for line in [row, *[[""] * 3, []] * blank_rows]]
    directory = tmp_path_factory.getbasetemp()
    if separator == "xlsx":
        path = write_workbook(directory / "any.xlsx", grades=rows)
    else:
        with (path := directory / "any.csv").open("w", encoding=encoding, newline="") as handle:
            csv.writer(handle, delimiter=separator, lineterminator=ending).writerows(rows)
    assert read_rows(path, ("image", "label", "patient")) == records


def test_idrid_has_two_label_columns(read_text_table):
    text = "Image name,Retinopathy grade,Risk of macular edema ,,,\r\nIDRiD_001,3,2,,,\r\nIDRiD_002,0,1,,,\r\n"
    with pytest.raises(HrvrlError, match=r"--label-column, one of 'Retinopathy grade', 'Risk of macular edema'$"):
        read_text_table(text)
    assert read_text_table(text, label="retinopathy_grade") == [("IDRiD_001", "3"), ("IDRiD_002", "0")]
    assert read_text_table(text, label="Risk of macular edema ") == [("IDRiD_001", "2"), ("IDRiD_002", "1")]


def test_published_idrid_tables(real_data):
    for part, count in [("train", 413), ("test", 103)]:
        directory = real_data / "idrid" / "grading"
        table = read_labels(directory / f"{part}.csv", Columns(label="Retinopathy grade"))
        assert sort_classes(table.labels) == ("0", "1", "2", "3", "4")
        names = sorted(path.name for path in (directory / part).iterdir())
        assert match_names(names, table.names) == list(range(count))


def test_aptos_names_that_look_like_numbers_stay_text(read_text_table):
    assert read_text_table("id_code,diagnosis\n0024e1234567,2.0\n007,0\n") == [("0024e1234567", "2"), ("007", "0")]


def test_messidor_has_blank_grades_and_mixed_extensions(read_text_table):
    text = "image_id,adjudicated_dr_grade,adjudicated_gradable\n20051020_43808_0100_PP.png,0,1\nIM002385.jpg,,0\n"
    rows = read_text_table(text, label="adjudicated_dr_grade")
    assert [label for _, label in rows] == ["0", ""]
    assert match_names(["IM002385.JPG", "20051020_43808_0100_PP.png"], [name for name, _ in rows]) == [1, 0]


def test_eyepacs_eyes_share_a_patient(read_text_table):
    assert read_text_table("image,level\n10_left,0\n10_right,1\n13_left,0\n", ["patient"]) == [
        ("10",),
        ("10",),
        ("13",),
    ]
    names = ["2/10_RIGHT.jpeg", "RET002OS.jpg", "Image_01L.jpg", "IDRiD_001", "photos.jpg", "site/eye_left.jpg"]
    assert [parse_photo_name(name).patient for name in names] == ["10", "ret002", "image_01", "", "", ""]


def test_papila_has_rows_above_and_below_its_headings(tmp_path):
    rows = [
        [None, None, None, "Refractive_Defect"],
        [None, "Age", "Diagnosis", "dioptre_1"],
        ["ID"],
        ["#002", 47, 2, 0.75],
    ]
    assert read_rows(write_workbook(tmp_path / "od.xlsx", od=rows)) == [("#002", "2")]


def test_workbook_with_notes_and_merged_patients(tmp_path):
    rows = [["patient", "file", "grade"], [12, 7, 2.0], [None, "b.jpg", 0]]
    path = write_workbook(tmp_path / "a.xlsx", ["A2:A3"], notes=[["Graded in", "May"]], grades=rows)
    assert read_rows(path, ("image", "label", "patient")) == [("7", "2", "12"), ("b.jpg", "0", "12")]
    with pytest.raises(HrvrlError, match=r"several sheets.*train.*test"):
        read_rows(write_workbook(path, train=rows, test=rows))


def test_corrupt_workbook_raises_hrvrl_error(tmp_path):
    content = write_workbook(tmp_path / "a.xlsx", grades=[["image", "label"], ["a", 1]]).read_bytes()
    rejected = 0
    for start in range(0, len(content), 40):
        (tmp_path / "a.xlsx").write_bytes(content[:start] + b"\xff" * 30 + content[start + 30 :])
        try:
            assert read_rows(tmp_path / "a.xlsx") == [("a", "1")]
        except HrvrlError:
            rejected += 1
    assert rejected > 20


def test_label_and_patient_spellings_are_merged(read_text_table):
    text = "photo,class,subject\na,Mild,P1\nb,mild ,p1\nc,Mild,07\nd,#REF!,7.0\ne,None,7\n"
    assert read_text_table(text, ("label", "patient")) == [
        ("Mild", "P1"),
        ("Mild", "P1"),
        ("Mild", "07"),
        ("", "07"),
        ("None", "07"),
    ]


def test_columns_are_detected_without_conventional_headings(read_text_table):
    assert read_text_table("foto,nota\na.jpg,1\n") == [("a.jpg", "1")]
    assert read_text_table(",image,dr,split\n0,a,1,test\n", ("image", "label", "split")) == [("a", "1", "test")]
    assert read_text_table("ID,filename,dr,label\n5,a,x,1\n5,b,y,0\n", ("label", "patient")) == [("1", "5"), ("0", "5")]
    assert read_text_table("x,y,z\na,1,p\n", ("image", "label", "patient"), image="X", label="y", patient="z") == [
        ("a", "1", "p")
    ]


def test_repeated_headers_and_rows_are_deduplicated(read_text_table):
    assert read_text_table("image,label\na,1\nimage,label\na,1.0\nb,0\n") == [("a", "1"), ("b", "0")]


def test_rows_with_no_name_or_no_patient_are_reported(read_text_table, caplog):
    assert read_text_table("image,label,patient\na,1,p\n,2,p\nb,0,\n") == [("a", "1"), ("b", "0")]
    assert "no name, left out: 1, from line 3" in caplog.text
    assert "a patient of its own: 1" in caplog.text


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("", {}, "empty"),
        ("image,label\n", {}, "no rows"),
        ("image,label\n,1\n", {}, "'image' is empty"),
        ("image\na\n", {}, "no label column"),
        ("a.jpg,1,p\nb.jpg,0,p\n", {}, "no header"),
        ("image,label\né,1\n".encode("cp1252"), {}, "not UTF-8"),
        ("image,label\na,1\n".encode("utf-16"), {}, "not UTF-8"),
        ("image,label\na,1\n\na,2\n", {}, "lines 2 and 4: 'a' has two labels, '1' and '2'"),
        ("image,label,patient\na,1,x\na,1,y\n", {}, "two patients"),
        ("image,label\na,1\nb,c,1\n", {}, "line 3: has more cells"),
        ('image,label\na,1\n"b,0\nc,1\n', {}, "line 3: a quotation mark"),
        ("image,file,label\na,b,1\n", {}, "--image-column, one of 'image', 'file'"),
        ("image,grade,grade\na,1,2\n", {}, r"one of 'grade \(column 2\)', 'grade \(column 3\)'"),
        ("image,label,patient,subject\na,1,2,3\n", {}, "--patient-column"),
        ("image,label\na,1\n", {"patient": "who"}, "no patient column 'who'; choose from 'image', 'label'"),
    ],
)
def test_invalid_table_error_names_the_cause(read_text_table, content, columns, message):
    with pytest.raises(HrvrlError, match=rf"^\S+labels.csv\b.*{message}"):
        read_text_table(content, **columns)


def test_size_limits_are_enforced(read_text_table, tmp_path):
    with pytest.raises(HrvrlError, match="more than 2,000,000 rows"):
        read_text_table("image,label\n" + "a,1\n" * 2_100_000)
    with pytest.raises(HrvrlError, match="more than 1,000 columns"):
        read_text_table("image,label" + "".join(f",c{number}" for number in range(1000)) + "\na,1\n")
    with (tmp_path / "large.csv").open("wb") as handle:
        handle.truncate(reader.MAX_BYTES + 1)
    with pytest.raises(HrvrlError, match="more than 1,000,000,000 bytes"):
        read_labels(tmp_path / "large.csv")
    with pytest.raises(HrvrlError, match="limit is 100 classes"):
        sort_classes(map(str, range(101)))


def test_class_names_resolve_to_the_model_spelling():
    assert resolve_class_names(["mild", 2.0], ("2", "Mild")) == ("Mild", "2")
    with pytest.raises(HrvrlError, match="no class '3'; choose from '2', 'Mild'"):
        resolve_class_names(["2", "3"], ("2", "Mild"))


def test_classes_sort_as_numbers():
    numbers = [str(number) for number in range(-1, 12)]
    assert sort_classes(["", *sorted(numbers)]) == tuple(numbers)
    assert sort_classes(["R10", "r2", "other", "0.5", "0.25"]) == ("0.25", "0.5", "other", "r2", "R10")


@pytest.mark.parametrize(
    ("photos", "table", "rows"),
    [
        (["a.1.jpg", "a.2.jpg", "a.jpg"], ["a.2", "a.1"], [1, 0, None]),
        (["a.jpg", "a.png"], ["a.png", "a.jpg"], [1, 0]),
        (["a.jpg", "a.png"], ["a.png"], [None, 0]),
        (["a.png"], ["A.TIF"], [0]),
        (["A.jpg", "a.jpg"], ["a", "A"], [1, 0]),
        (["Jose\u0301 1.jpg"], ["josé\u00a01"], [0]),
        (["007.jpg", "7.jpg"], ["7", "007"], [1, 0]),
        (["007.jpg", "7.jpg"], ["7"], [None, 0]),
        (["007.jpg", "8.jpg", "9.jpg"], ["7", "8.0", "009"], [0, 1, None]),
        (["train/a.jpg", "test/a.jpg"], ["test/a", "C:\\data\\train\\a.jpg"], [1, 0]),
        (["test/a.jpg"], ["train/a.jpg"], [None]),
        (["site/a.jpg", "b.jpg"], ["./images/b.jpg", "a"], [1, 0]),
    ],
)
def test_names_match_their_closest_row(photos, table, rows):
    assert match_names(photos, table) == rows


@pytest.mark.parametrize(
    ("photos", "table"),
    [
        (["train/IDRiD_001.jpg", "test/IDRiD_001.jpg"], ["IDRiD_001"]),
        (["IDRiD_001.jpg"], ["train/IDRiD_001", "test/IDRiD_001"]),
        (["a.jpg", "a.png"], ["a"]),
        (["a.jpg"], ["a.png", "a.tif"]),
        (["07.jpg", "007.jpg"], ["7"]),
    ],
)
def test_ambiguous_name_is_rejected(photos, table):
    with pytest.raises(HrvrlError, match="fits several"):
        match_names(photos, table)


def test_one_file_name_in_many_directories_matches_by_path():
    photos = [f"patient{number}/left.jpg" for number in range(20_000)]
    order = random.Random(0).sample(range(len(photos)), len(photos))
    rows = match_names(photos, [f"/data/patient{number}/LEFT" for number in order])
    assert [order[row] for row in rows] == list(range(len(photos)))
