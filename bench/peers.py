"""The alternatives to hrvrl-fast, each in its fastest known configuration. Their packages are imported on use."""

import copy
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import transforms
from torchvision.models.convnext import CNBlockConfig, ConvNeXt

import conftest  # noqa: F401  (disables the peers' telemetry)
from bench.harness import DEVICE
from hrvrl_fast.ops.devices import get_native_dtype
from hrvrl_fast.spec import DEPTHS, MEAN, STD, WIDTHS, Size

DTYPE = get_native_dtype(torch.device(DEVICE))
CLASS_COUNT = 5
torch._dynamo.config.recompile_limit = 64  # each benchmark compiles the same class again
SCRATCH = tempfile.TemporaryDirectory()


class Classifier(nn.Module):
    """The paper's classifier, built from torchvision's layers."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        widths = WIDTHS[size]
        stages = list(map(CNBlockConfig, widths, (*widths[1:], None), DEPTHS[size]))
        self.features = ConvNeXt(stages, stochastic_depth_prob=0.0).features
        hidden = nn.Linear(widths[-1], 384), nn.BatchNorm1d(384), nn.GELU()
        self.head = nn.Sequential(nn.LayerNorm(widths[-1], 1e-6), *hidden, nn.Linear(384, CLASS_COUNT))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x).mean((2, 3)))


def copy_in_native_dtype(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model).to(DEVICE, DTYPE, memory_format=torch.channels_last)


def compile_model(model: nn.Module, **options: bool) -> Callable[[Tensor], Tensor]:
    """Compile `model`, with `max-autotune` on a GPU. `freezing` folds constants and, on a CPU, prepacks weights."""
    gpu_options = {"max_autotune": True, "triton.cudagraphs": True, "coordinate_descent_tuning": True}
    return torch.compile(model, dynamic=False, options=options | (gpu_options if DEVICE == "cuda" else {}))


def create_stock_calls(model: nn.Module, x: Tensor, compiling: bool = True) -> dict[str, Callable[[], object]]:
    """Return, for each installed runtime, a call that runs `model` on normalised inputs `x` [B, 3, H, W]."""
    native_model, inputs = copy_in_native_dtype(model), x.to(DEVICE, DTYPE, memory_format=torch.channels_last)
    chunks = inputs.split(1) if DEVICE == "cpu" and x.shape[-1] >= 512 else [inputs]  # to fit the CPU cache
    calls = {"eager PyTorch": torch.inference_mode()(lambda: list(map(native_model, chunks)))}
    if compiling:
        frozen_model = compile_model(copy.deepcopy(native_model), freezing=True)
        calls["torch.compile"] = torch.no_grad()(lambda: list(map(frozen_model, chunks)))
    if DEVICE == "cpu" and find_spec("onnxscript") and find_spec("openvino") and find_spec("onnxruntime"):
        graph, planes = _export_onnx(model, x[:1]), x.contiguous().numpy()
        calls["OpenVINO"] = _create_openvino_call(graph, planes)
        calls["ONNX Runtime"] = _create_onnx_runtime_call(graph, planes)
        calls["ONNX Runtime, int8"] = _create_onnx_runtime_call(_quantize_graph(graph), planes)
    return calls


def _export_onnx(model: nn.Module, x: Tensor) -> Path:
    """Export for batch size 1, at which both runtimes are fastest on a CPU because a batch exceeds the cache."""
    path = Path(tempfile.mkdtemp(dir=SCRATCH.name)) / "model.onnx"
    torch.onnx.export(model, (x.contiguous(),), path, input_names=["x"], external_data=False, verbose=False)
    return path


def _create_openvino_call(graph: Path, x: np.ndarray) -> Callable[[], object]:
    """OpenVINO selects bf16 where the CPU supports it. A batch runs as one stream per core."""
    import openvino

    hint = {"PERFORMANCE_HINT": "LATENCY" if len(x) == 1 else "THROUGHPUT"}
    queue = openvino.AsyncInferQueue(openvino.Core().compile_model(graph, "CPU", hint))

    def run_inference() -> None:
        for planes in x:
            queue.start_async(planes[None], share_inputs=True)
        queue.wait_all()

    return run_inference


def _create_onnx_runtime_call(graph: Path, x: np.ndarray) -> Callable[[], object]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs only
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return lambda: [session.run(None, {"x": planes[None]}) for planes in x]


def _quantize_graph(graph: Path) -> Path:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model, path = onnx.load(graph), graph.with_name("int8.onnx")
    del model.graph.value_info[:]  # these shapes are invalid once the quantiser transposes the weights
    quantize_dynamic(model, path, op_types_to_quantize=["MatMul"], per_channel=True)
    return path


def create_authors_predict_call(model: nn.Module, paths: list[Path], side: int) -> Callable[[], object]:
    """Return a call that runs Pillow, a bicubic resize, a centre crop and eager fp32 torchvision on each path."""
    resize = transforms.Resize(side, transforms.InterpolationMode.BICUBIC)
    load = transforms.Compose(
        [resize, transforms.CenterCrop(side), transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    )
    model = copy.deepcopy(model).to(DEVICE)

    @torch.inference_mode()
    def run_inference() -> list[Tensor]:
        return [model(load(Image.open(path).convert("RGB"))[None].to(DEVICE)).softmax(1).cpu() for path in paths]

    return run_inference


def normalize_photos(pixels: np.ndarray, dtype: torch.dtype = torch.float32) -> Tensor:
    """Convert uint8 `pixels` [..., H, W, 3] to normalised channels-last inputs [B, 3, H, W] on the device."""
    planes = torch.from_numpy(pixels).to(DEVICE).flatten(0, -4).permute(0, 3, 1, 2) / 255
    return transforms.functional.normalize(planes, MEAN, STD).to(dtype)


def _compute_grad_cam(model: Classifier, x: Tensor, target: int) -> tuple[np.ndarray, Tensor]:
    """Return pytorch-grad-cam's maps and logits. It does not support bf16, so activations are cast to fp32."""
    from pytorch_grad_cam import GradCAM
    from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

    with GradCAM(model, [model.features[-1]], reshape_transform=Tensor.float) as cam:
        return cam(x, [ClassifierOutputTarget(target)] * len(x)), cam.outputs


