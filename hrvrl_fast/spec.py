"""A model's `config.json`, and the lookup of its directory."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.files import path_exists, read_json, write_json

FORMAT_VERSION = 2  # version 2 only adds fields, whose defaults describe a model of version 1
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
INT8_FILE = "int8.safetensors.gz"  # optional: the verified int8 calibration
RUN_FILE = "run.json"  # marks a training run, whose finished model is in `model/`
DEFAULT_SEGMENTER = "av-atto"
ENGINE_FILE = "engine.json"  # marks an engine directory, from `export` or `build-trt`
BUNDLED_DIRECTORY = Path(__file__).parent / "weights"

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
# The network's input is pixel * PIXEL_SCALE + PIXEL_SHIFT for each RGB channel, with pixels from 0 to 255.
PIXEL_SCALE = tuple(1 / (255 * std) for std in STD)
PIXEL_SHIFT = tuple(-mean / std for mean, std in zip(MEAN, STD, strict=True))
STRIDE = 16  # input pixels for each position of the encoder's last feature map
NORM_EPS = 1e-6

Size = Literal["tiny", "atto"]
Framing = Literal["disc", "center", "pad"]
HeadKind = Literal["mlp", "probe"]
TaskKind = Literal["classification", "multilabel", "regression"]
Modality = Literal["color", "grey", "red-free", "ultra-widefield"]

DEPTHS: dict[Size, tuple[int, int, int]] = {"tiny": (3, 3, 9), "atto": (2, 2, 6)}
WIDTHS: dict[Size, tuple[int, int, int]] = {"tiny": (96, 192, 384), "atto": (40, 80, 160)}

# The largest and the mean absolute error of probabilities against fp32.
TOLERANCES = {"fp32": (1e-4, 1e-4), "bf16": (0.03, 0.005), "fp16": (0.03, 0.005), "int8": (0.05, 0.01)}


def _check_value(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


@dataclass(frozen=True)
class Referral:
    """Refer a photograph when the summed probability of `classes` is at least `threshold`."""

    classes: tuple[str, ...]
    threshold: float
    target_sensitivity: float
    evidence: dict[str, Any] = field(default_factory=dict)  # validation metrics at the threshold


@dataclass(frozen=True)
class ClassifierSpec:
    """A head's outputs, type, preprocessing, calibration and decision thresholds.

    `classes` names the outputs: the classes, the labels of a multilabel model, or the one target of a regression model.
    """

    classes: tuple[str, ...]
    head: HeadKind = "probe"
    framing: Framing = "disc"
    input_size: int = 512
    temperature: float = 1.0  # probabilities are softmax(logits / temperature)
    referral: Referral | None = None
    task: TaskKind = "classification"
    display_names: tuple[str, ...] = ()  # one for each class, or none
    thresholds: tuple[float, ...] = ()  # multilabel: the probability from which each label is predicted
    target_deviation: float = 1.0  # regression: the training targets' standard deviation, the unit of the tolerances
    modalities: tuple[Modality, ...] = ("color",)  # of the training photographs; the gate refuses any other

    def __post_init__(self) -> None:
        class_count, is_classification = len(self.classes), self.task == "classification"
        _check_value(self.task in get_args(TaskKind), f"unknown task {self.task!r}")
        _check_value(
            len(set(self.classes)) == class_count > is_classification, "a classifier needs two or more distinct classes"
        )
        _check_value(self.task != "regression" or class_count == 1, "a regression model has one target")
        _check_value(len(self.display_names) in (0, class_count), "there must be one display name for each class")
        _check_value(len(self.thresholds) in (0, class_count), "there must be one threshold for each label")
        _check_value(self.target_deviation > 0, "the target's standard deviation must be positive")
        _check_value(set(self.modalities) <= set(get_args(Modality)), f"unknown modality in {self.modalities}")
        _check_value(is_classification or not self.referral, f"a {self.task} model has no referral threshold")
        _check_value(self.head in get_args(HeadKind), f"unknown head {self.head!r}")
        _check_value(self.framing in get_args(Framing), f"unknown framing {self.framing!r}")
        _check_value(
            self.input_size > 0 and self.input_size % STRIDE == 0, f"input size must be a multiple of {STRIDE}"
        )
        _check_value(self.temperature > 0, "the temperature must be positive")
        _check_value(not self.referral or set(self.referral.classes) <= set(self.classes), "unknown referable class")

    def get_display_name(self, class_name: str) -> str:
        """Return the display name of `class_name`, which is `class_name` itself if the model has none."""
        return (self.display_names or self.classes)[self.classes.index(class_name)]


@dataclass(frozen=True)
class SegmenterSpec:
    """An artery/vein segmenter's preprocessing, and whether it has the context stream."""

    fundus_width: int = 1024  # the input is the `disc` framing at this size
    context: bool = False
    local_contrast: bool = False  # whether each pixel is divided by its local mean before the encoder

    def __post_init__(self) -> None:
        _check_value(self.fundus_width > 0 and self.fundus_width % STRIDE == 0, f"width must be a multiple of {STRIDE}")


