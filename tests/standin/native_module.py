"""Importing what `build` has compiled, as `standin_native`."""

import importlib.util
import os
import sys


def load():
    spec = importlib.util.spec_from_file_location("standin_native", os.environ["STANDIN_LIBRARY"])
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
