"""What every measured process is started with."""

import os


def environment_for_child():
    """Some hosts pin OpenBLAS to older kernels than the CPU has, which would hold back only one side."""
    return {key: value for key, value in os.environ.items() if key not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
