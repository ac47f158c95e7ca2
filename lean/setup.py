"""The distribution `hrvrl-fast-lean`: the same package as `hrvrl-fast`, with only the dependencies of inference.

pip cannot omit a required dependency, so the installation without PyTorch needs metadata of its own. Everything else
is read from the checkout's pyproject.toml.
"""

import tomllib
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path("..")
settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
project = settings["project"]
lines = (ROOT / "requirements-lean.txt").read_text("utf-8").splitlines()

setup(
    name=f"{project['name']}-lean",
    version=project["version"],
    description="Run exported HRVRL models on fundus photographs, without PyTorch",
    license_expression=project["license"],
    python_requires=project["requires-python"],
    install_requires=[line for line in lines if not line.startswith("#")],
    packages=find_packages(ROOT, **settings["tool"]["setuptools"]["packages"]["find"]),
    package_dir={"hrvrl_fast": (ROOT / "hrvrl_fast").as_posix()},
    package_data=settings["tool"]["setuptools"]["package-data"],
    entry_points={"console_scripts": [f"{name} = {target}" for name, target in project["scripts"].items()]},
)
