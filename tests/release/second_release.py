"""What users stored with tokcli 0.2.0. Run this file with commit 00c048f installed to record it in stored-0.2/."""

import contextlib
import gzip
import hashlib
import json
import pickle
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from released import PICKLED, SAMPLE
from released import STORED as FIRST

import tokcli

STORED = Path(__file__).parent / "stored-0.2"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"

DATASETS = {
    "ds": "encode prose.txt -t bpe.json --eos --format ds --val-fraction 0.3 -o ds/",
    "mixed": "encode prose.txt code.txt -t bpe.json --unit line --weight code.txt=2 --eos --format npy -o mixed/",
    "packed": "encode documents.jsonl -t bpe.json --pack 64 --format jsonl -o packed/",
    "spelled": "encode spelled.jsonl -t bpe.json --eos --format bin -o spelled/",
}
_COUNTING = "train prose.txt code.txt --save-counts words.counts"
FROM_COUNTS = "train words.counts --vocab-size 500 -o -"
# Each of these gives other batches under today's defaults, or stops.
BATCHES = {
    "lines": ("causal_batches", "prose.txt", {"length": 32, "shuffle": 10, "rank": 1, "world_size": 2}),
    "spelled": ("causal_batches", "spelled.jsonl", {"length": 16}),
    "template": ("padded_batches", "spelled.jsonl", {"template": "{text}</s>"}),
    "packed": ("padded_batches", "prose.txt", {"pack": 48}),
    "packed chat": ("padded_batches", "chats.jsonl", {"pack": 12, "chat": True, "chat_template": TEMPLATE}),
    "weights": ("causal_batches", ["prose.txt", "code.txt"], {"length": 32, "weights": [1, 2.5]}),
    "splits": ("causal_batches", "splits", {"length": 16}),
    "stored": ("padded_batches", "ds", {"pack": 200}),
}


def lay_out(directory):
    shutil.copytree(FIRST, directory, dirs_exist_ok=True)
    lines = (FIRST / "prose.txt").read_text(encoding="utf-8").splitlines()
    (directory / "spelled.jsonl").write_text("".join(json.dumps({"text": f"{line}<s>"}) + "\n" for line in lines))
    (directory / "splits").mkdir()
    shutil.copy(FIRST / "code.txt", directory / "splits/LICENSE")
    for name in ("train", "test"):
        shutil.copy(FIRST / "documents.jsonl", directory / f"splits/{name}.jsonl")


def batches_named(name):
    function, source, options = BATCHES[name]
    return getattr(tokcli, function)("bpe.json", source, batch_size=2, **options)


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def digest_of_batches(batches):
    return digest(b"".join(array.tobytes() for batch in batches for array in batch.values()))


def results(**upgrade):
    """The other things that a user may have pickled: what the Tokenizer's methods return, and a word model."""
    tokenizer, trainer = tokcli.load("bpe.json"), tokcli.Trainer(model="word", vocab_size=50)
    trainer.add_texts([SAMPLE])
    messages = [{"role": "user", "content": "Where to?"}, {"role": "assistant", "content": "The ferry."}]
    chat = tokenizer.encode_chat(messages, chat_template=TEMPLATE, eos=True, **upgrade)
    return tokenizer.encode_detailed(SAMPLE), tokenizer.chunks(SAMPLE, 8), chat, trainer.train()


def _run(command):
    arguments = [sys.executable, "-P", "-m", "tokcli", *shlex.split(command)]
    return subprocess.run(arguments, stdout=subprocess.PIPE, check=True).stdout


def _record():
    for command in (*DATASETS.values(), _COUNTING):
        _run(command)
    recorded = {"texts": {name: digest(_run(f"decode {name} -t bpe.json")) for name in DATASETS}, "positions": {}}
    recorded["trained"] = digest(_run(FROM_COUNTS))
    for name in BATCHES:
        running = iter(batches := batches_named(name))
        next(running), next(running)
        recorded["positions"][name] = {"state": batches.state_dict(), "rest": digest_of_batches(running)}
    for name in DATASETS:
        shutil.copytree(name, STORED / name)
    shutil.copy("words.counts", STORED)
    tokenizers = {name: tokcli.load(name) for name in PICKLED}
    recorded["ids"] = {name: tokenizer.encode(SAMPLE) for name, tokenizer in tokenizers.items()}
    (STORED / "tokenizers.pickle.gz").write_bytes(gzip.compress(pickle.dumps(tokenizers), mtime=0))
    (STORED / "results.pickle.gz").write_bytes(gzip.compress(pickle.dumps(results()), mtime=0))
    (STORED / "recorded.json.gz").write_bytes(gzip.compress(json.dumps(recorded).encode(), mtime=0))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        lay_out(Path(scratch))
        _record()
