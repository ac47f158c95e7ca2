"""The `pretrain` job."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hrvrl_fast.data.masks import find_av_pairs
from hrvrl_fast.jobs.segment import segment
from hrvrl_fast.outputs.runs import has_recipe, open_run
from hrvrl_fast.reports.gallery import REPORT_FILE
from hrvrl_fast.runtime.redaction import redact_paths
from hrvrl_fast.sampling.atlas import Atlas
from hrvrl_fast.training.distributed import run_on_rank_zero
from hrvrl_fast.training.fingerprints import fingerprint_files, fingerprint_model, require_disjoint_photos
from hrvrl_fast.training.plan import create_training_plan
from hrvrl_fast.training.pretraining import Pretraining, PretrainOptions
from hrvrl_fast.training.settings import Runtime

__all__ = ["PretrainOptions", "pretrain"]


def pretrain(
    av_data: Sequence[str | Path],
    output: str | Path,
    options: PretrainOptions | None = None,
    runtime: Runtime | None = None,
) -> dict[str, Any]:
    """Pretrain on photographs with artery/vein masks: the contrastive stage, the segmentation stage, or both.

    Args:
        av_data: Directories that each hold `images/` and `av/`.
        output: The run's directory. An unfinished run with the same settings is resumed.
        options: What to train. The default is `PretrainOptions()`.
        runtime: The device, precision and checkpoint interval. The default is `Runtime()`.

    Returns:
        The results in run.json, under the name of each stage that ran.

    Raises:
        HrvrlError: If an input or option is invalid, `output` cannot be used, or training stops early.
    """
    output, options, plan = Path(output), options or PretrainOptions(), create_training_plan(runtime)
    unscaled_recipe = options.resolve_recipe()
    pairs, held_out_pairs = find_av_pairs(av_data), find_av_pairs(options.held_out) if options.held_out else []
    require_disjoint_photos([photo for photo, _ in held_out_pairs], [photo for photo, _ in pairs])
    data = {"photographs": len(pairs), "fingerprint": fingerprint_files(path for pair in pairs for path in pair)}
    if not has_recipe(output, unscaled_recipe):
        options = options.scale_to_dataset(len(pairs))
    training = Pretraining(options, data, plan)
    settings = {"stage": options.stage, "size": training.network.spec.size, "init": fingerprint_model(options.init)}
    settings |= {"data": data, "av_convention": options.av_convention, **asdict(training.recipe)}  # type: ignore[dict-item]
    with open_run(output, "pretrain", settings, plan.device) as run:
        decoding = training.recipe.segmenter.fundus_width, options.av_convention, run.scratch_directory
        atlas = Atlas.build(pairs, *decoding)
        held_out = Atlas.build(held_out_pairs, *decoding) if held_out_pairs else None  # so a bad mask fails early
        run.results.update(training.run_stages(atlas, output))
        directories = [Path(path) for path in options.held_out if "segmentation" in run.results]
        for number, (path, title) in enumerate(zip(directories, redact_paths(directories), strict=True), 1):
            name = f"held-out/{number}"
            arguments: dict[str, Any] = {"av_convention": options.av_convention, "device": plan.runtime.device}
            outcome = segment(
                [path / "images"],
                output / name,
                run.model_directory,
                truth=path / "av",
                gate=False,
                overwrite=True,
                **arguments,
            )
            scores = {"data": title, "report": f"{name}/{REPORT_FILE}", **outcome.scores}
            run.results["segmentation"].setdefault("held_out", []).append(scores)
        run_on_rank_zero(lambda: training.write_report(output / REPORT_FILE, run.results, atlas, held_out))
    return run.results
