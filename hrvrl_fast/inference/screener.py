"""`Screener`: predictions, embeddings and explanations of photographs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from hrvrl_fast.data.loading import Framed, Source
from hrvrl_fast.data.masks import CONVENTIONS, apply_frame_to_labels, read_av
from hrvrl_fast.engines import Engine, Scores, has_segmenter, open_engine
from hrvrl_fast.engines.base import Images
from hrvrl_fast.errors import HrvrlError, format_names
from hrvrl_fast.inference.explanation import Explainer, Explanation, compute_deletion_curves
from hrvrl_fast.inference.inputs import Masks, Photos, WarmUpPhotos, collect_inputs
from hrvrl_fast.inference.pipeline import LoadedPhoto, Method
from hrvrl_fast.inference.results import Embedding, Prediction, Result, Status, create_predictions, get_ungraded_fields
from hrvrl_fast.inference.segmenter import DEFAULT_SEGMENTER, Segmenter
from hrvrl_fast.inference.session import Session
from hrvrl_fast.regions import WHOLE, compute_region_bits
from hrvrl_fast.runtime.fork import create_lock
from hrvrl_fast.runtime.plan import ExecutionPlan, Precision
from hrvrl_fast.spec import ClassifierSpec, require_classifier
from hrvrl_fast.stats.outputs import compute_outputs

NONEMPTY_SUBSETS = tuple(range(1, WHOLE + 1))  # subset 0 is black for every photograph, so it is scored once


def choose_segmenter(model: str | Path, segmenter: str | Path = DEFAULT_SEGMENTER) -> str | Path:
    """Return `model` instead of the default `segmenter` if it includes one, as an engine directory does."""
    return model if segmenter == DEFAULT_SEGMENTER and has_segmenter(model) else segmenter


class Screener(Session[Engine]):
    """A loaded model, whose methods yield one result for each photograph, in order. Threads may share it.

    A photograph or mask that cannot be used gives a result whose `status` and `reason` say so. Each call is planned by
    its own number of photographs: a small one runs in eager PyTorch and waits for no compiler. A service that makes
    many small calls should call `warm_up` first. Concurrent calls with one photograph each share a batch.

    Args:
        model: A model directory, a finished run, an engine directory or a bundled name.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: The type of the encoder's matrix products. "auto" is the fastest type within tolerance.
        segmenter: The model that finds the vessels when `explain` has no masks. It is opened on first use.
        gate: Whether the quality gate scores each photograph, and refuses those that cannot be graded.

    Raises:
        HrvrlError: If `model` cannot be opened, or `device` or `precision` is unavailable.
    """

    def __init__(
        self,
        model: str | Path,
        device: str = "auto",
        precision: Precision = "auto",
        segmenter: str | Path = DEFAULT_SEGMENTER,
        gate: bool = True,
    ) -> None:
        super().__init__(open_engine(model, device, precision), model, device, gate)
        self.spec, self._model = self._engine.spec, model
        self._open_segmenter = partial(Segmenter, choose_segmenter(model, segmenter), device, gate=False)
        self._framing = self.spec.framing, self.spec.input_size
        self._segmenter: Segmenter | None = None
        self._segmenter_lock = create_lock()

    @property
    def classifier(self) -> ClassifierSpec:
        return require_classifier(self.spec, self._model)

    def warm_up(self, photos: Sequence[Source] | None = None, explain: bool = True) -> None:
        """Compile, tune and verify every kernel now, and use the compiled kernels for all later calls, however small.

        Args:
            photos: Photographs on which to verify the precision; drawings by default. "int8" needs 24 to calibrate on,
                unless the model stores a calibration.
            explain: Whether to warm up `explain` and its segmenter too, if the model has a classifier.

        Raises:
            HrvrlError: If the segmenter cannot be opened, or a precision requested by name is out of tolerance.
        """
        sample = self._start_service(photos, 8)
        for batch in sample, WarmUpPhotos(sample[:1]):  # a single photograph has its own CUDA graph
            list(self.embed(batch))
            if explain and self.spec.classifier:
                list(self.explain(WarmUpPhotos(batch[:2]) if photos is None else batch))

    def predict(self, photos: Photos) -> Iterator[Prediction]:
        """Yield each photograph's prediction, with its calibrated probabilities and referral decision if it has any.

        Args:
            photos: A path, a file's bytes, a binary file object, a PIL image or an RGB uint8 array [H, W, 3], or an
                iterable of them. An iterable without a length is a live stream: it is read on another thread, and no
                result waits for a later photograph.

        Raises:
            HrvrlError: If the model has no classifier.
        """
        classifier = self.classifier

        def create_results(pending: Callable[[], Scores]) -> Iterator[Prediction]:
            yield from create_predictions(classifier, compute_outputs(classifier, pending().logits[:, 0]))

        create_failure = partial(Prediction, **get_ungraded_fields(classifier))
        return self._score_whole_photos("predict", photos, create_results, create_failure)

    def embed(self, photos: Photos) -> Iterator[Embedding]:
        """Yield the embedding (float32 [D]) of each of `photos`, given as for `predict`. It needs no classifier."""

        def create_results(pending: Callable[[], Scores]) -> Iterator[Embedding]:
            for values in pending().embedding[:, 0]:
                yield Embedding(embedding=values.copy())

        return self._score_whole_photos("embed", photos, create_results, Embedding)

    def explain(
        self, photos: Photos, av: Masks | None = None, class_name: str | None = None, av_convention: str = "rite"
    ) -> Iterator[Explanation]:
        """Yield what arteries, veins and background each add to the referral score or to a prediction, and where.

        Args:
            photos: As for `predict`.
            av: An artery/vein mask for each photograph, in any form that `photos` takes. None runs the segmenter.
            class_name: A class or label, "predicted" or "referral". The default is "referral" if the model has a
                referral threshold, and otherwise "predicted".
            av_convention: The masks' colour convention: "rite", "rrwnet", "index" or "lwnet".

        Raises:
            HrvrlError: If the model has no classifier, `class_name` or `av_convention` is unknown, or `photos` and `av`
                differ in length.
        """
        classifier, inputs = self.classifier, collect_inputs(photos, av)
        explainer = Explainer(classifier, class_name)
        if av_convention not in CONVENTIONS:
            raise HrvrlError(f"av_convention must be one of {format_names(list(CONVENTIONS))}, not {av_convention!r}")
        plan = self.plan_job(inputs.count, len(NONEMPTY_SUBSETS))
        create_failure = partial(Explanation, **get_ungraded_fields(classifier))

        def submit_subsets(photos: list[LoadedPhoto], regions: Any) -> Iterator[Explanation]:
            batch, black_logits = [photo.framed[0] for photo in photos], self._black_logits
            pending = self._submit_photos([framed.pixels for framed in batch], plan, regions, NONEMPTY_SUBSETS)

            def create_results() -> Iterator[Explanation]:
                scores = pending()
                logits = np.concatenate([black_logits[None].repeat(len(batch), 0), scores.logits], 1)
                yield from explainer.create_explanations(batch, np.asarray(regions), logits, scores.maps)

            return create_results()

        if av is not None:
            method = Method(
                "explain",
                plan,
                [self._framing],
                lambda batch: submit_subsets(batch, [photo.regions for photo in batch]),
                create_failure,
                partial(_read_regions, av_convention),
                arguments=(class_name, "masks"),
            )
            return self._run_method(inputs, method)
        segmenter = self._get_segmenter()
        segmenter_plan = segmenter.plan_job(None if self._is_service else inputs.count)
        method = Method(
            "explain",
            replace(plan, batch_size=max(plan.batch_size, segmenter_plan.batch_size)),
            [self._framing, segmenter.framing],
            lambda batch: submit_subsets(
                batch, segmenter.submit_regions([photo.framed for photo in batch], self.spec.framing, segmenter_plan)
            ),
            create_failure,
            arguments=(class_name, "segmenter"),
        )
        return self._run_method(inputs, method)

    def deletion_curves(self, explanation: Explanation) -> np.ndarray:
        """Return the explained score as `deletion.FRACTIONS` of the fundus are blurred.

        Returns:
            Float64 [2, fractions]. Row 0 blurs in the order of the heatmap of `explanation`, row 1 of a random map.

        Raises:
            HrvrlError: If `explanation` is not `ok`.
        """
        return compute_deletion_curves(
            self.classifier, explanation, lambda photos, plan: self._submit_photos(photos, plan)().logits[:, 0]
        )

    def describe(self) -> str:
        """Return the device, precision and backend of the latest batch."""
        return self._engine.describe()

    def close(self) -> None:
        with self._segmenter_lock:
            super().close()
            if self._segmenter:
                self._segmenter.close()

    def _get_segmenter(self) -> Segmenter:
        with self._segmenter_lock:
            self._get_engine()
            self._segmenter = self._segmenter or self._open_segmenter()
            return self._segmenter

    def _score_whole_photos[Output: Result](
        self,
        name: str,
        photos: Photos,
        create_results: Callable[[Callable[[], Scores]], Iterator[Output]],
        create_failure: Callable[[Status, str], Output],
    ) -> Iterator[Output]:
        inputs = collect_inputs(photos)
        plan = self.plan_job(inputs.count)

        def submit_batch(batch: list[LoadedPhoto]) -> Iterator[Output]:
            return create_results(self._submit_photos([photo.framed[0].pixels for photo in batch], plan))

        return self._run_method(inputs, Method(name, plan, [self._framing], submit_batch, create_failure))

    def _submit_photos(
        self, photos: Images, plan: ExecutionPlan, regions: Any = None, subsets: Sequence[int] = (WHOLE,)
    ) -> Callable[[], Scores]:
        pending = self._get_engine().submit(photos, regions, subsets, plan)

        def wait_for_scores() -> Scores:
            scores = pending()
            if not (np.isfinite(scores.logits).all() and np.isfinite(scores.embedding).all()):
                raise HrvrlError(f"{self._model}: its outputs are not finite numbers; are its weights damaged?")
            return scores

        return wait_for_scores

    @cached_property
    def _black_logits(self) -> np.ndarray:
        """The logits [1, K] of subset 0: a constant of the model, so no job's plan or precision applies."""
        black = np.zeros((1, self.spec.input_size, self.spec.input_size, 3), np.uint8)
        return self._submit_photos(black, ExecutionPlan(self._engine.device_name))().logits[0]


def _read_regions(convention: str, photo: Source, mask: Source | None, framed: Framed) -> np.ndarray:
    if mask is None:
        raise HrvrlError("has no artery/vein mask")
    labels = read_av(mask, convention, framed.frame.shape, photo)
    return compute_region_bits(apply_frame_to_labels(labels, framed.frame))
