"""Ray Serve deployments in which each Serve replica is one world.

Start with `deployments`, which turns a class that lives on every rank into a deployment. Serve runs a `replica` in that
class's place, and the replica's `host` owns the world. `batcher` joins waiting requests into one call, and `web` has
what all HTTP answers share. The ready-made server of language models is in `openai/`.
"""

# ruff: noqa: E402
from raypar.util.extras import require_extra

require_extra("serve")

from raypar.serve.batcher import batch
from raypar.serve.deployments import deployment
from raypar.serve.openai.arguments import Arguments
from raypar.serve.openai.builder import application
from raypar.serve.openai.weight_update import drop_adapter, load_adapter, update_weights
from raypar.serve.runner import run

__all__ = ["Arguments", "application", "batch", "deployment", "drop_adapter", "load_adapter", "run", "update_weights"]
