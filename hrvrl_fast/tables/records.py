"""The record of one photograph in a bulk job: what the journal stores, and what tables and reports are built from."""

from dataclasses import dataclass, field

LesionScores = dict[str, dict[str, float]]  # one photograph's scores, by lesion type and column


@dataclass
class Record:
    """Every field is JSON-serialisable. Unless `status` is "ok", the fields of subclasses hold no result."""

    status: str
    reason: str
    name: str = ""  # of the photograph; set by the job
    annotation_error: str = ""  # why a usable photograph was not scored against its annotations
    files: list[str] = field(default_factory=list)  # written for this photograph, relative to the output directory
    montage: str = ""  # the file that the report shows


@dataclass
class PredictionRecord(Record):
    probabilities: list[float] = field(default_factory=list)  # for regression, the predicted value
    quality_score: float | None = None  # also of an ungradable photograph
    eye: str = ""  # "left" or "right" if the file states it


@dataclass
class EmbeddingRecord(Record):
    embedding: str = ""  # little-endian float32 in Base64, which is exact and faster to parse than decimals


@dataclass
class SegmentationRecord(Record):
    mask: str = ""
    scores: dict[str, float] = field(default_factory=dict)


@dataclass
class ExplanationRecord(PredictionRecord):
    refer: bool | None = None
    outcome: str = ""
    explained_class: str = ""
    has_evidence: bool = False
    strength: float = 0.0
    has_vessels: bool = False
    subset_scores: list[float] = field(default_factory=list)
    shapley: list[float] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)
    lesions: LesionScores = field(default_factory=dict)
    deletion_curves: list[list[float]] = field(default_factory=list)
