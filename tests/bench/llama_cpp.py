"""llama.cpp as a peer. `micromamba create -p DIR -c conda-forge "llama.cpp=*=cpu*"` has it; put DIR/bin on PATH."""

import json
import shutil
import subprocess

PROGRAM = shutil.which("llama-batched-bench")


def write(model, path):
    """For timing only: it has no tokenizer, and the query and key weights stay in transformers' order."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, each in model.named_parameters():
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), each.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def step_seconds(path, sequences, prompt, tokens, threads):
    command = [PROGRAM, "-m", path, "-npl", sequences, "-npp", prompt, "-ntg", tokens, "-t", threads, "-tb", threads]
    command += ["-c", 256 * sequences, "--output-format", "jsonl"]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr
    (row,) = (json.loads(line) for line in done.stdout.splitlines() if line.startswith("{"))
    return row["t_tg"] / tokens
