"""Running commands in a subprocess that can import only the requirements of the installation without PyTorch."""

import json
import subprocess
import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.distribution.wheels import ROOT

LEAN_REQUIREMENTS = [
    line for line in (ROOT / "requirements-lean.txt").read_text().splitlines() if not line.startswith("#")
]

SCRIPT = """
import json, sys

setup, absent, commands = json.load(sys.stdin)
exec(setup)
sys.modules.update({name: None for name in absent if name not in sys.modules})
assert sys.modules["torch"] is None

from hrvrl_fast.cli import main

for command in commands:
    main(command, standalone_mode=False)
"""


def resolve_dependencies(requirements):
    names = set()
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            names |= {canonicalize_name(requirement.name)}
            names |= resolve_dependencies(metadata.requires(requirement.name) or ())
    return names


def run_lean_commands(commands, setup=""):
    """Run the code `setup`, block the import of every package outside the lean requirements, and run `commands`."""
    allowed = resolve_dependencies(LEAN_REQUIREMENTS) | {"hrvrl-fast"}
    owners = metadata.packages_distributions().items()
    absent = [name for name, packages in owners if not allowed & set(map(canonicalize_name, packages))]
    arguments = json.dumps([setup, absent, commands], default=str)
    process = subprocess.run([sys.executable, "-c", SCRIPT], input=arguments, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
