"""The sizes of three published models, and files of their weights that are all holes, and so take no disk."""

import json

import torch
import transformers

FILE_BYTES = 1 << 30  # Each read maps a whole file, which counts against any limit on memory.
_LLAMA = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 8192}
CONFIGS = {
    "Llama-3-8B": transformers.LlamaConfig(
        hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_attention_heads=32, **_LLAMA
    ),
    "Llama-3-70B": transformers.LlamaConfig(
        hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64, **_LLAMA
    ),
    "Qwen3-235B": transformers.Qwen3MoeConfig(
        vocab_size=151936,
        hidden_size=4096,
        intermediate_size=12288,
        moe_intermediate_size=1536,
        num_hidden_layers=94,
        num_attention_heads=64,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        max_position_embeddings=40960,
    ),
}


def skeleton(name):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(CONFIGS[name], dtype=torch.bfloat16)


def write(name, folder):
    """As the hub has it. Returns the number of parameters."""
    model = skeleton(name)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    headers, size = [{}], 0
    for key, shape in _published(model):
        if size > FILE_BYTES:
            headers, size = [*headers, {}], 0
        headers[-1][key] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size := size + 2 * shape.numel()]}
    homes = {}
    for number, header in enumerate(headers, 1):
        file = f"model-{number:05}-of-{len(headers):05}.safetensors"
        homes |= dict.fromkeys(header, file)
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with open(folder / file, "wb") as stream:
            stream.write(len(text).to_bytes(8, "little") + text)
            stream.truncate(stream.tell() + list(header.values())[-1]["data_offsets"][1])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    return model.num_parameters()


def _published(model):
    """The files hold each expert's matrices by themselves."""
    for key, tensor in model.state_dict().items():
        path, _, leaf = key.rpartition(".")
        if not path.endswith(".experts"):
            yield key, tensor.shape
            continue
        names = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        shape = torch.Size([tensor.size(1) // len(names), tensor.size(2)])
        yield from ((f"{path}.{number}.{name}.weight", shape) for number in range(len(tensor)) for name in names)
