"""`raypar serve`: a model behind HTTP, until Ctrl-C."""

import contextlib
import io
import logging
import os
import signal
import sys
import threading
from typing import Annotated, Any

import typer

from raypar.cli.common import plain_errors, read_layout
from raypar.errors import RayparError, UsageError
from raypar.patches import ray_internals
from raypar.util.extras import require_extra

NAME = "raypar"
STOP_SECONDS = 20.0  # After Ctrl-C, for the requests that are running.


def serve(
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face hub, a folder on every node, or a URL.")],
    layout: Annotated[str, typer.Option("--layout", "-l", help="Of each replica, such as tp=2; or a file.")] = "dp=1",
    host: Annotated[str, typer.Option(help="0.0.0.0 listens on every interface.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar="RAYPAR_API_KEY", help="Clients must send it.")] = None,
    no_api_key: Annotated[bool, typer.Option("--no-api-key", help="Serve beyond loopback even with no key.")] = False,
    replicas: Annotated[int, typer.Option(min=1)] = 1,
    device: Annotated[str, typer.Option(help="auto, cuda or cpu.")] = "auto",
    dtype: Annotated[str, typer.Option(help="auto is float32 on CPUs, and else the model's.")] = "auto",
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")] = None,
    served_name: Annotated[str | None, typer.Option(help="What clients call the model.")] = None,
    cpus_per_rank: Annotated[float | None, typer.Option(help="CPUs, and threads, for each rank.")] = None,
    max_batch_size: Annotated[int | None, typer.Option(help="Sequences in a running batch; 16.")] = None,
    max_queued: Annotated[int | None, typer.Option(help="Sequences that may wait in a replica; 128.")] = None,
    max_context: Annotated[int | None, typer.Option(help="Tokens in a sequence, if fewer than the model's.")] = None,
    max_body_bytes: Annotated[int | None, typer.Option(help="The largest request; 1 MiB, or 20 with images.")] = None,
    on_death: Annotated[str, typer.Option(help="replace; or shrink, to go on with fewer ranks.")] = "replace",
    spares: Annotated[int | None, typer.Option(help="Processes that wait to take a dead rank's place; 0.")] = None,
    cache_bytes: Annotated[int | None, typer.Option(help="The size of each rank's key-value cache.")] = None,
    speculate: Annotated[bool, typer.Option(help="Guess tokens where that pays. The answers are the same.")] = True,
    draft: Annotated[str | None, typer.Option(help="A smaller model that guesses them.")] = None,
    adapter: Annotated[list[str] | None, typer.Option(help="NAME=FOLDER of a LoRA adapter; may be repeated.")] = None,
) -> None:
    """Serve a model that generates, embeds, reranks or classifies, with OpenAI's routes."""
    given = {name: value for name, value in locals().items() if value is not None and name not in ("host", "port")}
    with plain_errors():
        if api_key:
            _hide_from_command_line(api_key)
        given["layout"] = read_layout(layout)
        if os.path.isdir(model):
            given |= {"model": os.path.abspath(model), "served_name": served_name or model}
        if draft and os.path.isdir(draft):
            given["draft"] = os.path.abspath(draft)
        given["adapters"] = dict(map(_named_folder, given.pop("adapter", ())))
        require_extra("serve")
        require_extra("models")
        _run(_checked(given), host, port)


def _named_folder(text: str) -> tuple[str, str]:
    name, _, folder = text.partition("=")
    if not name or not os.path.isdir(folder := os.path.expanduser(folder)):
        raise UsageError(f"--adapter takes a name and a folder that exists, as in team-a=./adapter, not {text!r}.")
    return name, os.path.abspath(folder)


def _hide_from_command_line(key: str) -> None:
    """Take the key out of this process's title, which any user of the machine can read with `ps`."""

    if any(key in word for word in sys.argv):
        sys.argv = [word.replace(key, "...") if word.endswith(key) else word for word in sys.argv]
        ray_internals.set_process_title(" ".join(sys.argv))


def _checked(given: dict[str, Any]) -> Any:
    import pydantic

    from raypar.serve import Arguments

    try:
        return Arguments(**given)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"--{str(first['loc'][0]).replace('_', '-')}: {first['msg']}.") from None


def _run(arguments: Any, host: str, port: int) -> None:
    from ray import serve as ray_serve

    from raypar.cluster.embedded import ensure_ray
    from raypar.serve.openai.api_key import key_for
    from raypar.serve.openai.builder import build
    from raypar.serve.openai.server import describe_model
    from raypar.serve.runner import deploy_now, start

    key_for(arguments, host)
    task = describe_model(arguments.model, arguments.revision)[2]
    ensure_ray()
    built = build(arguments, graceful_shutdown_timeout_s=STOP_SECONDS)
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        if start(host, port, logging_config={"log_level": "WARNING"}):
            stack.callback(_shut_down_if_unused)
        elif NAME in ray_serve.status().applications:
            raise UsageError(f"This cluster has a Serve application named {NAME!r} already. Stop that one first.")
        stack.callback(ray_serve.delete, NAME)
        print(f"Loading {arguments.model} on {arguments.layout} ...", flush=True)
        try:
            deploy_now(built, name=NAME)
        except RuntimeError as error:
            raise RayparError(str(error)) from None
        address = (
            f"http://{f'[{host}]' if ':' in host else host}:{port}{'/classify' if task.name == 'classify' else '/v1'}"
        )
        print(f"Serving {arguments.served_name or arguments.model} at {address}. Ctrl-C stops it.", flush=True)
        threading.Event().wait()


def _shut_down_if_unused() -> None:
    import ray
    from ray import serve as ray_serve

    if not ray_serve.status().applications:
        # Serve's controller ends by killing itself, which Ray prints here as failed tasks until it is disconnected.
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            ray_serve.shutdown()
            ray.shutdown()
