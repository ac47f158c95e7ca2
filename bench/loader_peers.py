"""Stock pipelines from JPEG files to probabilities on a GPU, each feeding the compiled 16-bit model."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.io import decode_jpeg, read_file
from torchvision.transforms import InterpolationMode, v2

from bench import peers
from bench.harness import DEVICE
from hrvrl_fast.spec import MEAN, STD

BATCH_SIZE, MAX_WORKER_COUNT = 64, 16
LOADER_BATCH_SIZE = 8  # smaller than the model's, so that a short job occupies every worker


def _resize_and_crop(image, side: int):
    return v2.functional.center_crop(v2.functional.resize(image, [side], InterpolationMode.BICUBIC), [side])


@dataclass
class JpegDataset:
    """With `draft`, libjpeg decodes at the smallest scale that still covers `side`."""

    paths: list[Path]
    side: int
    draft: bool

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        with Image.open(self.paths[index]) as image:
            if self.draft:
                image.draft("RGB", (self.side, self.side))
            return v2.functional.pil_to_tensor(_resize_and_crop(image.convert("RGB"), self.side))


def create_predict_calls(model: nn.Module, paths: list[Path], side: int, compiling: bool) -> dict[str, Callable]:
    """Return a call for each way of loading. `len(paths)` must be a multiple of 64 if `compiling`."""
    network = peers.copy_in_native_dtype(model)
    network = peers.compile_model(network, freezing=True) if compiling else network

    @torch.no_grad()
    def predict_batches(batches: Iterable[Tensor]) -> Tensor:
        pending, outputs = [], []
        for batch in batches:
            pending.append(batch.to(DEVICE, non_blocking=True))
            if sum(map(len, pending)) == min(BATCH_SIZE, len(paths)):
                x = v2.functional.normalize(torch.cat(pending) / 255, MEAN, STD)
                outputs.append(network(x.to(peers.DTYPE, memory_format=torch.channels_last)).softmax(1))
                pending.clear()
        return torch.cat(outputs).cpu()

    def create_loader_call(draft: bool) -> Callable[[], Tensor]:
        worker_count = min(MAX_WORKER_COUNT, os.cpu_count() or 1) if DEVICE == "cuda" else 0
        options = {"pin_memory": True, "persistent_workers": True, "multiprocessing_context": "fork"}
        dataset = JpegDataset(paths, side, draft)
        loader = DataLoader(dataset, LOADER_BATCH_SIZE, num_workers=worker_count, **options if worker_count else {})
        return lambda: predict_batches(loader)

    def decode_on_device() -> Iterator[Tensor]:
        for start in range(0, len(paths), LOADER_BATCH_SIZE):
            files = [read_file(str(path)) for path in paths[start : start + LOADER_BATCH_SIZE]]
            yield torch.stack([_resize_and_crop(image, side) for image in decode_jpeg(files, device=DEVICE)])

    return {
        "DataLoader": create_loader_call(draft=False),
        "DataLoader, reduced-scale decoding": create_loader_call(draft=True),
        "torchvision nvJPEG": lambda: predict_batches(decode_on_device()),
    }
