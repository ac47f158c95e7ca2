"""Collect the data of dr-atto's recipe: `collect_dr_data.py DATA OUTPUT`.

Each set becomes a directory of links, OUTPUT/NAME, with its table OUTPUT/NAME.csv. ODIR is never trained on: its
even-numbered patients are validation data, and its odd-numbered ones a test set.
"""

import sys
from pathlib import Path

import pandas as pd
from PIL import Image

# The lesion photographs whose vessel pattern matches no photograph of IDRiD's training split.
UNSEEN_LESION_NUMBERS = 4, 9, 11, 12, 22, 25, 30, 31, 32, 45, 55, 56, 57, 60, 61, 64, 65, 66, 68, 70, 75, 80
SMALL_SIZE = 256


def read_cases(data: Path) -> pd.DataFrame:
    """Return `path`, `source`, `grade`, `patient` and `split` for every graded photograph under `data`."""
    tables = []
    for split in "train", "test":
        idrid = pd.read_csv(data / f"idrid/grading/{split}.csv").rename(columns={"Retinopathy grade": "grade"})
        idrid = idrid.assign(image=idrid["Image name"] + ".jpg", patient=idrid.index, split=split)
        tables.append(idrid.assign(source="idrid", directory=f"idrid/grading/{split}"))
    tables.append(pd.read_csv(data / "deepdrid/labels.csv").assign(source="deepdrid", directory="deepdrid/images"))
    odir = pd.read_csv(data / "odir/labels.csv").dropna(subset="dr_grade")
    odir = odir.assign(grade=odir["dr_grade"].astype(int), split=(odir["patient"] % 2).map({0: "val", 1: "test"}))
    cases = pd.concat([*tables, odir.assign(source="odir", directory="odir/images")], ignore_index=True)
    return cases.assign(
        path=[data / directory / image for directory, image in zip(cases["directory"], cases["image"], strict=True)],
        image=cases["source"] + "-" + cases["image"],
        patient=cases["source"] + "-" + cases["patient"].astype(str),
    )


def link_file(source: Path, link: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(source.resolve(strict=True))


def collect_sets(data: Path, output: Path) -> None:
    cases = read_cases(data)
    cases["name"] = cases["source"].where(cases["split"] == "test", "training")
    cases = pd.concat([cases, cases[cases["name"] == "deepdrid"].assign(name="deepdrid-small")])
    for name, table in cases.groupby("name"):
        (output / name).mkdir(parents=True)
        table[["image", "grade", "patient"]].to_csv(output / f"{name}.csv", index=False)
        for case in table.itertuples():
            if name == "deepdrid-small":
                with Image.open(case.path) as image:
                    image.thumbnail((SMALL_SIZE, SMALL_SIZE))
                    image.save(output / name / case.image, quality=85)
            else:
                link_file(case.path, output / name / (case.split if name == "training" else "") / case.image)
    for name in (f"IDRiD_{number:02}.jpg" for number in UNSEEN_LESION_NUMBERS):
        link_file(data / "idrid/lesions/images" / name, output / "lesions" / name)


if __name__ == "__main__":
    collect_sets(*map(Path, sys.argv[1:]))
