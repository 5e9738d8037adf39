"""What users ran with a released tokcli. Run this file with that release installed to record the results.

The recordings in pinned.json and stored/ are of commit 08b3d93. They are added to, and never made again.
"""

import csv
import gzip
import hashlib
import inspect
import json
import pickle
import random
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tokcli

HERE = Path(__file__).parent
STORED, PINNED = HERE / "stored", HERE / "pinned.json"

COMMANDS = [
    "train prose.txt code.txt --vocab-size 500 -o out/t.json",
    "train large.txt --preset llama --vocab-size 700 --weight large.txt=0.5 -o out/t.json",
    "train large.jsonl --model wordpiece --vocab-size 700 -o out/t.json",
    "train large.txt --unit file --max-words 300 --vocab-size 400 -o out/t.json",
    "train code.txt --extend bpe.json --add 20 -o out/t.json",
    "train code.txt --prune bpe.json --vocab-size 400 -o out/t.json",
    "train large.txt --slice 1/3 --save-counts out/counts",
    "train en-fr.tsv --field 2 --dictionary-for bpe.json -o out/t.json",
    "encode prose.txt -t bpe.json",
    "encode large.txt -t llama.json --unit file --format tokens",
    "encode large.txt -t bpe.json --unit paragraph --count",
    "encode large.txt -t llama.json --eos -o out/a.bin",
    "encode large.jsonl -t bpe.json --eos --shard-tokens 300000 --val-fraction 0.05 --format npy -o out/",
    "encode large.jsonl.gz large.csv large.json -t bpe.json --bos --format llmc",
    "encode large.txt -t bpe.json --eos --format megatron --shard-tokens 500000 -o out/a",
    "encode small -t bpe.json --eos --val-fraction 0.1 -o out/train.bin",
    "encode large.txt -t bpe.json --slice 1/3 --unit line --eos -o out/a.bin",
    "encode large.txt -t bpe.json --unit file --max-length 50 --eos",
    "encode large.jsonl -t bpe.json --dropout 0.1 --seed 3 --shard-tokens 900000 -o out/a.jsonl",
    "encode documents.jsonl -t bpe.json --max-length 12 --pad --bos --eos",
    "encode prose.txt -t llama.json --offsets --max-length 20 --eos",
    "encode chats.jsonl -t bpe.json --chat-template chat.jinja --eos --resume -o out/a.jsonl",
    "encode en-fr.tsv -t bpe.json --field 1 --target-field 2 --eos --max-length 24 --resume -o out/a.jsonl",
    "encode prose.txt --target prose.txt -t bpe.json --target-tokenizer llama.json --min-length 1",
    "decode shards -t llama.json",
    "decode megatron.bin -t bpe.json --skip-special -o out/a.txt",
    "decode --text '[300, 301]' -t bpe.json --cleanup",
    "convert bpe.json out/a.tiktoken",
    "convert llama.json out/a.model",
    "inspect bpe.json llama.json --corpus large.txt --corpus small --unit file --text Hello --json",
]
# These wrote the files in stored/.
_STORING = [
    "train prose.txt code.txt --vocab-size 600 -o bpe.json",
    "train prose.txt --preset llama --vocab-size 700 --min-frequency 1 -o llama.json",
    "train prose.txt --preset bert --vocab-size 700 -o bert.json",
    "train prose.txt --model unigram --vocab-size 800 -o unigram.json",
    "train prose.txt --preset xlm --lang fr --vocab-size 900 -o xlm/",
    "train prose.txt --preset llama --save-counts prose.counts",
    "encode prose.txt -t llama.json --format bin --shard-tokens 700 --no-add-special -o shards/",
    "encode prose.txt -t bpe.json --eos --format megatron -o megatron",
    "convert bpe.json bpe.tiktoken",
    "convert llama.json llama.model",
]
PICKLED = ["bpe.json", "bert.json", "unigram.json", "llama.model", "bpe.tiktoken", "xlm"]
SAMPLE = "L'été, the ferry 猫 left at 12:30 </s>"
BATCHES = {
    "shuffled": ("causal_batches", ["large.jsonl", "prose.txt"], {"length": 4096, "shuffle": 500, "seed": 1}),
    "one long document": ("causal_batches", "large.txt", {"length": 16384, "unit": "file"}),
    "padded table": ("padded_batches", "large.csv", {"batch_size": 700, "max_length": 30}),
    "ranks": ("padded_batches", "large.json", {"batch_size": 300, "max_length": 30, "rank": 1, "world_size": 2}),
}


