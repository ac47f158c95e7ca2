import subprocess
import sys

import pytest

from hrvrl_fast.cli import main


@pytest.mark.parametrize("command", sorted(main.commands))
def test_every_command_help_contains_an_example(cli, command):
    assert f"  hrvrl-fast {command}" in cli(command, "--help").output


def test_help_imports_no_numerical_library():
    program = (
        "import sys; from hrvrl_fast.cli import main; main(['predict', '--help'], standalone_mode=False);"
        "print({'torch', 'numba', 'numpy', 'pandas', 'cv2', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("set()\n")


def test_missing_dependency_error_names_the_package(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "hrvrl_fast.jobs.import_model", None)
    assert "needs the package" in cli("import", __file__, "-o", tmp_path / "model", status=1).output
