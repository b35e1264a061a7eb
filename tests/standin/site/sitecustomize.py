"""Python imports this as it starts. In a rank, it installs the stand-in once raypar has loaded its groups."""

import importlib.util
import os
import sys


class AfterImport:
    def find_spec(self, name, path=None, target=None):
        if name != "raypar.comm.groups" or "RANK" not in os.environ:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        load = spec.loader.exec_module

        def load_and_install(module):
            load(module)
            importlib.import_module("tests.standin").install()

        spec.loader.exec_module = load_and_install
        return spec


sys.meta_path.insert(0, AfterImport())
