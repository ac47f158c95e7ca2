"""Builds the CUDA masking kernel with CMake, if nvcc is installed. The metadata is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
import tempfile

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError


class CMakeBuild(build_ext):
    def get_ext_filename(self, fullname):
        return os.path.join(*fullname.split(".")) + ".cuda.so"

    def build_extension(self, ext):
        with tempfile.TemporaryDirectory() as build_tree:
            steps = [["-S", ".", "-B", build_tree], ["--build", build_tree]]
            steps.append(["--install", build_tree, "--prefix", self.build_lib])
            try:
                for step in steps:
                    subprocess.run(["cmake", *step], check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                # For an optional extension, setuptools turns this into a warning.
                raise CompileError(f"{error}; the TensorRT runner will mask on the host") from error


kernel = Extension("hrvrl_fast.engines.tensorrt.region_mask", sources=[], optional=True)
has_nvcc = sys.platform == "linux" and shutil.which(os.environ.get("CUDACXX", "nvcc"))
setup(ext_modules=[kernel] if has_nvcc else [], cmdclass={"build_ext": CMakeBuild})
