import shutil
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest
from skimage import data
from sklearn.datasets import load_sample_image

from hrvrl_fast.data.decoding import read_pixels
from hrvrl_fast.data.loading import load_framed
from hrvrl_fast.engines.numpy_engine import NumpyEngine
from hrvrl_fast.engines.phantom import draw_phantom
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.inference.quality import REASONS, QualityGate, locate_quality_model, survey_photos
from hrvrl_fast.spec import ModelSpec, locate_model
from tests.data.test_gate import NON_FUNDUS_PATHS
from tools.quality.drawing import draw_widefield
from tools.quality.scoring import assess_photo
from tools.synthetic import draw_fundus, save_image


@pytest.fixture(scope="module")
def gate():
    return QualityGate("dr-atto", precision="fp32")


@pytest.fixture(scope="module")
def retina():
    """A real photograph that the quality model was not trained on."""
    return cv2.resize(data.retina(), (400, 400), interpolation=cv2.INTER_AREA)


@pytest.fixture(scope="module")
def widefield(retina):
    disc = load_framed(retina, "disc", 128).pixels.astype(np.float32)
    return draw_widefield(np.random.default_rng(12345), disc).clip(0, 255).astype(np.uint8)


def crop_to_circle(image):
    circle = cv2.circle(np.zeros((256, 256, 1), np.uint8), (128, 128), 122, 1, -1)
    return cv2.resize(image, (256, 256), interpolation=cv2.INTER_AREA) * circle


def cover_left_side(retina, color, fraction=0.6):
    opacity = np.clip((fraction - np.linspace(0, 1, len(retina))) * 8 + 0.5, 0, 1)[:, None]
    return (retina + (np.array(color) - retina) * opacity * (retina[..., :1] > 20)).astype(np.uint8)


def write_spec_with_modalities(directory, modalities):
    spec = ModelSpec.read(locate_model("dr-atto"))
    replace(spec, classifier=replace(spec.classifier, modalities=modalities)).write(directory)
    return directory


@pytest.mark.parametrize("seed", range(1000, 1015))
def test_synthetic_fundus_passes(gate, seed):
    photo = draw_fundus(seed, *np.random.default_rng(seed).integers(128, 500, 2), grade=seed % 5)[0]
    assert not assess_photo(gate, photo).reason


def test_phantom_passes(gate):
    assert not assess_photo(gate, draw_phantom(1000, 768)[0]).reason


def test_small_jpeg_with_many_lesions_passes(gate, tmp_path):
    assert not assess_photo(gate, save_image(tmp_path / "eye.jpg", draw_fundus(273, 160, 140, grade=4)[0])).reason


def test_mildly_degraded_real_fundus_passes(gate, retina):
    forms = {
        "original": retina,
        "dark": retina // 4,
        "hazy": cv2.GaussianBlur(retina // 2 + np.uint8(50), (0, 0), 1),
        "small": cv2.resize(retina, (128, 128), interpolation=cv2.INTER_AREA),
        "noisy": cv2.add(retina, np.random.default_rng(0).integers(0, 16, retina.shape, np.uint8)),
        "clipped": retina[60:-60],
        "rimless": retina[70:-70, 65:-65],
        "atrophic": cv2.ellipse(retina.copy(), (200, 200), (70, 50), 30, 0, 360, (240, 215, 170), -1),
    }
    assert {name: assess_photo(gate, form).reason for name, form in forms.items()} == dict.fromkeys(forms, "")


def test_each_defect_gives_its_reason(gate, retina):
    forms = {
        "blur": cv2.GaussianBlur(retina, (0, 0), 9) * (retina[..., :1] > 20),
        "shadow": cover_left_side(retina, (22, 12, 10)),
        "glare": cover_left_side(retina, (245, 240, 225)),
    }
    for name, form in forms.items():
        score, reason = assess_photo(gate, form)
        assert reason == REASONS[name] and 0 < score < gate.threshold


@pytest.mark.parametrize("path", NON_FUNDUS_PATHS, ids=lambda path: path.stem)
def test_non_fundus_image_is_refused(gate, path):
    assert assess_photo(gate, path).reason
    assert assess_photo(gate, crop_to_circle(read_pixels(path))).reason


@pytest.mark.parametrize("name", ["china.jpg", "flower.jpg"])
def test_round_orange_picture_outside_the_training_set_is_refused_by_name(gate, name):
    grey = cv2.cvtColor(load_sample_image(name), cv2.COLOR_RGB2GRAY)
    picture = crop_to_circle((grey[..., None] * (1, 0.5, 0.2)).astype(np.uint8))
    assert assess_photo(gate, picture).reason == REASONS["not-fundus"]


@pytest.mark.parametrize("sigma", [0.5, 1, 2, 4, 8])
@pytest.mark.parametrize("roughness", [0, 0.03, 0.1])
def test_textured_orange_sphere_is_refused(gate, sigma, roughness, request):
    if (sigma, roughness) == (4, 0.1):
        request.applymarker(pytest.mark.xfail(reason="scores 0.67, like a mottled retina; see the card", strict=True))
    y, x = np.mgrid[-1:1:384j, -1:1:384j]
    texture = cv2.GaussianBlur(np.random.default_rng(0).normal(size=x.shape), (0, 0), sigma)
    light = np.sqrt(np.clip(1.1 - x * x - y * y, 0, 1)) * (1 + roughness * texture / texture.std())
    assert assess_photo(gate, crop_to_circle((light[..., None] * (200, 110, 30)).clip(0, 255).astype(np.uint8))).reason


@pytest.mark.parametrize("shape", [(120, 120), (300, 700), (700, 490)])
def test_noise_is_refused(gate, shape):
    assert assess_photo(gate, np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)).reason


