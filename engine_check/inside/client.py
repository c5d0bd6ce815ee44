"""Stands in for `python -m MODULE OPTION...`, to run an engine's benchmark client without the GPU libraries."""

import runpy
import sys

from engine_check.inside import stand_ins

if __name__ == "__main__":
    stand_ins.install()
    sys.argv = sys.argv[2:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
