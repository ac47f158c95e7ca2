import io
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from hrvrl_fast.data.decoding import detach_source, is_single_source, read_pixels
from hrvrl_fast.data.loading import load_framed
from hrvrl_fast.data.masks import read_av
from hrvrl_fast.errors import HrvrlError, UnreadableError
from tests.data.image_files import TO_STORED, create_dicom, encode_image, save_dicom, save_oriented
from tools.synthetic import save_image


@pytest.mark.parametrize("name", ["eye.jpg", "eye.png", "eye.tif", "eye.webp", "16-bit.png", "eye.dcm"])
def test_every_source_type_gives_the_result_of_the_path(photo, tmp_path, name):
    path = tmp_path / name
    if name == "eye.dcm":
        save_dicom(path, create_dicom(photo))
    elif name == "16-bit.png":
        save_image(path, photo * np.uint16(16))
    else:
        save_oriented(path, photo, 6)
    data, expected, written = path.read_bytes(), load_framed(path, "disc", 64), io.BytesIO()
    written.write(data)  # its position is at the end
    with path.open("rb") as file:
        sources = [data, bytearray(data), memoryview(data), file, written, SimpleNamespace(read=lambda: data)]
        sources += [] if name == "eye.dcm" else [Image.open(io.BytesIO(data))]
        for source in sources:
            assert is_single_source(source)
            actual = load_framed(source, "disc", 64)
            assert actual.frame == expected.frame and np.array_equal(actual.pixels, expected.pixels)


def test_unloaded_pil_jpeg_is_decoded_at_reduced_size_like_its_path(large_photo, tmp_path):
    path = save_image(tmp_path / "eye.jpg", large_photo)
    with Image.open(path) as image:
        assert np.array_equal(load_framed(image, "disc", 512).pixels, load_framed(path, "disc", 512).pixels)
        assert np.asarray(image).shape == large_photo.shape  # the caller can still load it


@pytest.mark.parametrize("name", ["eye.jpg", "eye.png", "eye.tif"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_loaded_pil_image_is_oriented_once(photo, tmp_path, name, orientation):
    path = save_oriented(tmp_path / name, photo, orientation)
    with Image.open(path) as image:
        image.load()
        for source in image, image.convert("RGBA"):
            assert np.array_equal(read_pixels(source), read_pixels(path))


def test_modified_pil_image_gives_its_current_pixels(photo):
    image = Image.open(io.BytesIO(encode_image(photo, "PNG")))
    image.paste((1, 2, 3), (0, 0, 5, 5))
    assert read_pixels(image)[0, 0].tolist() == [1, 2, 3]
    assert np.array_equal(read_pixels(Image.fromarray(photo[..., 1] * np.uint16(16)))[..., 0], photo[..., 1])


def test_pil_image_with_several_pages_needs_a_selected_page(photo):
    data = encode_image(photo, "TIFF", save_all=True, append_images=[Image.fromarray(photo[::-1])])
    image = Image.open(io.BytesIO(data))
    for _ in range(2):  # before and after loading
        with pytest.raises(HrvrlError, match="several pages"):
            read_pixels(image)
        assert np.array_equal(read_pixels(image.copy()), photo)
    image.seek(1)
    assert np.array_equal(read_pixels(image), photo[::-1])


def test_snapshot_survives_closing_and_overwriting(photo, tmp_path):
    path = save_image(tmp_path / "eye.png", photo)
    array, buffer, loaded = photo.copy(), bytearray(path.read_bytes()), Image.fromarray(photo)
    with path.open("rb") as file, Image.open(path) as image:
        snapshots = [detach_source(source) for source in (array, buffer, memoryview(buffer), file, image, loaded)]
    array[:], buffer[:] = 0, bytes(len(buffer))
    loaded.close()
    assert all(np.array_equal(read_pixels(snapshot), photo) for snapshot in snapshots * 2)


def test_invalid_source_fails_only_when_opened(photo, tmp_path):
    path = save_image(tmp_path / "eye.png", photo)
    with path.open("rb") as closed_file, Image.open(path) as closed_image:
        pass
    cases = (closed_file, "closed"), (closed_image, "closed"), (io.StringIO("a"), '"rb"'), (b"", "empty"), (7, "int")
    for source, reason in cases:
        snapshot = detach_source(source)
        with pytest.raises(UnreadableError, match=reason):
            read_pixels(snapshot)


def test_collections_are_not_single_sources(photo):
    assert is_single_source(photo) and is_single_source("eye.jpg")
    assert not any(map(is_single_source, ([photo], photo[None], np.array(["a.jpg"]), iter([b"a"]))))


def test_mask_follows_the_orientation_of_a_photograph_in_bytes(photo_and_mask, tmp_path):
    photo, mask = photo_and_mask
    data = save_oriented(tmp_path / "eye.jpg", photo, 6).read_bytes()
    assert np.array_equal(read_av(encode_image(TO_STORED[6](mask), "PNG"), photo=data), read_av(mask))
