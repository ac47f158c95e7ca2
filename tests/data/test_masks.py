import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hrvrl_fast.data.loading import load_framed, load_framings
from hrvrl_fast.data.masks import apply_frame_to_labels, find_av_pairs, paint_av, pair_masks, read_av, restore_labels
from hrvrl_fast.data.photos import find_photos
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.regions import ARTERY, UNKNOWN, VEIN
from tests.data.image_files import TO_STORED, save_oriented
from tests.data.test_photos import touch_files
from tools.synthetic import save_image, write_av_data

COLORS = {
    "rite": {1: (255, 0, 0), 2: (0, 0, 255), 3: (0, 255, 0), UNKNOWN: (255, 255, 255)},
    "rrwnet": {1: (255, 0, 255), 2: (0, 255, 255), 3: (255, 255, 255), UNKNOWN: (0, 0, 255)},
    "index": {1: 1, 2: 2, 3: 3},
    "lwnet": {1: 170, 2: 255, 3: 85},
}


def paint_labels(labels, convention):
    pixels = np.zeros((*labels.shape, 3), np.uint8)
    for label, color in COLORS[convention].items():
        pixels[labels == label] = color
    return pixels


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


@pytest.fixture(scope="module")
def labels(photo_and_mask):
    return (photo_and_mask[1] // 255) @ np.uint8([ARTERY, ARTERY | VEIN, VEIN])


@settings(max_examples=60)
@given(
    convention=st.sampled_from(list(COLORS)),
    form=st.sampled_from([("RGB", "png"), ("RGBA", "png"), ("RGB", "tif"), ("RGB", "bmp"), ("P", "png")]),
    seed=st.integers(0, 1000),
)
def test_a_mask_is_read_in_its_convention_and_refused_in_the_others(tmp_path_factory, convention, form, seed):
    values = [0] * 60 + [1, 2] * 5 + list(COLORS[convention])
    labels = np.random.default_rng(seed).choice(values, (40, 50)).astype(np.uint8)
    image = Image.fromarray(paint_labels(labels, convention))
    if form[0] == "P":
        image = Image.fromarray(labels)
        image.putpalette(paint_labels(np.arange(9), convention).tobytes())
    path = tmp_path_factory.getbasetemp() / f"mask.{form[1]}"
    image.convert(form[0]).save(path)
    assert np.array_equal(read_av(path, convention, labels.shape), labels)
    for other in COLORS.keys() - {convention, "index" if form[0] == "P" else ""}:  # its indices are the labels
        with pytest.raises(HrvrlError, match=f"mask.{form[1]}: .*--av-convention {convention}"):
            read_av(path, other)


def test_index_mask_may_be_grayscale_16_bit_or_paletted(labels, tmp_path):
    colored = Image.fromarray(labels)
    colored.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0])
    for image in (Image.fromarray(labels), Image.fromarray(labels.astype(np.uint16)), colored):
        image.save(tmp_path / "mask.png")
        assert np.array_equal(read_av(tmp_path / "mask.png", "index"), labels)


def test_smoothed_edges_and_stray_colors(labels, tmp_path):
    pixels = cv2.GaussianBlur(paint_labels(labels, "rite"), (3, 3), 0.5)
    pixels[0, :3] = (1, 1, 1), (40, 30, 20), (34, 34, 249)
    assert read_av(pixels)[0, :3].tolist() == [0, 0, VEIN]
    for source, min_dice in ((pixels, 0.97), (save_image(tmp_path / "mask.jpg", paint_labels(labels, "rite")), 0.8)):
        assert min(compute_dice(read_av(source) & bit > 0, labels & bit > 0) for bit in (ARTERY, VEIN)) > min_dice


