import re
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from skimage import data

from tests.distribution.lean import LEAN_REQUIREMENTS, resolve_dependencies
from tests.distribution.wheels import KERNEL_PATH, ROOT, build_cuda_wheel, build_lean_wheel, build_wheel
from tools.synthetic import save_image, write_av_data


def list_wheel(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    return {name.split("/")[0] for name in names if ".dist-info/" not in name}, names


def test_wheel_built_with_nvcc_holds_the_kernel_and_one_top_level_package(tmp_path_factory):
    cuda_wheel = build_cuda_wheel(tmp_path_factory.getbasetemp())
    top_level_names, names = list_wheel(cuda_wheel)
    assert top_level_names == {"hrvrl_fast"} and KERNEL_PATH in names
    assert "linux" in cuda_wheel.name


def test_wheel_built_without_nvcc_is_pure_python_and_runs_outside_the_checkout(tmp_path):
    wheel = build_wheel(tmp_path, "build_wheel", CUDACXX="no-such-nvcc")
    top_level_names, names = list_wheel(wheel)
    assert top_level_names == {"hrvrl_fast"} and KERNEL_PATH not in names
    assert wheel.name.endswith("py3-none-any.whl")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")  # `python -m` searches the working directory first
    photo = save_image(tmp_path / "eye.jpg", data.retina())
    subprocess.run(
        [sys.executable, "-m", "hrvrl_fast", "explain", photo, "-m", "dr-atto", "-o", "out"], cwd=site, check=True
    )
    assert "Predicted none" in (site / "out" / "report.html").read_text(encoding="utf-8")
    options = ["--stage", "contrastive", "--size", "atto", "--init", "random", "--steps", "2"]
    command = [sys.executable, "-m", "hrvrl_fast", "pretrain", write_av_data(tmp_path / "av", 1), "-o", "run", *options]
    process = subprocess.run(command, cwd=site, capture_output=True, text=True)
    assert process.returncode == 0 and not re.search("leak|Warning|\x1b", process.stderr), process.stderr
    assert (site / "run" / "model" / "model.safetensors").is_file()


@pytest.mark.skipif(sys.platform != "linux", reason="the kernel is built only on Linux")
def test_failing_nvcc_does_not_break_an_editable_install(tmp_path):
    wheel = build_wheel(tmp_path, "build_editable", CUDACXX="false")
    assert not (tmp_path / "source" / KERNEL_PATH).exists()
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    script = (
        "import site; from importlib.util import find_spec; site.addsitedir('site');"
        "print(find_spec('hrvrl_fast').origin, find_spec('kernels'), find_spec('tools'))"
    )
    origins = subprocess.check_output([sys.executable, "-IS", "-c", script], cwd=tmp_path, text=True).split()
    assert origins == [str(tmp_path / "source" / "hrvrl_fast" / "__init__.py"), "None", "None"]


def test_lean_wheel_holds_the_whole_package_and_needs_no_torch(tmp_path):
    top_level_names, names = list_wheel(wheel := build_lean_wheel(tmp_path))
    files = (path for path in (tmp_path / "source/hrvrl_fast").rglob("*") if path.is_file())
    assert top_level_names == {"hrvrl_fast"} and {
        path.relative_to(tmp_path / "source").as_posix() for path in files
    } < set(names)
    (distribution,) = metadata.distributions(path=[str(wheel)])
    assert (distribution.name, distribution.entry_points.names) == ("hrvrl-fast-lean", {"hrvrl-fast"})
    assert distribution.read_text("licenses/LICENSE") == (ROOT / "LICENSE").read_text("utf-8")
    assert distribution.requires == LEAN_REQUIREMENTS and not resolve_dependencies(LEAN_REQUIREMENTS) & {
        "torch",
        "triton",
    }
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(LEAN_REQUIREMENTS) < {*project["dependencies"], *project["optional-dependencies"]["onnx"]}


def test_tensorrt_extras_can_run_an_engine_on_the_supported_python():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    tensorrt, rtx = ({r.name: r.specifier for r in map(Requirement, extras[n])} for n in ("tensorrt", "tensorrt-rtx"))
    assert {"pycuda", "cuda-bindings"} <= tensorrt.keys() and "pycuda" in rtx
    assert "11.1.0.106" in tensorrt["tensorrt"] and "11.0.0.114" not in tensorrt["tensorrt"]  # no 3.14 bindings
