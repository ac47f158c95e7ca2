import shutil

import numpy as np
import pytest

from tools.synthetic import draw_fundus, save_image


def write_tinted_photos(directory, count, seed):
    """Write three classes that differ in colour, which a small encoder with random weights can learn."""
    for index in range(count):
        photo = draw_fundus(seed + index, 200, 180)[0] * [1, 0.65 + 0.25 * (index % 3), 1]
        save_image(directory / "photos" / f"eye_{index:03}.jpg", photo.clip(0, 255).astype(np.uint8))
    (directory / "labels.csv").write_text("image,label\n" + "".join(f"eye_{n:03},{n % 3}\n" for n in range(count)))
    return directory / "photos", directory / "labels.csv"


@pytest.fixture(scope="session")
def dataset_arguments(tmp_path_factory):
    """Training and test photographs that share their names, with one fault of each kind."""
    directory = tmp_path_factory.mktemp("graded")
    photos, labels = write_tinted_photos(directory / "train", 45, 0)
    test, test_labels = write_tinted_photos(directory / "test", 18, 100)
    shutil.copy(test / "eye_004.jpg", photos / "leaked.jpg")
    shutil.copy(photos / "eye_000.jpg", photos / "again.jpg")
    shutil.copy(photos / "eye_001.jpg", photos / "disputed.jpg")
    shutil.copy(photos / "eye_002.jpg", photos / "=stray.jpg")
    (photos / "broken.jpg").write_bytes(b"not a photograph")
    save_image(test / "blank.png", np.zeros((180, 200, 3), np.uint8))
    labels.write_text(labels.read_text() + "leaked,1\nagain,0\ndisputed,2\nbroken,0\nabsent,1\n")
    test_labels.write_text(test_labels.read_text() + "blank,2\n")
    return [photos, "--labels", labels, "--test", test, "--test-labels", test_labels]


@pytest.fixture(scope="session")
def finetune_arguments(dataset_arguments, classifier_model):
    return [*dataset_arguments, "--init", classifier_model, "--input-size", 64, "--device", "cpu", "--region-share", 0]


@pytest.fixture
def disable_reports(monkeypatch):
    """Plotting takes longer than these runs do."""
    monkeypatch.setattr("hrvrl_fast.reports.evaluation.write_report", lambda *arguments: None)
    monkeypatch.setattr("hrvrl_fast.reports.curves.save_loss_curves", lambda *arguments: None)
