"""`hrvrl-fast demo`: the bundled models on scikit-image's fundus photograph (Mikael Häggström, CC0), offline."""

import shutil
import textwrap
import time
from pathlib import Path

from PIL import Image
from skimage import data

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.inference.screener import Screener
from hrvrl_fast.inference.segmenter import DEFAULT_SEGMENTER
from hrvrl_fast.jobs.explain import explain
from hrvrl_fast.jobs.segment import segment
from hrvrl_fast.reports.gallery import REPORT_FILE
from hrvrl_fast.reports.wording import describe_decision, describe_evidence, describe_prediction
from hrvrl_fast.runtime.progress import log

# The number of copies to time. Each is large enough that the execution plan selects the compiled kernels on a CPU.
PREDICT_COPY_COUNT, EXPLAIN_COPY_COUNT = 64, 16
LINE_LENGTH = 100


def demo(
    output: str | Path,
    device: str = "auto",
    model: str | Path = "dr-atto",
    segmenter: str | Path = DEFAULT_SEGMENTER,
    overwrite: bool = False,
) -> str:
    """Segment, grade and explain one photograph, and measure the throughput.

    Args:
        output: The directory for the report, with the vessel mask in `vessels/`.
        device: "auto", "cpu", "cuda" or "cuda:N".
        model: The classifier.
        segmenter: The artery/vein segmenter.
        overwrite: Whether to replace or remove files that the demo did not write, or that were changed since.

    Returns:
        A summary to print: the prediction, the reasons for it, and the photographs processed each second.

    Raises:
        HrvrlError: An argument is invalid, or writing the output would lose data.
    """
    output, photo, rates = Path(output), data.retina(), []
    path = output / ".demo.input" / "retina.png"  # the same path each time, so that the demo owns its earlier output
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        Image.fromarray(photo).save(path, compress_level=1)
        explain(path, model, output, segmenter=segmenter, device=device, overwrite=overwrite)
        segment(path, output / "vessels", segmenter, device=device, overwrite=overwrite)
    finally:
        shutil.rmtree(path.parent)

    with Screener(model, device, segmenter=segmenter) as screener:
        (result,) = screener.explain(photo)
        log.info("Timing. The first run on a machine also compiles its kernels.")
        for method, count in (screener.predict, PREDICT_COPY_COUNT), (screener.explain, EXPLAIN_COPY_COUNT):
            list(method([photo] * count))  # compiles the kernels that the timed pass uses
            start_time = time.perf_counter()
            rates.append(len(list(method([photo] * count))) / (time.perf_counter() - start_time))
        engine = screener.describe()

    if result.target is None or result.strength is None:
        raise HrvrlError(f"{model}: the demo's photograph is {result.status}: {result.reason}")
    evidence = describe_evidence(result.target, result.outputs, list(result.shapley.values()), result.strength)
    reasons = f"{describe_decision(result.target, result.outputs)} {evidence}".strip()
    return (
        f"Result    {describe_prediction(result.target.classifier, result.outputs)}\n"
        f"{textwrap.fill(reasons, LINE_LENGTH, initial_indent='Reasons   ', subsequent_indent=' ' * 10)}\n"
        f"Speed     {rates[0]:,.0f} photographs a second graded, {rates[1]:,.1f} segmented and explained\n"
        f"          ({photo.shape[1]} x {photo.shape[0]} pixels, from memory; {engine})\n"
        f"Report    {output / REPORT_FILE}"
    )
