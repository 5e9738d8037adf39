"""`inspect --corpus` beside `encode` on the same text, and `convert` with its proof."""

import tempfile
from pathlib import Path

from inputs import corpus
from processes import TOKCLI, best_seconds
from race import tokenizer_path

_TARGETS = {"gpt2": "out.gguf", "qwen": "out/", "mistral": "out.model", "bert": "out/", "xlmr": "out.json"}


def main(scratch: Path) -> None:
    text = corpus("english.jsonl")
    print("| Tokenizer | `encode` | `inspect` | Share of `encode`'s speed | `convert` |\n|---|---|---|---|---|")
    for name, target in _TARGETS.items():
        if (model := tokenizer_path(name)).exists():
            encode = best_seconds([TOKCLI, "encode", text, "-t", model, "-o", scratch / "out.bin"], scratch)
            inspect = best_seconds([TOKCLI, "inspect", model, "--corpus", text], scratch)
            convert = best_seconds([TOKCLI, "convert", model, f"{scratch}/{target}"], scratch)
            print(
                f"| {name} | {encode:.2f} s | {inspect:.2f} s | {encode / inspect:.0%} | {convert:.1f} s to {target} |",
                flush=True,
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
