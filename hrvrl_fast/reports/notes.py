"""The caveats of an evaluation and of its subgroups."""

from hrvrl_fast.errors import format_names
from hrvrl_fast.reports.summary import UNITS, Result

MIN_CASES = 10  # of a class, for its bootstrap intervals to be reliable
MIN_PATIENTS = 30  # below this, the percentile interval of a mean is too narrow
MAX_CAVEAT_NAMES = 3


def build_notes(result: Result) -> list[str]:
    """Return the caveats that apply to the metrics in `result`."""
    counts, against, notes = result["counts"], result["against"], []
    if ungraded := counts["ungradable"] + counts["unreadable"]:
        subject = "Not graded" if result["level"] == "image" or result["task"] == "regression" else "Not graded in full"
        notes.append(
            f"{subject}: {ungraded:,} of {counts['rows']:,} {UNITS[result['level']]}. The metrics describe the others."
        )
    if missing := counts["labels_without_prediction"]:
        notes.append(f"Labelled rows that have no prediction, and are not scored: {missing:,}.")
    builders = {
        "classification": _build_class_notes,
        "multilabel": _build_label_notes,
        "regression": _build_error_notes,
    }
    notes += builders[result["task"]](result)
    if against and against["shared"] < counts["scored"]:
        notes.append(
            f"The comparison leaves out {counts['scored'] - against['shared']:,} that the other did not grade."
        )
    return notes


def _build_class_notes(result: Result) -> list[str]:
    classes, cases, notes = result["classes"], _count_cases(result), []
    if absent := [name for name in classes if not cases[name]]:
        notes.append(
            f"No case of class {format_names(absent)}: its AUROC is undefined, and macro averages leave it out."
        )
    if rare := [name for name in classes if 0 < cases[name] < MIN_CASES]:
        notes.append(f"Fewer than {MIN_CASES} cases of class {format_names(rare)}: the intervals may be too narrow.")
    if len(classes) > 2 and not result["is_ordered"]:
        notes.append(
            f"Quadratic kappa means something only if these are grades in order: {format_names(classes)}. "
            "--class-order sets the order."
        )
    if absent and result["label_map"] and not any("+" in name for name in classes):
        notes.append("If a label covers several classes, join them with + in --label-map, as in 0=0+1,1=2+3+4.")
    return notes


def _count_cases(result: Result) -> dict[str, int]:
    """Return the cases of each class or, for each label, the fewer of its positive and its negative cases."""
    return {
        name: min(values["cases"], values["labelled"] - values["cases"]) if "labelled" in values else values["cases"]
        for name, values in result["per_class"].items()
    }


def _build_label_notes(result: Result) -> list[str]:
    cases, scored_count, notes = _count_cases(result), result["counts"]["scored"], []
    if partial := [name for name, values in result["per_class"].items() if values["labelled"] < scored_count]:
        notes.append(f"Missing values of {format_names(partial)}: each label is scored where it is known.")
    if absent := [name for name, count in cases.items() if not count]:
        notes.append(
            f"No positive or no negative case of {format_names(absent)}: its AUROC is undefined, and macro averages "
            "leave it out."
        )
    if rare := [name for name, count in cases.items() if 0 < count < MIN_CASES]:
        notes.append(
            f"Fewer than {MIN_CASES} positive or negative cases of {format_names(rare)}: "
            "the intervals may be too narrow."
        )
    return notes


def _build_error_notes(result: Result) -> list[str]:
    notes, high = [], result["baseline"]["difference"]["mae"]["high"]
    if result["counts"]["patients"] < MIN_PATIENTS:
        notes.append(f"Fewer than {MIN_PATIENTS} patients: the intervals may be too narrow.")
    if result["r2"]["value"] is None:
        notes.append("Every label has the same value, so R² is undefined.")
    elif high is None or high >= 0:
        notes.append("The MAE is not shown to be lower than that of always predicting the mean label.")
    return notes


def build_subgroup_notes(result: Result, subgroup: Result) -> list[str]:
    """Return the short caveats of one `subgroup` of `result`."""
    if not (patient_count := subgroup["counts"]["patients"]):
        return ["nothing scored"]
    notes = [f"only {patient_count} patient{'s' * (patient_count > 1)}"] if patient_count < MIN_PATIENTS else []
    if result["task"] == "regression":
        return notes
    cases = _count_cases(subgroup)
    if result["task"] == "classification" and len(present := [name for name in cases if cases[name]]) == 1:
        return [*notes, f"only class {format_names(present)}"]
    if referable := result["referable_classes"]:
        referable_count = sum(cases[name] for name in referable)
        sides = {"referable": referable_count, "non-referable": sum(cases.values()) - referable_count}
        return notes + [
            f"{count or 'no'} {side} case{'s' * (count > 1)}" for side, count in sides.items() if count < MIN_CASES
        ]
    overall = _count_cases(result)
    if absent := [name for name, count in cases.items() if overall[name] and not count]:
        notes.append(f"averages leave out {format_names(absent, MAX_CAVEAT_NAMES)}")
    if rare := [name for name, count in cases.items() if 0 < count < MIN_CASES]:
        notes.append(f"few cases of {format_names(rare, MAX_CAVEAT_NAMES)}")
    return notes
