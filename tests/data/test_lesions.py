import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from hrvrl_fast.data.lesions import LesionDirectory
from hrvrl_fast.data.photos import PhotoFile, find_photos
from hrvrl_fast.errors import HrvrlError
from tools.synthetic import save_image

SHAPE = (280, 320)
SPOT = np.pad(np.ones((20, 30), bool), ((100, 160), (50, 240)))


@pytest.fixture
def lesion_case(tmp_path, photo):
    """A photograph, and an empty directory for its annotations."""
    (tmp_path / "masks").mkdir()
    return PhotoFile(save_image(tmp_path / "photos/eye.jpg", photo), "eye.jpg"), tmp_path / "masks"


def write_labelme(directory, *shapes, height=280):
    items = [
        {"label": format_name, "shape_type": format_name, "points": points, **rest}
        for format_name, points, rest in shapes
    ]
    (directory / "eye.json").write_text(json.dumps({"shapes": items, "imageHeight": height, "imageWidth": 320}))


def test_all_mask_formats_and_a_missing_mask(lesion_case, photo):
    file, directory = lesion_case
    palette = Image.fromarray(SPOT.view(np.uint8))
    palette.putpalette([0, 0, 0, 128, 0, 0])
    Image.fromarray(SPOT).save(directory / "eye_MA.png")
    palette.save(directory / "eye_HE.tif")
    Image.fromarray(SPOT[..., None] * np.uint8([255, 0, 0])).convert("RGBA").save(directory / "eye_EX.tif")
    save_image(directory / "Drusen" / "eye.png", SPOT[..., None] * np.uint8([1, 1, 1]))
    Image.fromarray(SPOT).save(directory / "eye_OD.png")  # IDRiD's optic disc is no lesion
    healthy = PhotoFile(save_image(file.path.with_name("healthy.jpg"), photo), "healthy.jpg")
    lesions = LesionDirectory(directory, [file, healthy])
    masks = lesions.read_masks(file, SHAPE)
    assert list(masks) == ["drusen", "haemorrhages", "hard exudates", "microaneurysms"]
    assert all(np.array_equal(mask, SPOT) for mask in masks.values())
    assert (lesions.read_masks(healthy, SHAPE), lesions.read_shapes(healthy, SHAPE)) == ({}, [])


def test_labelme_shapes(lesion_case):
    file, directory = lesion_case
    patch = io.BytesIO()
    Image.fromarray(np.ones((20, 30), np.uint8)).save(patch, "PNG")
    write_labelme(
        directory,
        ("rectangle", [[79, 119], [50, 100]], {}),
        ("polygon", [[50, 100], [79, 100], [79, 119], [50, 119]], {}),
        ("mask", [[50, 100], [79, 119]], {"mask": base64.b64encode(patch.getvalue()).decode()}),
        ("circle", [[0, 140], [30, 180]], {}),
        ("point", [[200, 200]], {}),
        ("linestrip", [[100, 50], [200, 50]], {}),
        ("point", [[100, 200]], {}),
    )
    lesions = LesionDirectory(directory, [file])
    masks = [mask for _, mask in lesions.read_shapes(file, SHAPE)]
    assert all(np.array_equal(mask, SPOT) for mask in masks[:3])
    assert [mask.sum() for mask in masks[3:6]] == pytest.approx([np.pi * 50**2 / 2, np.pi * 5.5**2, 1000], rel=0.06)
    assert np.array_equal(lesions.read_masks(file, SHAPE)["point"], masks[4] | masks[6])


def test_invalid_annotation_error_names_the_file(lesion_case, photo):
    file, directory = lesion_case

    def assert_refused(cause):
        with pytest.raises(HrvrlError, match=cause):
            LesionDirectory(directory, [file]).read_masks(file, SHAPE)

    assert_refused("no mask or LabelMe file")
    write_labelme(directory, height=140)
    assert_refused("eye.json: made for 320 x 140")
    write_labelme(directory, ("star", [[1, 1]], {}))
    assert_refused("eye.json: not a LabelMe file.*star")
    Image.fromarray(SPOT[1:]).save(directory / "eye_MA.png")
    assert_refused("eye_MA.png: made for 320 x 279")
    for pixels in (photo, ~SPOT):
        Image.fromarray(pixels).save(directory / "eye_MA.png")
        assert_refused("eye_MA.png: not a lesion mask")


def test_labelme_file_in_another_encoding_is_named(lesion_case):
    file, directory = lesion_case
    document = {"shapes": [{"label": "出血", "shape_type": "point", "points": [[9, 9]]}]}
    (directory / "eye.json").write_text(json.dumps(document, ensure_ascii=False), encoding="gbk")
    with pytest.raises(HrvrlError, match=r"eye\.json: is not UTF-8"):
        LesionDirectory(directory, [file]).read_masks(file, SHAPE)


def test_real_lesions(real_data):
    photos = find_photos([real_data / "idrid/lesions/images"])
    assert len(LesionDirectory(real_data / "idrid/lesions/masks", photos).read_masks(photos[2], (712, 1072))) == 4
    last = LesionDirectory(real_data / "forms/masks", photos[-1:])
    areas = {name: mask.sum() for name, mask in last.read_masks(photos[-1], (2848, 4288)).items()}
    assert areas == {"hard exudates": 312918, "microaneurysms": 12327}
