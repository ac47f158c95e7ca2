"""The operating points that `calibrate` offers, and their table."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.reports.summary import Table, format_estimate
from hrvrl_fast.spec import ClassifierSpec, Referral
from hrvrl_fast.stats.operating_points import OperatingPoint, ScoredSample
from hrvrl_fast.stats.referral import get_criterion

PLOT_FILE = "operating_points.png"
TARGET_SENSITIVITIES = (0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99)
TARGET_SPECIFICITIES = (0.8, 0.9, 0.95)


@dataclass(frozen=True)
class Curve:
    """The ROC curve of the referral or of one label, with its `chosen` point and that of the model `before`."""

    name: str
    sample: ScoredSample
    chosen: OperatingPoint
    before: OperatingPoint | None
    by_sensitivity: dict[float, OperatingPoint] = field(default_factory=dict)  # the targets that the sample can show
    by_specificity: dict[float, OperatingPoint] = field(default_factory=dict)

    def format_point(self, point: OperatingPoint) -> list[str]:
        """Return the threshold, sensitivity and specificity of `point`."""
        return [self._format_threshold(point.threshold), *map(format_estimate, (point.sensitivity, point.specificity))]

    def _format_threshold(self, threshold: float | None) -> str:
        """Format `threshold` with enough digits for `--threshold` to give the same decisions."""
        if threshold is None:
            return ""
        decisions = self.sample.scores >= threshold
        for digits in range(4, 17):
            rounded = float(text := f"{threshold:.{digits}g}")
            if rounded < 1 and np.array_equal(self.sample.scores >= rounded, decisions):
                return text
        return repr(threshold)


@dataclass(frozen=True)
class OperatingPoints:
    """One curve for a referral, whose threshold was chosen by `option`, or one for each label."""

    curves: list[Curve]
    option: str = ""

    def to_table(self) -> Table:
        """Return the points as a table."""
        footnote = "In brackets: exact 95% intervals on the graded photographs."
        if self.option:
            return self._build_referral_table(footnote)
        header = [
            "Label",
            "Cases",
            "Threshold",
            "Sensitivity",
            "Specificity",
            "Sensitivity before",
            "Specificity before",
        ]
        rows = [
            [curve.name, f"{curve.sample.positive.sum():,}", *curve.format_point(curve.chosen)]
            + [format_estimate(item).partition(" ")[0] for item in (before.sensitivity, before.specificity)]
            for curve in self.curves
            if (before := curve.before)
        ]
        return Table("The threshold of each label", header, rows, footnote)

    def _build_referral_table(self, footnote: str) -> Table:
        (curve,) = self.curves
        points = {f"--sensitivity {target:g}": point for target, point in curve.by_sensitivity.items()}
        points |= {f"--specificity {target:g}": point for target, point in curve.by_specificity.items()}
        points.pop(self.option, None)
        points[f"{self.option}, chosen"] = curve.chosen
        ordered = sorted(points.items(), key=lambda item: item[1].positive_fraction)
        ordered += [("Before calibration", curve.before)] if curve.before else []
        rows = []
        for name, point in ordered:
            change = (point.specificity["value"] or 0) - (curve.chosen.specificity["value"] or 0)
            missed = int(np.rint((1 - (point.sensitivity["value"] or 0)) * curve.sample.positive.sum()))
            cells = ["" if point is curve.chosen else f"{change:+.3f}", f"{point.positive_fraction:.1%}", f"{missed:,}"]
            rows.append([name, *curve.format_point(point), *cells])
        header = ["Option", "Threshold", "Sensitivity", "Specificity", "Change", "Referred", "Missed"]
        footnote += " Change: the specificity minus that of the chosen point."
        if unmet := [target for target in TARGET_SENSITIVITIES if target not in curve.by_sensitivity]:
            footnote += f"\nA sensitivity of {unmet[0]:g} or more needs more referable patients."
        counts = f"{curve.sample.positive.sum():,} referable and {np.sum(~curve.sample.positive):,} other photographs"
        return Table(f"Operating points on {counts}", header, rows, footnote)


def list_referral_points(referral: Referral, sample: ScoredSample, decisions: np.ndarray | None) -> OperatingPoints:
    """Return the point of `referral` on `sample`, its alternatives, and the point of the earlier `decisions`."""
    fits = {target: sample.fit_threshold("sensitivity", target) for target in TARGET_SENSITIVITIES}
    by_sensitivity = {target: sample.measure_threshold(value) for target, (value, is_met) in fits.items() if is_met}
    by_specificity = {}
    with suppress(HrvrlError):  # at the first target that the sample cannot show
        for target in TARGET_SPECIFICITIES:
            by_specificity[target] = sample.measure_threshold(sample.fit_threshold("specificity", target)[0])
    before = None if decisions is None else sample.measure_decisions(decisions)
    criterion, target = get_criterion(referral)
    curve = Curve(
        "referable", sample, sample.measure_threshold(referral.threshold), before, by_sensitivity, by_specificity
    )
    return OperatingPoints([curve], f"--{criterion} {target:g}")


def list_label_points(
    spec: ClassifierSpec, samples: Sequence[ScoredSample], decisions: Sequence[np.ndarray]
) -> OperatingPoints:
    """Return each label's point at its threshold in `spec`, and the point of its earlier `decisions`."""
    labels = zip(spec.classes, samples, spec.thresholds, decisions, strict=True)
    return OperatingPoints(
        [
            Curve(name, sample, sample.measure_threshold(threshold), sample.measure_decisions(before))
            for name, sample, threshold, before in labels
        ]
    )
