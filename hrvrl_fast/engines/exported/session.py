"""The interface of a loaded graph, which ONNX Runtime and TensorRT both implement."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.regions import WHOLE

PHOTOS = "photos"  # the name of every graph's first input
REGION_BITS = "region_bits"  # the only uint8 output; all others are float32

Arrays = dict[str, np.ndarray]  # by tensor name
Shapes = dict[str, tuple[int, ...]]  # by tensor name, without the batch dimension


def get_output_dtype(name: str) -> type:
    return np.uint8 if name == REGION_BITS else np.float32


class GraphSession(ABC):
    """A graph or a plan that is ready to run. Any thread may run or close it."""

    device_name: str
    description: str  # the device, precision and runtime
    input_shapes: Shapes
    output_shapes: Shapes
    batch_sizes: list[int]  # the input counts of one execution, in ascending order
    slot_count: int = 1  # sets of buffers, which consecutive calls use in turn
    capacity: int  # inputs that the device computes at once

    def run_batch(
        self,
        inputs: Sequence[np.ndarray],
        regions: np.ndarray | None = None,
        subsets: Sequence[int] = (WHOLE,),
        output_names: Sequence[str] | None = None,
    ) -> Arrays:
        """Run the graph, and return its outputs [B, S, ...] by name.

        Args:
            inputs: One uint8 array [B, H, W, 3] for each input of the graph. B may exceed the largest batch size.
            regions: The uint8 region bits [B, H, W] of the first input. None is all background.
            subsets: The S subset bitmasks to mask the first input with.
            output_names: The outputs to copy from the device. None is all of them.

        Raises:
            HrvrlError: If an array has another shape or type, the session is closed, or the device fails.
        """
        counts = len(inputs[0]), len(subsets)
        for values in inputs:
            _require_uint8(values, (counts[0], *self.input_shapes[PHOTOS]))
        if regions is not None:
            _require_uint8(regions, inputs[0].shape[:3])
        results: Arrays = {
            name: np.empty((*counts, *self.output_shapes[name]), get_output_dtype(name))
            for name in output_names or self.output_shapes
        }
        self._fill_results(results, inputs, regions, subsets)
        return results

    @abstractmethod
    def _fill_results(
        self, results: Arrays, inputs: Sequence[np.ndarray], regions: np.ndarray | None, subsets: Sequence[int]
    ) -> None:
        """Write the outputs that `results` names into its arrays. The other arguments are those of `run_batch`."""

    @abstractmethod
    def close(self) -> None:
        """Wait for the work in progress, and free the device's memory. Later calls raise `HrvrlError`."""


def _require_uint8(values: np.ndarray, shape: tuple[int, ...]) -> None:
    if values.shape != shape or values.dtype != np.uint8:
        raise HrvrlError(f"this engine takes uint8 {list(shape)}, not {values.dtype} {list(values.shape)}")
