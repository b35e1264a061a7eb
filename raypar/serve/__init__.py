"""Ray Serve deployments in which each replica is one world."""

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
