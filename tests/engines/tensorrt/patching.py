import sys
from contextlib import contextmanager

import pytest

from hrvrl_fast.engines.tensorrt import masking, packages


@contextmanager
def install_double(gpu, package="tensorrt"):
    """Replace pycuda and the TensorRT module `package` with the doubles of `gpu`, and hide the masking kernel."""
    packages._open_gpu.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        for name, module in gpu.create_modules(package).items():
            patch.setitem(sys.modules, name, module)
        patch.setattr(masking, "LIBRARY", masking.LIBRARY.with_name("absent"))
        try:
            yield gpu
        finally:
            packages._open_gpu.cache_clear()
