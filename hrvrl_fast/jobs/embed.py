"""`hrvrl-fast embed`: each photograph's embedding, as a table or as NumPy arrays."""

from functools import partial
from pathlib import Path

from hrvrl_fast.inference.screener import Screener
from hrvrl_fast.outputs.bulk_job import BulkJob, Outcome, Paths, find_input_photos, get_model_identity, to_path_list
from hrvrl_fast.outputs.embeddings import create_embedding_record, write_embeddings
from hrvrl_fast.outputs.ownership import Output
from hrvrl_fast.runtime.plan import Precision
from hrvrl_fast.tables.records import EmbeddingRecord


def embed(
    inputs: Paths,
    model: str | Path,
    output: str | Path,
    *,
    device: str = "auto",
    precision: Precision = "auto",
    gate: bool = True,
    overwrite: bool = False,
) -> Outcome:
    """Write each photograph's embedding. Repeating an interrupted call resumes it.

    Args:
        inputs: A file or a directory of photographs, or an iterable of them.
        model: A model directory, a finished run or a bundled model's name. It needs no classifier.
        output: `FILE.npz`, `FILE.npy` or `FILE.csv`. An unusable photograph has a row of NaN, or of blank cells.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: The type of the matrix products. "auto" is the fastest float type that agrees with fp32.
        gate: Whether an image that shows no gradable fundus is `ungradable`.
        overwrite: Whether to replace or remove files that this command did not write for these inputs, or that were
            changed since. An input is never replaced.

    Returns:
        The number of rows with each status, and the elapsed time.

    Raises:
        HrvrlError: An argument is invalid, writing the output would lose data, or no photograph is usable.
    """
    companions = [f"{Path(output).name}.csv"] if Path(output).suffix.lower() == ".npy" else []
    destination = Output.for_file(Path(output), "embed", [".npz", ".npy", ".csv"], companions, overwrite)
    photos = find_input_photos(inputs := to_path_list(inputs), destination)
    job = BulkJob(destination, EmbeddingRecord, photos, (get_model_identity(model), precision, gate))
    job.check_output(inputs)
    with Screener(model, device, precision, gate=gate) as screener:
        records = map(create_embedding_record, screener.embed(job.pending_paths))
        return job.run("Embedding", records, partial(write_embeddings, job, screener.spec.embedding_size))
