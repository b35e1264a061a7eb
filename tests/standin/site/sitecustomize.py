"""Python imports this as it starts. It installs each part of the stand-in as the program imports what needs that."""

import importlib.util
import pkgutil
import sys

BEFORE = {
    "torch._C": "native_module:load",
    "torch.cuda": "cuda:install",
    "torch.distributed.distributed_c10d": "torch_nccl:install",
    "raypar.comm.cuda.cupy_nccl": "cupy_nccl:offer",
}
AFTER = {
    "torch": "kernels:install",
    "raypar.comm.cuda.runtime": "cuda:admit_raypar",
    "raypar.comm.cuda.cupy_check": "cupy_nccl:admit",
    "raypar.comm.cuda.cupy_nccl": "cupy_nccl:withdraw",
}


def run(step):
    if step is not None:
        pkgutil.resolve_name(f"tests.standin.{step}")()


class Installer:
    is_searching = False

    def find_spec(self, name, path=None, target=None):
        if self.is_searching or name not in BEFORE | AFTER:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        create, execute = spec.loader.create_module, spec.loader.exec_module
        spec.loader.create_module = lambda spec: (run(BEFORE.get(name)), create(spec))[1]
        spec.loader.exec_module = lambda module: (execute(module), run(AFTER.get(name)))[0]
        return spec


sys.meta_path.insert(0, Installer())
