"""Ray Serve deployments in which each Serve replica is one world.

Start with `deployments`, which turns a class that lives on every rank into a deployment. Serve runs a `replica` in that
class's place, and the replica's `host` owns the world. `batcher` joins waiting requests into one call, and `web` has
what all HTTP answers share. The ready-made server of language models is in `openai/`.
"""

# ruff: noqa: E402
from raypar.extras import require_extra

require_extra("serve")

from raypar.serve.arguments import Arguments
from raypar.serve.batching import batch
from raypar.serve.building import application
from raypar.serve.deploying import deployment
from raypar.serve.running import run
from raypar.serve.updating import update_weights

__all__ = ["Arguments", "application", "batch", "deployment", "run", "update_weights"]
