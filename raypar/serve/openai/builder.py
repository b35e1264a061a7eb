"""The builder of the ready-made application.

No `from __future__ import annotations` here: Serve recognises the builder's pydantic argument only as a real class.
"""

from typing import Any

from pydantic import SecretStr
from ray import serve

from raypar.serve.deployments import blueprint_for, deploy
from raypar.serve.openai.api_key import key_for
from raypar.serve.openai.arguments import Arguments
from raypar.serve.openai.server import OpenAIServer
from raypar.serve.openai.weight_update import DEPLOYMENT

SPARE_REQUESTS = 64  # Serve lets in more than the queue holds, so that a refusal is the replica's, in OpenAI's shape.


def application(arguments: Arguments) -> serve.Application:
    """Build the application that serves a model that generates, embeds, reranks or classifies, with OpenAI's routes.

    For `serve run` and `serve deploy`, its import path is `raypar.serve:application`.
    """
    return build(Arguments.model_validate(arguments))


def build(arguments: Arguments, **serve_options: Any) -> serve.Application:
    """Bind the server's deployment, with Serve's limits set from those of the queue."""
    if key := key_for(arguments, None):  # The replicas' nodes may lack this process's variable.
        arguments = arguments.model_copy(update={"api_key": SecretStr(key)})
    held = arguments.max_batch_size * arguments.layout.dp + arguments.max_queued
    options: dict[str, Any] = {"device": arguments.device, "cpus_per_rank": arguments.cpus_per_rank}
    options |= {
        "on_death": arguments.on_death,
        "spares": arguments.spares,
        "max_ongoing_requests": held + SPARE_REQUESTS,
        "max_constructor_retry_count": 1,  # A model that cannot be loaded will not load at the next try either.
        **serve_options,
        **({"num_replicas": arguments.replicas} if arguments.replicas else {}),
    }
    blueprint, rest = blueprint_for(arguments.layout, options)
    return deploy(type(DEPLOYMENT, (OpenAIServer,), {"_blueprint": blueprint}), rest).bind(arguments)
