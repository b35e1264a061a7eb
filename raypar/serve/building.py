"""The builder of the ready-made application.

No `from __future__ import annotations` here: Serve recognises the builder's pydantic argument only as a real class.
"""

from typing import Any

from ray import serve

from raypar.serve.arguments import Arguments
from raypar.serve.deploying import blueprint_for, deploy
from raypar.serve.server import Server
from raypar.serve.updating import DEPLOYMENT

SPARE_REQUESTS = 64  # Serve lets in more than the queue holds, so that a refusal is the replica's, in OpenAI's shape.


def application(arguments: Arguments) -> serve.Application:
    """Build the application that serves a causal language model with OpenAI's routes, or a classifier at /classify.

    For `serve run` and `serve deploy`, its import path is `raypar.serve:application`.
    """
    arguments = Arguments.model_validate(arguments)
    held = arguments.max_batch_size * arguments.layout.dp + arguments.max_queued
    options: dict[str, Any] = {"device": arguments.device, "cpus_per_rank": arguments.cpus_per_rank}
    options |= {
        "on_death": "replace",
        "spares": arguments.spares,
        "max_ongoing_requests": held + SPARE_REQUESTS,
        **({"num_replicas": arguments.replicas} if arguments.replicas else {}),
    }
    blueprint, rest = blueprint_for(arguments.layout, options)
    return deploy(type(DEPLOYMENT, (Server,), {"_blueprint": blueprint}), rest).bind(arguments)
