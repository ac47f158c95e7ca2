"""Indexing instances and rendering their views, against plain NumPy, PNG + PIL + timm, and OpenCV.

A peer runs in one forked process per Numba thread, so the GIL does not limit it. It writes to shared memory, and its
peak memory is not measured.
"""

import mmap
import multiprocessing
from contextlib import ExitStack

import cv2
import numba
import numpy as np
import pytest
import torch
from PIL import Image
from timm.data.transforms import RandomResizedCropAndInterpolation
from torchvision import transforms

from bench.harness import Benchmark
from hrvrl_fast.data.masks import find_av_pairs
from hrvrl_fast.regions import ARTERY, UNKNOWN, VEIN, compute_region_bits
from hrvrl_fast.sampling.atlas import Atlas
from hrvrl_fast.sampling.augment import PAPER
from hrvrl_fast.sampling.batches import ContrastiveBatches, SegmentationBatches
from hrvrl_fast.sampling.index import draw_index
from tests.sampling.reference import draw_reference_index, prepare_photos, unpack_atlas
from tools.synthetic import write_av_data

PHOTO_COUNT, COPY_COUNT, BATCH_SIZE, PATCH_COUNT, SIZE = 45, 6, 128, 20, 256
JOBS = {}


def run_job(name, worker, workers):
    JOBS[name](slice(worker, None, workers))


def set_single_thread():
    torch.set_num_threads(1)


@pytest.fixture
def parallelize_job():
    """Return a function that turns `job(slice)` into a call that runs all slices in a process pool."""
    workers, threads = numba.get_num_threads(), cv2.getNumThreads()
    cv2.setNumThreads(1)
    with ExitStack() as stack:

        def start_pool(job):
            JOBS[job.__name__] = job
            pool = stack.enter_context(multiprocessing.get_context("fork").Pool(workers, set_single_thread))
            return lambda: pool.starmap(run_job, [(job.__name__, worker, workers) for worker in range(workers)])

        yield start_pool
    JOBS.clear()
    cv2.setNumThreads(threads)


def allocate_shared(dtype, *shape):
    return np.frombuffer(mmap.mmap(-1, int(np.prod(shape)) * np.dtype(dtype).itemsize), dtype).reshape(shape)


@pytest.fixture(scope="module")
def atlas(tmp_path_factory):
    return Atlas.build(find_av_pairs([write_av_data(tmp_path_factory.mktemp("av"), PHOTO_COUNT)]))


@pytest.fixture(scope="module")
def planes(atlas):
    """The peers' in-memory inputs: photographs, labels and region bits."""
    photos, labels = unpack_atlas(atlas)
    return photos, labels, np.stack([compute_region_bits(plane) for plane in labels])


def crop_subset(planes, photo, left, top, width, height, subset):
    photos, _, regions = planes
    window = photo, slice(top, top + height), slice(left, left + width)
    return photos[window] if subset == 7 else cv2.copyTo(photos[window], regions[window] & subset)


def flip_image(image, flip_x, flip_y, out=None):
    return cv2.flip(image, -1 if flip_x and flip_y else int(flip_x), out) if flip_x or flip_y else image


def test_index(run_benchmark, atlas, parallelize_job):
    """Repeat the photographs to reach about the paper's 267. Indexing reads no pixels, so they are not copied."""
    prepared, summary = prepare_photos(atlas) * COPY_COUNT, np.tile(atlas.summary, COPY_COUNT)
    atlas = Atlas(
        np.broadcast_to(atlas.pixels[0], (len(prepared), atlas.width, atlas.width)),
        np.concatenate([atlas.vessels] * COPY_COUNT),
        np.concatenate([atlas.skeleton] * COPY_COUNT),
        summary,
        summary["points"].cumsum() - summary["points"],
    )

    def index_with_numpy(rows):
        draw_reference_index(prepared[rows], 0)

    ours, peers = {"Numba": lambda: draw_index(atlas, 0)}, {"plain NumPy": parallelize_job(index_with_numpy)}
    run_benchmark(Benchmark("Index a photograph's instances", ours, peers, len(atlas), {"plain NumPy": 50}, rounds=9))


