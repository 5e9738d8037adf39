"""Run a module with another build of the kernels.

usage: with_kernels.py LIBRARY MODULE [ARGUMENT...]
"""

import importlib.util
import runpy
import sys

NAME = "tokcli.engine.kernels._native"

library, module = sys.argv[1:3]
spec = importlib.util.spec_from_file_location(NAME, library)
assert spec and spec.loader
sys.modules[NAME] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[NAME])
sys.argv[:3] = [module]
runpy.run_module(module, run_name="__main__", alter_sys=True)