@pytest.mark.parametrize("convention", COLORS)
def test_invalid_artery_vein_masks_are_refused(photo, labels, tmp_path, convention):
    Image.fromarray(labels > 0).save(tmp_path / "vessels.gif")
    (tmp_path / "cut.png").write_bytes(b"\x89PNG")
    white = np.where(labels[..., None] > 0, paint_labels(labels, "rite"), np.uint8(255))
    cases = [
        (tmp_path / "vessels.gif", "vessels.gif: a vessels-only mask"),
        ((labels > 0).view(np.uint8), "vessels-only"),
        (save_image(tmp_path / "photo.png", photo), "photo.png: not an artery/vein mask"),
        (photo // 3, "not an artery/vein mask"),
        (white, "not an artery/vein mask"),
        (tmp_path / "cut.png", "cut.png: not an image"),
        (paint_labels(labels[:100], convention), "made for 320 x 100 pixels, but its photograph is 320 x 280"),
    ]
    for source, cause in cases:
        with pytest.raises(HrvrlError, match=cause):
            read_av(source, convention, labels.shape)


def test_a_mask_may_be_empty_or_lack_arteries(labels):
    for retained in (labels * 0, labels & VEIN):
        assert np.array_equal(read_av(paint_labels(retained, "rite")), retained)


@pytest.mark.parametrize("orientation", TO_STORED)
@pytest.mark.parametrize("columns", [slice(None), slice(20, 300)], ids=["wide", "square"])
def test_a_mask_follows_its_photographs_exif_rotation(photo_and_mask, labels, tmp_path, orientation, columns):
    photo, mask, labels = (array[:, columns] for array in (*photo_and_mask, labels))
    path = save_oriented(tmp_path / "eye.jpg", photo, orientation)
    for source in (mask, TO_STORED[orientation](mask), save_oriented(tmp_path / "tagged.png", mask, orientation)):
        assert np.array_equal(read_av(source, shape=labels.shape, photo=path), labels)


def test_painting(labels):
    labels = np.where(np.arange(320) < 40, (labels > 0) * np.uint8(UNKNOWN), labels)
    assert np.array_equal(paint_av(labels), paint_labels(labels, "rite"))


@settings(max_examples=40)
@given(st.integers(24, 400), st.floats(0, np.pi), st.sampled_from([ARTERY, VEIN, ARTERY | VEIN, UNKNOWN]))
def test_one_pixel_vessel_stays_connected(photo, size, angle, label):
    frame = load_framed(photo, "disc", size).frame
    half_length = 100 * np.array([np.cos(angle), np.sin(angle)])
    ends = np.int32(np.add((160, 140), [-half_length, half_length])).tolist()
    framed = apply_frame_to_labels(cv2.line(np.zeros(frame.shape, np.uint8), *ends, label), frame)
    assert set(np.unique(framed)) == {0, label}
    assert cv2.connectedComponents(framed)[0] == 2
    assert 0.6 < np.count_nonzero(framed) / (200 / frame.step) < 2.5


def test_framed_labels_lie_on_the_vessels_at_their_width(photo, labels):
    pixels, frame = load_framed(photo, "disc", 224)
    framed = apply_frame_to_labels(labels, frame)
    assert np.count_nonzero(framed) * frame.step**2 == pytest.approx(np.count_nonzero(labels), rel=0.15)
    shifts = [(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1)]
    assert min(shifts, key=lambda shift: pixels[..., 1][np.roll(framed, shift, (0, 1)) > 0].mean()) == (0, 0)


def test_labels_from_artery_vein_and_vessel_probabilities(photo):
    frame = load_framed(photo, "disc", 32).frame
    rows = [(0.1, 0.2, 0.3), (0.9, 0.1, 0.9), (0.1, 0.6, 0.4), (0.7, 0.8, 0.9), (0.4, 0.3, 0.8), (0.2, 0.3, 0.8)]
    maps = np.float32(rows)[..., None, None] * np.ones((32, 32), np.float32)
    assert [restore_labels(planes, frame)[140, 160] for planes in maps] == [0, 1, 2, 3, 1, 2]


def test_labels_are_restored_to_the_photograph_and_to_another_frame(photo, labels):
    (_, frame), (_, other) = load_framings(photo, [("disc", 512), ("center", 128)])
    framed = apply_frame_to_labels(labels, frame)
    probabilities = np.float32([framed & ARTERY > 0, framed & VEIN > 0, framed > 0])
    probabilities[:, :20, :20] = 1  # outside the fundus
    for bit in (ARTERY, VEIN):
        assert compute_dice(restore_labels(probabilities, frame) & bit > 0, labels & bit > 0) > 0.97
        assert (
            compute_dice(
                restore_labels(probabilities, frame, other) & bit > 0, apply_frame_to_labels(labels, other) & bit > 0
            )
            > 0.9
        )


def pair_file_names(directory, photos, masks):
    touch_files(directory / "photos", *photos)
    touch_files(directory / "masks", *masks)
    actual = pair_masks(find_photos([directory / "photos"]), directory / "masks")
    return [path and path.relative_to(directory / "masks").as_posix() for path in actual]


@pytest.mark.parametrize(
    ("photos", "masks", "others"),
    [
        (["01_dr.JPG", "01_g.jpg"], ["01_dr_AVmanual.png", "01_G.tif"], ["._01_g.png"]),
        (["1.jpg", "10.jpg", "1_b.jpg"], ["1_av.png", "10_av.png", "1_b_av.png"], []),
        (["a.v1.jpg", "a.v2.jpg"], ["a.v1.png", "a.v2.jpg.png"], ["a.v1_overlay.png"]),
        (["caf\u00e9.jpg"], ["cafe\u0301.png"], []),
        (["eye.jpg", "eye.png"], ["eye_jpg.png", "eye_png.png"], []),
        (["eye.jpg", "eye.png"], ["eye.png", "eye.png"], []),
        (["a/eye.jpg", "b/eye.jpg", "b/lone.jpg"], ["a/eye.png", "b/eye.png", "lone.png"], []),
        (["eye.jpg"], [None], ["eye_2.png", "eye_left.png", "eyes.png"]),
        (["a/eye.jpg", "c/x.jpg"], [None, "c/x.png"], ["c/eye.png"]),
    ],
)
def test_pairing(tmp_path, photos, masks, others):
    assert pair_file_names(tmp_path, photos, [*filter(None, masks), *others]) == masks


def test_ambiguous_pairs_are_named(tmp_path):
    with pytest.raises(HrvrlError, match=r"eye_first\.png and .*eye_second\.png"):
        pair_file_names(tmp_path / "two", ["eye.jpg"], ["eye_first.png", "eye_second.png"])
    with pytest.raises(HrvrlError, match=r"fits both a/eye\.jpg and b/eye\.jpg"):
        pair_file_names(tmp_path / "one", ["a/eye.jpg", "b/eye.jpg"], ["eye.png"])


def test_av_directories(tmp_path):
    directory = write_av_data(tmp_path / "training", 2, width=128, height=128)
    names = ["eye_000.png", "eye_001.png"]
    assert find_av_pairs([directory, directory]) == [
        (directory / "images" / name, directory / "av" / name) for name in names
    ]
    with pytest.raises(HrvrlError, match=r"did you mean .*training"):
        find_av_pairs([tmp_path])
    (directory / "av" / names[1]).unlink()
    with pytest.raises(HrvrlError, match=r"eye_001\.png: has no mask"):
        find_av_pairs([directory])


def test_real_masks(real_data):
    assert len(find_av_pairs(sorted(real_data.glob("av/*/*")))) == 96
    counts = np.bincount(read_av(real_data / "forms/masks/11_h_AVmanual.png").ravel())
    assert counts[1:4] == pytest.approx([345056, 363068, 56636], rel=0.01)  # its pixels of pure red, blue and green
    with pytest.raises(HrvrlError, match="vessels-only"):
        read_av(real_data / "forms/masks/01_manual1.gif")
