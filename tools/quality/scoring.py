"""`python -m tools.quality.scoring DATA --split val|test` prints what the bundled gate refuses, rules included."""

from pathlib import Path

import click
import cv2
import numpy as np
import pandas as pd
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from hrvrl_fast.data.decoding import read_pixels
from hrvrl_fast.data.loading import load_framings
from hrvrl_fast.errors import UngradableError
from hrvrl_fast.inference.quality import Assessment, QualityGate

CLARITY_QUANTILES = 3


def assess_photo(gate: QualityGate, photo) -> Assessment:
    """Run the rules and then the network on `photo`. A photograph that a rule refuses scores 0."""
    try:
        (framed,) = load_framings(photo, [gate.framing], modalities=gate.modalities)
    except UngradableError as error:
        return Assessment(0.0, str(error))
    return gate.submit([framed.pixels], gate.plan_job(1))()[0]


def assess_photos(gate: QualityGate, photos) -> pd.DataFrame:
    return pd.DataFrame([assess_photo(gate, photo) for photo in photos]).assign(
        refused=lambda table: table.reason != ""
    )


def shrink_photo(path: Path) -> bytes:
    """Return a JPEG copy whose shorter side is 256 pixels."""
    scale = 256 / min((pixels := read_pixels(path)).shape[:2])
    return cv2.imencode(".jpg", cv2.resize(pixels, None, None, scale, scale, cv2.INTER_AREA)[..., ::-1])[1].tobytes()


def measure_clarity(path: Path) -> float:
    """Return the median fine contrast of the green channel: a measure of clarity that does not use the network."""
    (framed,) = load_framings(path, [("disc", 256)], gate=False)
    green = framed.pixels[..., 1].astype(np.float32) + 8
    contrast = cv2.GaussianBlur(green, (0, 0), 1) / cv2.GaussianBlur(green, (0, 0), 3) - 1
    return float(np.median(abs(contrast[48:-48, 48:-48])))


def print_refusals(name: str, table: pd.DataFrame) -> None:
    count, total = int(table.refused.sum()), len(table)
    low, high = binomtest(count, total).proportion_ci()
    print(f"| {name} | {count} of {total} | {count / total:.1%} ({low:.1%} to {high:.1%}) |")


def score_deepdrid(gate: QualityGate, directory: Path, split: str) -> None:
    labels = pd.read_csv(directory / "labels.csv").loc[lambda table: table.split == split].reset_index()
    paths = [directory / "images" / name for name in labels.image]
    for name, photos in (("DeepDRiD", paths), ("DeepDRiD at 256 px", map(shrink_photo, paths))):
        table = labels.join(assess_photos(gate, photos))
        for query in ("quality == 0 and clarity <= 4", "quality == 0", "quality == 1", "quality == 1 and clarity > 4"):
            print_refusals(f"{name}, {query}", table.query(query))
        extremes = table.query("quality == 1 or clarity <= 4")
        print(f"{name}: AUROC {roc_auc_score(extremes.quality, extremes.score):.3f}, good against poor and unclear")
        print(table.reason.str.split(":").str[0].value_counts().to_dict())


def score_odir(gate: QualityGate, directory: Path, split: str) -> None:
    """Compare each disease with the normal eyes in the same quantile of `measure_clarity`."""
    labels = (
        pd.read_csv(directory / "labels.csv").loc[lambda table: table.patient % 2 == (split == "test")].reset_index()
    )
    paths = [directory / "images" / name for name in labels.image]
    table = labels.join(assess_photos(gate, paths))
    table["stratum"] = pd.qcut([measure_clarity(path) for path in paths], CLARITY_QUANTILES, labels=False)
    normal = table[table.keywords.str.startswith("normal")]
    print_refusals("ODIR, normal", normal)
    for query in ("myopia == 1", "dr_grade >= 3", "cataract == 1"):
        print_refusals(f"ODIR, {query}", diseased := table.query(query))
        expected_count = diseased.stratum.map(normal.groupby("stratum").refused.mean()).sum()
        print(f"Equally clear normal eyes: {expected_count:.1f} of {len(diseased)}")


@click.command()
@click.argument("data_directory", type=click.Path(exists=True, path_type=Path))
@click.option("--split", type=click.Choice(["val", "test"]), required=True, help="ODIR's even or odd patients.")
def main(data_directory: Path, split: str) -> None:
    """Score DATA_DIRECTORY/deepdrid and odir, and with --split test also idrid and av."""
    gate = QualityGate("dr-atto", precision="fp32")
    score_deepdrid(gate, data_directory / "deepdrid", split)
    score_odir(gate, data_directory / "odir", split)
    patterns = [
        "idrid/grading/train",
        "idrid/grading/test",
        "idrid/lesions/images",
        "av/*/training/images",
        "av/*/test/images",
    ]
    for pattern in patterns if split == "test" else ():
        print_refusals(pattern, assess_photos(gate, sorted(data_directory.glob(f"{pattern}/*"))))


if __name__ == "__main__":
    main()
