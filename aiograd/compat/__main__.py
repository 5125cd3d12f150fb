"""`python -m aiograd.compat script.py ...` runs a program, or with `-m` a module, on aiograd in place of PyTorch."""

import argparse
import runpy
import sys
from pathlib import Path

from aiograd.compat import install


def _main() -> None:
    parser = argparse.ArgumentParser("python -m aiograd.compat", description=__doc__)
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module's name")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.is_module and not Path(options.program).exists():
        parser.error(f"there is no file {options.program!r}; for a module, put -m before its name")
    install()
    sys.argv[:] = sys.argv[len(sys.argv) - len(options.arguments) - 1 :] if options.arguments else [options.program]
    if options.is_module:
        runpy.run_module(options.program, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(options.program).resolve().parent)  # as `python script.py` has it
        runpy.run_path(options.program, run_name="__main__")


if __name__ == "__main__":
    _main()
