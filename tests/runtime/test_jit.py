import shutil
import subprocess
import sys
from pathlib import Path

from hrvrl_fast.runtime import jit

KERNEL = """
from hrvrl_fast.callee import add_offset
from hrvrl_fast.runtime.jit import jit_kernel, register_callees
register_callees(add_offset)
@jit_kernel
def run_kernel(value):
    return add_offset(value)
print(run_kernel(0), sum(run_kernel.stats.cache_hits.values()))
"""


def test_changing_a_callees_constant_invalidates_the_cached_kernel(tmp_path):
    package = tmp_path / "hrvrl_fast"
    (package / "runtime").mkdir(parents=True)
    (package / "__init__.py").touch()
    shutil.copy(Path(jit.__file__), package / "runtime")
    (package / "kernel.py").write_text(KERNEL)
    (package / "callee.py").write_text("from hrvrl_fast.constants import OFFSET\ndef add_offset(x): return x + OFFSET")
    outputs = []
    for offset in 1, 1, 2:
        (package / "constants.py").write_text(f"OFFSET = {offset}")
        command = [sys.executable, "-B", "-c", "import hrvrl_fast.kernel"]
        outputs.append(subprocess.check_output(command, cwd=tmp_path, text=True).split())
    assert outputs == [["1", "0"], ["1", "1"], ["2", "0"]]
