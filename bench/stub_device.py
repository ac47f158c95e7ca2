"""Engines that do the host's part of a GPU job, and none of the device's: no PyTorch operator, and no network."""

import threading

import numpy as np
import torch

from hrvrl_fast.data.loading import load_framed
from hrvrl_fast.data.masks import apply_frame_to_labels, read_av
from hrvrl_fast.engines import Engine, Scores, SegmenterEngine
from hrvrl_fast.engines.pytorch.device_pixels import CropStore, resample_pending
from hrvrl_fast.regions import compute_region_bits
from hrvrl_fast.spec import STRIDE, ModelSpec, locate_model
from tools.synthetic import draw_fundus

PHOTO, MASK = draw_fundus(0, 1072, 712)
FRAMED = load_framed(PHOTO, "disc", 512)


class StubCropStore(CropStore):
    """Copies each crop into a recycled buffer, as an upload does, and tabulates its filters."""

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self._square, self._thread_state = torch.from_numpy(FRAMED.pixels), threading.local()

    def _start_upload(self, pixels):
        if len(getattr(self._thread_state, "buffer", ())) < pixels.size:
            self._thread_state.buffer = np.ones(2 * pixels.size, np.uint8)
        np.copyto(self._thread_state.buffer[: pixels.size].reshape(pixels.shape), pixels)
        return self._square

    def _resample_crops(self, tensors, layouts):
        for index in range(len(layouts[0].frames)):
            np.array([layout.get_filters(index) for layout in layouts], np.float64)
            np.array([layout.frames[index][0].get_axes() for layout in layouts], np.float64)
        return [tensors] * len(layouts[0].frames)


class StubDevice:
    def __init__(self, model, *_):
        self.spec, self.upload_crop = ModelSpec.read(locate_model(model)), StubCropStore().upload_crop


class StubEngine(StubDevice, Engine):
    """With one subset the first class wins, so the gate accepts. The last class wins in an explanation."""

    batch_size = 128

    def __init__(self, model, *_):
        super().__init__(model)
        class_count, side = len(self.spec.classifier.classes), self.input_size // STRIDE
        shapes = (class_count,), (self.spec.embedding_size,), (class_count, side, side)
        random = np.random.default_rng(0)
        self._outputs = [random.standard_normal((128, 7, *shape), np.float32) for shape in shapes]
        self._outputs[0][:, 0, 0] = self._outputs[0][:, -1, -1] = 20

    def submit(self, photos, regions, subsets, plan):
        resample_pending(photos)
        return lambda: Scores(*(output[: len(photos), : len(subsets)].copy() for output in self._outputs))

    run = describe = None


class StubSegmenter(StubDevice, SegmenterEngine):
    batch_size = 18

    def __init__(self, model, *_):
        super().__init__(model)
        self._bits = compute_region_bits(apply_frame_to_labels(read_av(MASK), FRAMED.frame))

    def submit_regions(self, photos, size, plan):
        resample_pending(photos)
        return self._bits[None].repeat(len(photos), 0)

    run = None
