"""A classifier with the `mlp` head in NumPy, on the host. It is slow, and needs no runtime.

It runs the bundled quality model for an engine directory of format 1, which has none and whose host may lack PyTorch.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file
from scipy.special import ndtr

from hrvrl_fast.engines.base import Engine, Scores
from hrvrl_fast.regions import WHOLE
from hrvrl_fast.runtime.plan import ExecutionPlan
from hrvrl_fast.spec import DEPTHS, NORM_EPS, PIXEL_SCALE, PIXEL_SHIFT, WEIGHTS_FILE, ModelSpec

BATCH_NORM_EPS = 1e-5  # PyTorch's default


class NumpyEngine(Engine):
    """Computes the logits and embeddings of whole photographs for the model in `directory`. Its maps are empty."""

    device_name = "cpu"

    def __init__(self, directory: Path) -> None:
        self.spec, self.precision = ModelSpec.read(directory), "fp32"
        self._weights = {name: array.astype(np.float32) for name, array in load_file(directory / WEIGHTS_FILE).items()}

    def run(
        self,
        photos: np.ndarray,
        regions: np.ndarray | None = None,
        subsets: Sequence[int] = (WHOLE,),
        plan: ExecutionPlan | None = None,
    ) -> Scores:
        assert tuple(subsets) == (WHOLE,)
        embedding = np.stack([self._encode_photo(photo).mean((0, 1)) for photo in photos])[:, None]
        x = self._apply_linear(self._apply_layer_norm(embedding, "head.norm"), "head.hidden")
        mean, variance = (self._weights[f"head.batch_norm.running_{name}"] for name in ("mean", "var"))
        x = self._apply_scale((x - mean) / np.sqrt(variance + BATCH_NORM_EPS), "head.batch_norm")
        logits = self._apply_linear(x * ndtr(x), "head.out")
        return Scores(logits, embedding, np.empty((*logits.shape, 0, 0), np.float32))

    def describe(self) -> str:
        return "cpu, fp32, NumPy"

    def _encode_photo(self, photo: np.ndarray) -> np.ndarray:
        x = (photo * PIXEL_SCALE + PIXEL_SHIFT).astype(np.float32)
        x = self._apply_layer_norm(self._convolve_patches(x, "encoder.stem.conv"), "encoder.stem.norm")
        for stage_index, depth in enumerate(DEPTHS[self.spec.size]):
            stage = f"encoder.stages.{stage_index}"
            if stage_index:
                x = self._apply_layer_norm(x, f"{stage}.downsample.norm")
                x = self._convolve_patches(x, f"{stage}.downsample.conv")
            for block in (f"{stage}.blocks.{index}" for index in range(depth)):
                y = self._apply_layer_norm(self._convolve_depthwise(x, f"{block}.depthwise"), f"{block}.norm")
                y = self._apply_linear(y, f"{block}.expand")
                x = x + self._apply_linear(y * ndtr(y), f"{block}.project") * self._weights[f"{block}.scale"]
        return x

    def _convolve_patches(self, x: np.ndarray, name: str) -> np.ndarray:
        """Apply a convolution whose stride is its kernel size to `x` [H, W, C]."""
        size = self._weights[f"{name}.weight"].shape[-1]
        patches = sliding_window_view(x, (size, size), (0, 1))[::size, ::size]  # type: ignore[call-overload]
        return self._apply_linear(patches.reshape(*patches.shape[:2], -1), name)

    def _convolve_depthwise(self, x: np.ndarray, name: str) -> np.ndarray:
        kernel = np.ascontiguousarray(self._weights[f"{name}.weight"][:, 0].transpose(1, 2, 0))  # [7, 7, C]
        padded = np.pad(x, [(len(kernel) // 2,) * 2] * 2 + [(0, 0)])
        windows = sliding_window_view(padded, kernel.shape[:2], (0, 1))  # type: ignore[call-overload]
        return np.einsum("hwcij,ijc->hwc", windows, kernel) + self._weights[f"{name}.bias"]

    def _apply_linear(self, x: np.ndarray, name: str) -> np.ndarray:
        weight = self._weights[f"{name}.weight"]
        product = x.reshape(-1, x.shape[-1]) @ weight.reshape(len(weight), -1).T
        return product.reshape(*x.shape[:-1], -1) + self._weights[f"{name}.bias"]

    def _apply_layer_norm(self, x: np.ndarray, name: str) -> np.ndarray:
        return self._apply_scale((x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + NORM_EPS), name)

    def _apply_scale(self, x: np.ndarray, name: str) -> np.ndarray:
        return x * self._weights[f"{name}.weight"] + self._weights[f"{name}.bias"]
