"""The files that `embed` writes."""

import base64
from pathlib import Path

import numpy as np

from hrvrl_fast.inference.results import Embedding
from hrvrl_fast.outputs.bulk_job import BulkJob, write_table
from hrvrl_fast.runtime.files import write_atomically
from hrvrl_fast.tables.records import EmbeddingRecord


def create_embedding_record(result: Embedding) -> EmbeddingRecord:
    content = b"" if result.embedding is None else result.embedding.astype("<f4").tobytes()
    return EmbeddingRecord(result.status, result.reason, embedding=base64.b64encode(content).decode())


def write_embeddings(job: BulkJob[EmbeddingRecord], size: int, directory: Path) -> str:
    """Write embeddings of `size` values to `directory`, in the format that the output's suffix names."""
    path = directory / job.output.summaries[0]
    if path.suffix.lower() == ".csv":
        _write_table(path, job, size)
    elif path.suffix.lower() == ".npy":
        with write_atomically(path) as temporary:
            _write_matrix(temporary, job, size)
        _write_table(directory / f"{path.name}.csv", job, 0)
    else:
        matrix = _write_matrix(job.output.journal_directory / "embedding.npy", job, size)
        image, status, reason = zip(*((row.name, row.status, row.reason) for row in job.read_records()), strict=True)
        with write_atomically(path) as temporary, temporary.open("wb") as file:
            np.savez(file, image=image, status=status, reason=reason, embedding=matrix)
    return path.name


def _decode_embedding(record: EmbeddingRecord, size: int) -> np.ndarray:
    content = base64.b64decode(record.embedding)
    return np.frombuffer(content, "<f4", size) if content else np.full(size, np.nan, "<f4")


def _write_table(path: Path, job: BulkJob[EmbeddingRecord], size: int) -> None:
    rows = ([row.name, row.status, row.reason, *_decode_embedding(row, size).tolist()] for row in job.read_records())
    write_table(path, ["image", "status", "reason", *(f"e_{index}" for index in range(size))], rows)


def _write_matrix(path: Path, job: BulkJob[EmbeddingRecord], size: int) -> np.ndarray:
    """Write a .npy file row by row and return it memory-mapped, so that the matrix need not fit in memory."""
    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(job.photos), size)}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(_decode_embedding(record, size).tobytes() for record in job.read_records())
    return np.load(path, mmap_mode="r")