@dataclass(frozen=True)
class ModelSpec:
    """An encoder, with a classifier, a segmenter or neither on top."""

    size: Size
    classifier: ClassifierSpec | None = None
    segmenter: SegmenterSpec | None = None
    origin: dict[str, Any] = field(default_factory=dict)  # provenance of the weights

    def __post_init__(self) -> None:
        _check_value(self.size in WIDTHS, f"unknown size {self.size!r}")

    @property
    def framing(self) -> Framing:
        """How a photograph is cropped for prediction and embedding."""
        return self.classifier.framing if self.classifier else ClassifierSpec.framing

    @property
    def input_size(self) -> int:
        return self.classifier.input_size if self.classifier else ClassifierSpec.input_size

    @property
    def embedding_size(self) -> int:
        return WIDTHS[self.size][-1]

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    def write(self, directory: Path) -> None:
        write_json(directory / CONFIG_FILE, self.to_dict())

    @classmethod
    def read(cls, directory: Path) -> "ModelSpec":
        """Read `directory/config.json`. Raises `HrvrlError` if it is damaged or has another format version."""
        path = directory / CONFIG_FILE
        values = read_json(path)
        version = values.pop("format_version", None)
        if version is None:
            raise HrvrlError(f"{path}: has no format version, so it is not a model of hrvrl-fast")
        if version not in range(1, FORMAT_VERSION + 1):
            raise HrvrlError(
                f"{path}: format version {version}, but this release reads 1 to {FORMAT_VERSION}; upgrade hrvrl-fast"
            )
        try:
            if classifier := values.get("classifier"):
                if referral := classifier.get("referral"):
                    classifier["referral"] = Referral(**{**referral, "classes": tuple(referral["classes"])})
                tuples: dict[str, Any] = {key: tuple(item) for key, item in classifier.items() if type(item) is list}
                values["classifier"] = ClassifierSpec(**classifier | tuples)
            if segmenter := values.get("segmenter"):
                values["segmenter"] = SegmenterSpec(**segmenter)
            return cls(**values)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise HrvrlError(f"{path}: damaged settings ({error}); copy the model again") from error


def locate_model(model: str | Path) -> Path:
    """Return the directory with the `config.json` of `model`: a model directory, a finished run or a bundled name.

    Raises:
        HrvrlError: If `model` is none of these.
    """
    path = Path(model)
    for directory in (path, path / "model"):
        if path_exists(directory / CONFIG_FILE):
            return directory
    if (path / RUN_FILE).is_file():
        raise HrvrlError(f"{path}: this run is unfinished; repeat its training command to resume it")
    if str(model) == path.name and (BUNDLED_DIRECTORY / path.name / CONFIG_FILE).is_file():
        return BUNDLED_DIRECTORY / path.name
    if path.is_file():
        raise HrvrlError(f"{path}: a model is a directory; convert a PyTorch checkpoint with `hrvrl-fast import`")
    if path.is_dir():
        raise HrvrlError(f"{path}: not a model directory or a finished run (it has no {CONFIG_FILE})")
    bundled = ", ".join(sorted(config.parent.name for config in BUNDLED_DIRECTORY.glob(f"*/{CONFIG_FILE}")))
    raise HrvrlError(f"{path}: no such model directory" + (f"; the bundled models are {bundled}" if bundled else ""))


def require_classifier(spec: ModelSpec, model: str | Path) -> ClassifierSpec:
    """Return `spec.classifier`, or raise `HrvrlError` naming `model`."""
    if spec.classifier is None:
        raise HrvrlError(f"{model}: has no classifier; train one with `hrvrl-fast finetune --init {model}`")
    return spec.classifier


def require_segmenter(spec: ModelSpec, model: str | Path) -> SegmenterSpec:
    """Return `spec.segmenter`, or raise `HrvrlError` naming `model`."""
    if spec.segmenter is None:
        raise HrvrlError(f"{model}: has no artery/vein segmenter; train one with `hrvrl-fast pretrain`")
    return spec.segmenter
