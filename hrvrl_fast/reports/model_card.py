"""The model card of a recalibrated model."""

import re
from pathlib import Path

from hrvrl_fast.reports.operating_points import PLOT_FILE, OperatingPoints
from hrvrl_fast.reports.summary import Table
from hrvrl_fast.spec import ClassifierSpec
from hrvrl_fast.stats.referral import describe_referral

CARD_FILE = "README.md"

_RELATIVE_LINK = re.compile(r"\[([^\]]*)\]\(\.\./[^)]*\)")  # its target is not beside the copy
_MARKUP = re.compile(r"[\\|<>*_`\[\]]")
_TERMS_SECTION = re.compile(r"^## [^\n]*(?:terms|licen[cs])(?:.(?!^## ))*", re.IGNORECASE | re.MULTILINE | re.DOTALL)


def replace_model_card(
    directory: Path, original_name: str, spec: ClassifierSpec, case_count: int, points: OperatingPoints | None
) -> None:
    """Replace the card in `directory`, if it has one, by a card of the calibration `spec` on `case_count` photographs.

    The old scores do not hold for another temperature and threshold. The terms of the weights do, and are kept.
    """
    path = directory / CARD_FILE
    if not path.is_file():
        return
    paragraphs = [
        f"# {original_name}, recalibrated",
        f"This model has the weights of `{original_name}`, under the same terms. `hrvrl-fast calibrate` fitted its "
        f"temperature, {spec.temperature:.3f}, on {case_count:,} labelled photographs.",
        "**For research use only. It is not a medical device, and must not decide anyone's care.**",
        "## Scores",
        f"The scores in the card of `{original_name}` do not describe this model. Measure it with "
        "`hrvrl-fast evaluate` on photographs that were used neither for training nor for this calibration.",
    ]
    if spec.referral:
        classes = ", ".join(spec.referral.classes)
        paragraphs.append(
            f"The referable classes are {classes}. The following values come from the calibration photographs, so they "
            f"are optimistic. {describe_referral(spec.referral)}"
        )
    elif points:
        paragraphs.append("The following values come from the calibration photographs, so they are optimistic.")
    if points:
        table = points.to_table()
        paragraphs += [_format_markdown(table), table.footnote, f"![The operating points]({PLOT_FILE})"]
    card = _RELATIVE_LINK.sub(r"\1", path.read_text(encoding="utf-8", errors="replace"))
    paragraphs += map(str.strip, _TERMS_SECTION.findall(card))
    path.write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8")


def _format_markdown(table: Table) -> str:
    rows = [[_MARKUP.sub(r"\\\g<0>", cell) for cell in row] for row in (table.header, *table.rows)]
    rows.insert(1, ["---"] * len(table.header))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