def lay_out(directory):
    """Copy the stored files, and add inputs of several blocks each."""
    shutil.copytree(STORED, directory, dirs_exist_ok=True)
    rng, words = random.Random(0), (STORED / "prose.txt").read_text(encoding="utf-8").split()
    texts = [" ".join(rng.choices(words, k=rng.choice([0, 3, 20, 90]))) for _ in range(16_000)]
    (directory / "large.txt").write_text("\n".join(texts), encoding="utf-8")
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    (directory / "large.jsonl").write_bytes(lines)
    (directory / "large.jsonl.gz").write_bytes(gzip.compress(lines, 0, mtime=0))
    (directory / "large.json").write_text(json.dumps([{"text": text} for text in texts], indent=1))
    with (directory / "large.csv").open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows([("id", "text"), *enumerate(texts)])
    (directory / "small").mkdir()
    for number, text in enumerate(texts[:200]):
        (directory / f"small/{number}.txt").write_text(text, encoding="utf-8")
    (directory / "chat.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}")


def digests(stdout, directory):
    files = {path.name: path.read_bytes() for path in sorted((directory / "out").iterdir())}
    return {name: hashlib.sha256(data).hexdigest()[:16] for name, data in {"stdout": stdout, **files}.items()}


def exported_api():
    """Each exported name's parameters, and those of each class's public members."""

    def parameters(value):
        listed = inspect.signature(value).parameters.values() if inspect.isfunction(value) else ()
        return [f"{one.name} {one.kind.name} {'' if one.default is one.empty else repr(one.default)}" for one in listed]

    api = {}
    for name in tokcli.__all__:
        value = getattr(tokcli, name)
        api[name] = parameters(value.__init__ if name == "Trainer" else value)
        members = [*vars(value), *getattr(value, "__annotations__", ())] if inspect.isclass(value) else []
        api |= {f"{name}.{member}": parameters(vars(value).get(member)) for member in members if member[0] != "_"}
    return api


def flags():
    from tokcli.cli.main import COMMANDS, command_named

    options = ((name, spec) for name in COMMANDS for spec in command_named(name).declared().values())
    return {f"{name} {flag}": [spec.kind.__name__, *spec.choices] for name, spec in options for flag in spec.flags}


def batches_named(name, **upgrade):
    function, source, options = BATCHES[name]
    return getattr(tokcli, function)("bpe.json", source, **{"batch_size": 4} | upgrade | options)


def digest_of_batches(batches):
    return hashlib.sha256(b"".join(batch["input_ids"].tobytes() for batch in batches)).hexdigest()[:16]


def _run(command, directory):
    arguments = [sys.executable, "-P", "-m", "tokcli", *shlex.split(command)]
    return subprocess.run(arguments, cwd=directory, stdout=subprocess.PIPE, check=True).stdout


def _record(directory):
    import contextlib

    for command in _STORING:
        _run(command, STORED)
    lay_out(directory)
    pinned = {"api": exported_api(), "flags": flags(), "commands": {}, "pickles": {}, "positions": {}}
    for command in COMMANDS:
        (directory / "out").mkdir()
        pinned["commands"][command] = digests(_run(command, directory), directory)
        shutil.rmtree(directory / "out")
    for name in PICKLED:
        tokenizer = tokcli.load(STORED / name)
        pinned["pickles"][name] = tokenizer.encode(SAMPLE)
        (STORED / f"{name}.pickle").write_bytes(pickle.dumps(tokenizer))
    with contextlib.chdir(directory):
        for name in BATCHES:
            running = iter(batches := batches_named(name))
            first = digest_of_batches(next(running) for _ in range(13))
            pinned["positions"][name] = {"first": first, "state": batches.state_dict()}
            pinned["positions"][name]["rest"] = digest_of_batches(running)
    (STORED / "positions.json.gz").write_bytes(gzip.compress(json.dumps(pinned.pop("positions")).encode(), mtime=0))
    PINNED.write_text(json.dumps(pinned, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        _record(Path(scratch))