def test_views(run_benchmark, atlas, planes, parallelize_job, tmp_path):
    batches, out = ContrastiveBatches(atlas, BATCH_SIZE, 0), allocate_shared(np.uint8, 4, BATCH_SIZE, SIZE, SIZE, 3)
    files = []
    for (kind, i), (photo, left, top, side, subset) in zip(
        np.ndindex(2, BATCH_SIZE), batches.select_instances(0).ravel().tolist(), strict=True
    ):
        files.append((kind, i, tmp_path / f"{kind}-{i}.png"))
        Image.fromarray(crop_subset(planes, photo, left, top, side, side, subset)).save(files[-1][2])
    steps = [
        RandomResizedCropAndInterpolation(SIZE),
        transforms.RandomHorizontalFlip(),
        transforms.RandomVerticalFlip(),
    ]
    transform = transforms.Compose([*steps, transforms.RandomGrayscale(0.2)])

    def render_with_timm(rows):
        """Decode once for both views, and skip the conversion to float."""
        for kind, i, path in files[rows]:
            image = Image.open(path).convert("RGB")
            for view in range(2):
                out[2 * kind + view, i] = transform(image)

    fields = ["photo", "left", "top", "width", "height", "subset", "flip_x", "flip_y", "saturation"]
    views = list(zip(batches.draw_views(0).ravel()[fields].tolist(), out.reshape(-1, SIZE, SIZE, 3), strict=True))

    def render_with_opencv(rows):
        """Reuse our random parameters. Flip and desaturate the crop before resizing, without antialiasing."""
        for (*crop, flip_x, flip_y, saturation), target in views[rows]:
            image = flip_image(crop_subset(planes, *crop), flip_x, flip_y)
            if saturation:
                cv2.resize(image, (SIZE, SIZE), target)
            else:
                gray = cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), (SIZE, SIZE))
                cv2.cvtColor(gray, cv2.COLOR_GRAY2RGB, target)

    render_with_opencv(slice(None))
    assert np.abs(batches.batch(0)[:, :8] - out[:, :8].astype(int)).mean() < 0.5
    peers = {
        "PNG + PIL + timm": parallelize_job(render_with_timm),
        "OpenCV from memory": parallelize_job(render_with_opencv),
    }
    ours, targets = {"Numba": lambda: batches.batch(0, out)}, dict(zip(peers, (6, 1), strict=True))
    run_benchmark(Benchmark("Render an augmented 256 px view", ours, peers, 4 * BATCH_SIZE, targets, rounds=15))


def test_segmentation_batch(run_benchmark, atlas, planes, parallelize_job):
    batches = SegmentationBatches(atlas, PATCH_COUNT, 0, context=False, augmentation=PAPER)
    patches, labels = (
        allocate_shared(np.uint8, PATCH_COUNT, SIZE, SIZE, 3),
        allocate_shared(np.uint8, PATCH_COUNT, SIZE, SIZE),
    )
    distance = allocate_shared(np.float32, PATCH_COUNT, 3, SIZE // 2, SIZE // 2)
    crops = batches._draw_crops(np.random.default_rng(0))[
        ["photo", "left", "top", "width", "height", "subset"]
    ].tolist()

    def render_with_opencv(rows):
        for i, (photo, left, top, width, height, subset) in list(enumerate(crops))[rows]:
            flips = i & 1, i & 2
            cv2.resize(flip_image(crop_subset(planes, *crops[i]), *flips), (SIZE, SIZE), patches[i])
            visible_labels = planes[1][photo, top : top + height, left : left + width] & (subset & 3 | UNKNOWN)
            cv2.resize(flip_image(visible_labels, *flips), (SIZE, SIZE), labels[i], interpolation=cv2.INTER_NEAREST)
            for plane, bits in zip(distance[i], (ARTERY, VEIN, 255), strict=True):
                full = cv2.distanceTransform(labels[i] & bits, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
                half = cv2.resize(full, plane.shape, interpolation=cv2.INTER_AREA)
                np.divide(half, max(half.max(), 1), out=plane)

    default = SegmentationBatches(atlas, PATCH_COUNT, 0, context=False)
    ours = {"Numba": lambda: batches.batch(0), "Numba, default augmentation": lambda: default.batch(0)}
    peers = {"OpenCV from memory": parallelize_job(render_with_opencv)}
    run_benchmark(Benchmark("Render a segmentation patch and targets", ours, peers, PATCH_COUNT, rounds=15))
