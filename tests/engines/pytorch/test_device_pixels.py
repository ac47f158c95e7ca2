"""Resampling on the device, run on the CPU, against the host's resampling by Pillow."""

import pickle
from unittest import mock

import cv2
import numpy as np
import pytest
import torch

from hrvrl_fast.data.loading import load_framings
from hrvrl_fast.engines import open_engine, open_segmenter
from hrvrl_fast.engines.pytorch import device_pixels, resampling
from hrvrl_fast.engines.pytorch.device_pixels import CropStore, DevicePixels, resample_pending
from hrvrl_fast.runtime.plan import JobSize
from hrvrl_fast.runtime.threads import map_parallel
from tools.fake_cuda import install_fake_cuda
from tools.synthetic import draw_fundus

needs_fake_cuda = pytest.mark.skipif(torch.cuda.is_available() or not torch.version.cuda, reason="needs CUDA, no GPU")


@pytest.fixture(scope="module")
def photos():
    """Whole, clipped, on white, without a rim, and smaller than the squares."""
    photo = draw_fundus(0, 420, 380, 3)[0]
    on_white = np.where(photo.any(2, keepdims=True), photo, np.uint8(255))
    noise = np.random.default_rng(0).integers(0, 256, (201, 333, 3), np.uint8)
    return [photo, photo[41:-30, 3:], np.pad(on_white, [(9, 0), (70, 99), (0, 0)], "edge"), noise, photo[::4, ::4]]


@pytest.fixture
def store():
    return CropStore(torch.device("cpu"))


def load_squares(photos, framings, store=None):
    """Return a list of squares for each framing."""
    loaded = [load_framings(photo, framings, False, upload_crop=store and store.upload_crop) for photo in photos]
    return [[framed.pixels for framed in column] for column in zip(*loaded, strict=True)]


def compute_errors(photos, framings, store):
    actual = load_squares(photos, framings, store)
    assert all(isinstance(square, DevicePixels) for square in actual[0])
    resample_pending(actual[0])
    return [np.array(lazy, int) - host for lazy, host in zip(actual, load_squares(photos, framings), strict=True)]


@pytest.mark.parametrize("framings", [[("disc", 128), ("disc", 192)], [("center", 96), ("pad", 112), ("disc", 128)]])
@pytest.mark.parametrize("max_chunk_pixels", [2**25, 400_000])
def test_squares_differ_from_the_hosts_only_by_rare_rounding(photos, store, framings, max_chunk_pixels, monkeypatch):
    monkeypatch.setattr(resampling.resample_crops, "__defaults__", (max_chunk_pixels,))
    for errors in compute_errors(photos, framings, store):
        assert np.abs(errors).max() <= 1 and np.mean(errors != 0) < 1e-3


def test_square_of_a_coarser_raster_lacks_only_the_rounding_of_its_block_means(photos, store):
    _, errors = compute_errors(photos, [("disc", 128), ("disc", 32)], store)
    assert np.abs(errors).max() <= 1 and abs(errors.mean()) < 0.01


def test_real_photographs_in_every_orientation(real_data, store):
    data = (real_data / "full-size" / "11_h.jpg").read_bytes()
    exif = b"\xff\xe1\0\x22Exif\0\0MM\0*\0\0\0\x08\0\1\x01\x12\0\3\0\0\0\1\0%c\0\0\0\0\0\0"
    photos = [real_data / "full-size" / "IDRiD_001.jpg", *(data[:2] + exif % turn + data[2:] for turn in (3, 6))]
    fine, coarse = compute_errors(photos, [("disc", 512), ("disc", 128)], store)
    assert np.abs(fine).max() <= 1 and np.mean(fine != 0) < 1e-3
    assert np.abs(coarse).max() <= 1 and abs(coarse.mean()) < 0.01


def test_square_does_not_depend_on_its_batch(photos, store):
    ((alone,),), (batch,) = (load_squares(part, [("disc", 128)], store) for part in (photos[1:2], photos))
    resample_pending(batch)
    assert np.array_equal(alone, batch[1])


def test_large_crop_is_resampled_on_the_host(photos, store):
    ((square,),) = load_squares([cv2.resize(photos[0], (2600, 2400))], [("center", 64)], store)
    assert isinstance(square, np.ndarray)


def test_engines_take_lazy_squares_among_arrays(photos, store, classifier_model, segmenter_model):
    engine, segmenter = open_engine(classifier_model, "cpu", "fp32"), open_segmenter(segmenter_model, "cpu")
    framings = [("disc", engine.input_size), ("disc", segmenter.input_size)]
    lazy, host = load_squares(photos[:2], framings, store), load_squares(photos[:2], framings)
    scores = engine.submit([*lazy[0], host[0][0]], None, (7,), engine.plan_job(JobSize(3)))()
    assert all(square.array is None and square.crop is None for square in lazy[0] + lazy[1])
    np.testing.assert_allclose(scores.logits, engine.run(np.stack([*host[0], host[0][0]])).logits, atol=1e-3)
    np.testing.assert_allclose(segmenter.run(lazy[1][:1]), segmenter.run(np.stack(lazy[1][:1])), atol=1e-6)


def test_squares_that_stay_in_use_leave_the_device_and_keep_their_values(photos, store, monkeypatch):
    monkeypatch.setattr(device_pixels, "MAX_RESIDENT_PHOTO_COUNT", 1)
    (expected,), (squares,) = (load_squares(photos, [("disc", 128)], each) for each in (None, store))
    for square in squares:
        resample_pending([square])
    assert [square.tensor is None for square in squares] == [True, True, True, False, False]
    store.evict_squares()
    assert all(square.tensor is None for square in squares)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(squares)), expected, atol=1)


def test_running_out_of_memory_resamples_one_crop_at_a_time(photos, store, monkeypatch):
    sum_rows = resampling._sum_rows

    def sum_rows_with_memory_limit(images, *arguments):
        if len(images) > 1:
            raise torch.OutOfMemoryError
        return sum_rows(images, *arguments)

    monkeypatch.setattr(resampling, "_sum_rows", sum_rows_with_memory_limit)
    assert np.abs(compute_errors(photos, [("disc", 128)], store)).max() <= 1


@needs_fake_cuda
def test_cuda_path_neither_waits_nor_downloads_until_a_square_is_read(photos):
    with install_fake_cuda() as device:
        store = CropStore(torch.device("cuda:0"))
        loaded = map_parallel(lambda photo: load_squares([photo], [("disc", 128), ("pad", 64)], store), photos)
        squares = [disc for (disc,), _ in loaded]
        resample_pending(squares)
        batch = device_pixels.gather_pixels([*squares, np.zeros((128, 128, 3), np.uint8)], store.device)
        assert (batch.shape, batch.dtype, batch.device) == ((6, 128, 128, 3), torch.uint8, store.device)
        assert device.sync_count == device.download_bytes == device.blocking_upload_count == 0
        assert np.asarray(squares[0]).nbytes == device.download_bytes == 128 * 128 * 3


def test_failed_upload_leaves_the_resampling_to_the_host(photos, store):
    with mock.patch.object(torch, "empty", side_effect=RuntimeError("CUDA error: out of memory")):
        ((square,),) = load_squares(photos[:1], [("disc", 64)], store)
    assert isinstance(square, np.ndarray)


@needs_fake_cuda
@pytest.mark.parametrize(("precision", "expected"), [("auto", True), ("fp16", True), ("fp32", False)])
def test_gpu_resamples_unless_fp32_is_requested(classifier_model, precision, expected):
    with install_fake_cuda():
        assert bool(open_engine(classifier_model, "cuda", precision).upload_crop) == expected
