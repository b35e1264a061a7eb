"""Continue a prompt with a sharded language model, printing the text as it is made.

python deploy/jobs/generate.py "PROMPT" [--model finetuned/model] [--layout tp=2] [--chat]
"""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

import transformers
from tokenizers.decoders import DecodeStream

import raypar


class Writer:
    """One instance on every rank."""

    def __init__(self, name: str, dtype: str | None) -> None:
        usual = "bfloat16" if raypar.current().device.type == "cuda" else "float32"
        self.model = raypar.nn.from_pretrained(name, dtype=dtype or usual)

    @raypar.one_result
    def write(self, prompt: list[int], **options: Any) -> Iterator[int]:
        for (token,) in raypar.nn.generate(self.model, [prompt], **options):
            yield token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layout", default="tp=2")
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu"])
    parser.add_argument("--ranks-per-gpu", type=int, default=1, help="to try a layout on fewer GPUs, slowly")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="float32 on CPUs, bfloat16 on GPUs")
    parser.add_argument("--chat", action="store_true", help="put the prompt in the model's chat template")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--seed", type=int)
    args = parser.parse_args()
    try:
        layout = raypar.Layout.parse(args.layout)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        if args.chat:
            messages = [{"role": "user", "content": args.prompt}]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        else:
            prompt = tokenizer(args.prompt).input_ids
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not prompt:
        parser.error("The prompt is empty.")
    text = DecodeStream(prompt, skip_special_tokens=True)  # It holds back a character until all its bytes are there.
    with raypar.launch(layout, device=args.device, ranks_per_gpu=args.ranks_per_gpu) as world:
        writer = world.spawn(Writer, args.model, args.dtype)
        print("" if args.chat else args.prompt, end="", flush=True)
        options = {"max_new_tokens": args.max_new_tokens, "temperature": args.temperature, "seed": args.seed}
        for token in writer.write.stream(prompt, **options):
            print(text.step(tokenizer.backend_tokenizer, token) or "", end="", flush=True)
        print()


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")
    try:
        main()
    except raypar.RayparError as error:
        sys.exit(f"{type(error).__name__}: {error}")
