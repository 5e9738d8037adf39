"""The memory and the time of --with-weights on a made-up checkpoint, beside those of copying it.

Usage: python benchmarks/weights.py [GIGABYTES [DIRECTORY]]. It needs twice that much room, and 8 GB is the default.
"""

import json
import math
import os
import shutil
import sys
import tempfile
from pathlib import Path

from processes import TOKCLI, cost_of, remove_outputs

_CORPORA = Path(__file__).resolve().parent.parent / "corpora"
_ROWS, _WIDTH = 151_936, 2560  # as in Qwen3-4B, whose weights take 8 GB
_ADDED = 1000
_SHARDS = 3


def write_shard(path: Path, shapes: dict[str, list[int]]) -> None:
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    block = os.urandom(1 << 22).translate(bytes(byte & 0xBF for byte in range(256)))  # No value is infinite.
    with path.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for done in range(0, end, len(block)):
            stream.write(block[: end - done])


def write_model(path: Path, gigabytes: float) -> None:
    """The tokenizer is small, and unused tokens fill it up to Qwen's size."""
    tokens = _ROWS - 267
    cost_of([TOKCLI, "train", _CORPORA / "prose.txt", "--vocab-size", 2000, "-o", f"{path}/"])
    document = json.loads((path / "tokenizer.json").read_text(encoding="utf-8"))
    vocab = document["model"]["vocab"]
    vocab |= {f"unused{id_}": id_ for id_ in range(len(vocab), tokens)}
    (path / "tokenizer.json").write_text(json.dumps(document), encoding="utf-8")
    width = max(round(_WIDTH * min(gigabytes / 8, 1)), 1)
    shapes = [("model.embed_tokens.weight", [_ROWS, width])]
    layers = round((gigabytes * 1e9 / 2 - _ROWS * width) / (9728 * width))
    shapes += [(f"model.layers.{layer}.mlp.up_proj.weight", [9728, width]) for layer in range(layers)]
    places = {}
    for number in range(_SHARDS):
        write_shard(path / (name := f"model-{number}.safetensors"), part := dict(shapes[number::_SHARDS]))
        places |= dict.fromkeys(part, name)
    (path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (path / "config.json").write_text(json.dumps({"vocab_size": _ROWS, "hidden_size": width}))


def main(gigabytes: str = "8", directory: str | None = None) -> None:
    with tempfile.TemporaryDirectory(dir=directory) as name:
        model, out = Path(name) / "model", Path(name) / "out"
        if shutil.disk_usage(name).free < 2.1e9 * float(gigabytes):
            sys.exit(f"{name} has too little room; name another directory")
        write_model(model, float(gigabytes))
        # tokcli ends only when the disk has its output, which cp leaves to the system.
        copy = ["sh", "-c", 'cp -R --reflink=never "$0" "$1"', model, out]
        synced = [*copy[:2], f'{copy[2]} && sync "$1"/*', *copy[3:]]
        adapt = [TOKCLI, "train", _CORPORA / "code.txt", "--extend", model, "--add", _ADDED, "--with-weights"]
        costs = {}
        for label, command in {"cp": copy, "cp and sync": synced, "--with-weights": [*adapt, "-o", f"{out}/"]}.items():
            os.sync()
            costs[label] = cost_of(command)
            remove_outputs(Path(name))
    print(f"| {gigabytes} GB | Time | Against cp | Against cp and sync | Peak memory |\n|---|---|---|---|---|")
    for label, cost in costs.items():
        ratios = " | ".join(f"{cost.seconds / costs[other].seconds:.2f}" for other in ("cp", "cp and sync"))
        print(f"| {label} | {cost.seconds:.2f} s | {ratios} | {cost.megabytes:.0f} MB |")


if __name__ == "__main__":
    main(*sys.argv[1:])