def explain_with_captum(model: Classifier, photo: np.ndarray, regions: np.ndarray) -> object:
    """Compute Captum's exact Shapley values, and pytorch-grad-cam's map of each region, in fp32."""
    from captum.attr import ShapleyValues

    x, groups = (
        normalize_photos(photo[None]),
        torch.from_numpy(np.log2(regions).astype(np.int64)).to(DEVICE)[None, None],
    )
    with torch.no_grad():
        target = int(model(x).argmax())
        values = ShapleyValues(lambda x: model(x).softmax(1)).attribute(
            x, normalize_photos(0 * photo[None]), target, feature_mask=groups
        )
    return values, [
        _compute_grad_cam(model, normalize_photos((photo * (regions & bit != 0)[..., None])[None]), target)
        for bit in (1, 2, 4)
    ]


def explain_with_shared_passes(model: Classifier, subsets: np.ndarray) -> object:
    """Run `subsets` 1 to 7 through a 16-bit `model`: three in pytorch-grad-cam, reusing its logits, and four plain."""
    x = normalize_photos(subsets, DTYPE)
    with torch.no_grad():
        logits = model(x[[2, 4, 5, 6]])
    return logits, [_compute_grad_cam(model, x[index, None], int(logits[-1].argmax())) for index in (0, 1, 3)]


def create_training_step(model: nn.Module, views: np.ndarray, labels: Tensor, style: str) -> Callable[[], object]:
    """`style` is `authors` (eager fp32), `eager` (autocast, channels-last, fused AdamW) or `compiled` (those too)."""
    tuned = style != "authors"
    layout = torch.channels_last if tuned else torch.contiguous_format
    model = copy.deepcopy(model).to(DEVICE, memory_format=layout).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=tuned or None)
    network, x = (
        compile_model(model) if style == "compiled" else model,
        normalize_photos(views).contiguous(memory_format=layout),
    )

    def run_step() -> None:
        with torch.autocast(DEVICE, DTYPE, enabled=tuned and torch.float32 != DTYPE):
            loss = nn.functional.cross_entropy(network(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step
