"""The builder of the ready-made application.

No `from __future__ import annotations` here: Serve recognises the builder's pydantic argument only as a real class.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SecretStr
from ray import serve

from raypar.layout.model import Layout
from raypar.serve.deploying import blueprint_for, deploy
from raypar.serve.server import Server
from raypar.serve.web import MOST_BODY_BYTES

SPARE_REQUESTS = 64  # Serve lets in more than the queue holds, so that a refusal is the replica's, in OpenAI's shape.


class Arguments(BaseModel):
    """The arguments of `application`, which are also the options of `raypar serve`."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True, coerce_numbers_to_str=True)

    model: Annotated[str, Field(min_length=1, description="A name on the Hugging Face hub, or a folder on every node.")]
    layout: Annotated[Layout, Field(description="Of each replica.")] = Layout()
    replicas: Annotated[int | None, Field(ge=1, description="1, unless Serve's config has autoscaling.")] = None
    device: Annotated[Literal["auto", "cuda", "cpu"], Field(description="As for `launch`.")] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        Field(description="auto is float32 on CPUs, and else the model's."),
    ] = "auto"
    revision: Annotated[str | None, Field(description="A branch, tag or commit on the hub.")] = None
    served_name: Annotated[str | None, Field(description="What clients call the model. By default, `model`.")] = None
    api_key: Annotated[
        SecretStr | None, Field(min_length=1, description="By default, the replicas' RAYPAR_API_KEY, if set.")
    ] = None
    cpus_per_rank: Annotated[float | None, Field(gt=0, description="As for `launch`.")] = None
    max_batch_size: Annotated[int, Field(ge=1, description="Sequences in one dp replica's running batch.")] = 16
    max_queued: Annotated[int, Field(ge=0, description="Sequences that may wait in a replica. More get 503.")] = 128
    max_context: Annotated[int | None, Field(ge=2, description="Tokens in a sequence, if fewer than the model's.")] = (
        None
    )
    max_body_bytes: Annotated[int, Field(ge=1, description="A larger request gets 413.")] = MOST_BODY_BYTES


def application(arguments: Arguments) -> serve.Application:
    """Build the application that serves a causal language model with OpenAI's routes, or a classifier at /classify.

    For `serve run` and `serve deploy`, its import path is `raypar.serve:application`.
    """
    arguments = Arguments.model_validate(arguments)
    held = arguments.max_batch_size * arguments.layout.dp + arguments.max_queued
    options: dict[str, Any] = {"device": arguments.device, "cpus_per_rank": arguments.cpus_per_rank}
    options |= {
        "max_ongoing_requests": held + SPARE_REQUESTS,
        **({"num_replicas": arguments.replicas} if arguments.replicas else {}),
    }
    blueprint, rest = blueprint_for(arguments.layout, options)
    return deploy(type("Model", (Server,), {"_blueprint": blueprint}), rest).bind(arguments)
