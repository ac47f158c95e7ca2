"""The `import` job."""

from collections.abc import Sequence
from pathlib import Path

from hrvrl_fast.models.checkpoint_import import import_checkpoint
from hrvrl_fast.models.serialization import save_model
from hrvrl_fast.runtime.files import require_empty_directory
from hrvrl_fast.spec import Framing, ModelSpec


def import_model(
    checkpoint: str | Path,
    output: str | Path,
    classes: Sequence[str] | None = None,
    framing: Framing | None = None,
    input_size: int | None = None,
) -> ModelSpec:
    """Convert a checkpoint of HRVRL's authors into a model directory, and return its spec. No code from it runs.

    Args:
        checkpoint: A state dict, at the top level of the file or under the key `model`.
        output: A directory that is missing or empty.
        classes: The class names, in the order of the classifier's outputs. None gives "0", "1", and so on.
        framing: How the classifier's training photographs were made square. None takes it from the checkpoint.
        input_size: The classifier's input size in pixels. None takes it from the checkpoint.

    Raises:
        HrvrlError: If `output` is not empty, `checkpoint` is not a valid checkpoint, or an argument does not match it.
    """
    require_empty_directory(Path(output))
    network = import_checkpoint(Path(checkpoint), classes, framing, input_size)
    save_model(network, Path(output))
    return network.spec