def test_modality_is_refused_unless_the_model_was_trained_on_it(gate, retina, widefield, tmp_path):
    grey = retina[..., 1:2].repeat(3, 2)
    assert "grey" in assess_photo(gate, grey).reason
    assert "an ultra-widefield photograph" in assess_photo(gate, widefield).reason
    other_gate = QualityGate(write_spec_with_modalities(tmp_path, ("grey", "ultra-widefield")))
    assert not assess_photo(other_gate, grey).reason and not assess_photo(other_gate, widefield).reason
    assert assess_photo(other_gate, cv2.GaussianBlur(grey, (0, 0), 9)).reason
    grey_gate = QualityGate(write_spec_with_modalities(tmp_path, ("grey",)))
    assert "a colour photograph, but the model was trained on grey" in assess_photo(grey_gate, retina).reason


def test_survey_finds_modalities_and_ignores_a_stray_photograph(retina, widefield):
    color = load_framed(retina, "disc", 256).pixels
    grey = color[..., 1:2].repeat(3, 2)
    survey = survey_photos([color] * 23 + [grey, cv2.GaussianBlur(color, (0, 0), 8)])
    assert (survey.modalities, survey.refused_fraction) == (("color",), 2 / 25)
    survey = survey_photos([grey, widefield, grey])
    assert (survey.modalities, survey.refused_fraction) == (("grey", "ultra-widefield"), 0)


@pytest.mark.parametrize(("size", "expected"), [(64, None), (128, 0)])
def test_survey_estimates_no_refusals_from_discs_smaller_than_the_gate_input(retina, size, expected):
    survey = survey_photos([load_framed(retina, "disc", size).pixels])
    assert (survey.modalities, survey.refused_fraction) == (("color",), expected)


def test_batch_gives_the_result_of_each_photograph(gate, retina):
    photos = [retina, cover_left_side(retina, (245, 240, 225)), draw_fundus(1000)[0]]
    batch = gate.submit([load_framed(photo, *gate.framing).pixels for photo in photos], gate.plan_job(3))()
    expected = [assess_photo(gate, photo) for photo in photos]
    assert [each.reason for each in batch] == [each.reason for each in expected]
    assert [each.score for each in batch] == pytest.approx([each.score for each in expected], abs=1e-4)


def test_numpy_engine_matches_pytorch(gate, retina, widefield):
    discs = np.stack([load_framed(retina, *gate.framing).pixels, widefield])
    assert NumpyEngine(gate.directory).run(discs).logits[:, 0] == pytest.approx(gate.compute_logits(discs), abs=1e-3)


def test_engine_directory_without_quality_model_needs_no_torch(tmp_path):
    shutil.copy(locate_model("dr-atto") / "config.json", tmp_path)
    (tmp_path / "engine.json").write_text("{}")
    script = f"""
import sys
import numpy as np
from hrvrl_fast.engines.phantom import draw_phantom
from hrvrl_fast.inference.quality import QualityGate

gate = QualityGate({str(tmp_path)!r}, "cuda")
noise = np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8)
phantom, noise = gate.submit([draw_phantom(1000, 128)[0], noise], gate.plan_job(2))()
assert not phantom.reason and noise.reason and "torch" not in sys.modules
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr


def test_only_an_engine_directory_has_its_own_quality_model(tmp_path):
    for directory in (tmp_path, tmp_path / "quality"):
        directory.mkdir(exist_ok=True)
        shutil.copy(locate_model("dr-atto") / "config.json", directory)
    assert locate_quality_model(tmp_path) == locate_model("quality-atto")
    (tmp_path / "engine.json").write_text("{}")
    assert locate_quality_model(tmp_path) == tmp_path / "quality"
    with pytest.raises(HrvrlError, match="not a quality model"):
        QualityGate(tmp_path)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("atrophy-refused/photos/atrophy.jpg", ""),
        ("glare-graded/photos/half_hidden.jpg", "glare hides the retina"),
        ("grey-graded/photos/colour.jpg", ""),
        ("grey-graded/photos/grey.jpg", "a grey or red-free photograph"),
        ("ultra-widefield/photos/wide.jpg", "an ultra-widefield photograph"),
    ],
)
def test_real_case(gate, real_data, name, expected):
    reason = assess_photo(gate, real_data / "cases" / name).reason
    assert reason.startswith(expected) and bool(reason) == bool(expected)


def test_at_most_one_real_photograph_in_a_hundred_is_refused(gate, real_data):
    paths = [*real_data.glob("idrid/grading/test/*"), *real_data.glob("av/*/test/images/*")]
    refused = {path.name: reason for path in paths if (reason := assess_photo(gate, path).reason)}
    assert len(refused) <= 0.01 * len(paths), refused
