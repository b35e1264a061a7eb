"""The options of the OpenAI application and of `raypar serve`."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, SecretStr

from raypar.layout.model import Layout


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
        SecretStr | None, Field(min_length=1, description="By default RAYPAR_API_KEY, here or on the replicas' nodes.")
    ] = None
    no_api_key: Annotated[bool, Field(description="Serve beyond loopback even with no key.")] = False
    cpus_per_rank: Annotated[float | None, Field(gt=0, description="As for `launch`.")] = None
    on_death: Annotated[Literal["replace", "shrink"], Field(description="As for `launch`.")] = "replace"
    spares: Annotated[
        int, Field(ge=0, description="Processes of each replica that wait to take a dead rank's place.")
    ] = 0
    cache_bytes: Annotated[int | None, Field(ge=1, description="As for `nn.Engine`.")] = None
    speculate: Annotated[bool, Field(description="As for `LLM`.")] = True
    draft: Annotated[str | None, Field(description="As for `LLM`.")] = None
    adapters: Annotated[dict[str, str], Field(description="By name, the folders of LoRA adapters, on every node.")] = {}
    max_batch_size: Annotated[int, Field(ge=1, description="Sequences in one dp replica's running batch.")] = 16
    max_queued: Annotated[int, Field(ge=0, description="Sequences that may wait in a replica. More get 503.")] = 128
    max_context: Annotated[int | None, Field(ge=2, description="Tokens in a sequence, if fewer than the model's.")] = (
        None
    )
    max_body_bytes: Annotated[
        int | None, Field(ge=1, description="A larger request gets 413. 1 MiB, or 20 for a model that takes images.")
    ] = None
