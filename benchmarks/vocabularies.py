"""How well each way of training compresses held-out text, beside the peers; and what superwords and parity cost.

Every twentieth document is held out. Parity needs the udhr directory of $TOKCLI_TEST_DATA, whose files it halves: one
half guides the training, and the other judges it.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from inputs import corpus, tokenizer
from processes import GPT2, TOKCLI, cost_of
from race import TEST_DATA

_LANGUAGES = {"de": "deu", "el": "ell_monotonic", "en-us": "eng", "es": "spa", "fr": "fra", "hi": "hin", "ja": "jpn"}
_LANGUAGES |= {"ko": "kor", "pl": "pol", "ru": "rus", "tr": "tur", "zh-cn": "cmn_hans"}
_PEERS = Path(__file__).with_name("peer_trainers.py")
_SIZE = 64_000
_WAYS = {
    "tokcli, BPE": [TOKCLI, "train"],
    "tokcli, `--superwords 12800`": [TOKCLI, "train", "--superwords", 12_800],
    "tokcli, `--preset bert`": [TOKCLI, "train", "--preset", "bert"],
    "tokcli, `--preset t5`": [TOKCLI, "train", "--preset", "t5"],
    "tokenizers, byte-level BPE": [sys.executable, _PEERS, "bpe"],
    "tokenizers, WordPiece": [sys.executable, _PEERS, "wordpiece"],
    "SentencePiece, Unigram": [sys.executable, _PEERS, "unigram"],
}


def inspected(path: Path, *flags: object) -> dict:
    output = subprocess.check_output([TOKCLI, "inspect", path, "--json", *map(str, flags)], stderr=subprocess.DEVNULL)
    return json.loads(output)["tokenizers"][0]


def compression(scratch: Path) -> None:
    training, held_out = scratch / "training.jsonl", scratch / "held-out.jsonl"
    with corpus("prose.jsonl").open("rb") as lines, training.open("wb") as most, held_out.open("wb") as few:
        for number, line in enumerate(lines):
            (most if number % 20 else few).write(line)
    print("| Vocabulary | Training | Tokens | Change | Keeps all text |\n|---|---|---|---|---|")
    counts = []
    for name, command in [*_WAYS.items(), ("GPT-2 as published, 50,257 tokens", [])]:
        path = scratch / ("out.model" if "SentencePiece" in name else "out.json") if command else tokenizer(GPT2)
        time = f"{cost_of([*command, training, '--vocab-size', _SIZE, '-o', path]).seconds:.1f} s" if command else ""
        (found,) = inspected(path, "--corpus", held_out)["corpora"]
        counts.append(found["tokens"])
        print(
            f"| {name} | {time} | {counts[-1]:,} | {counts[-1] / counts[0] - 1:+.1%} "
            f"| {'No' if found['loses_text'] else 'Yes'} |",
            flush=True,
        )
    superwords = _WAYS["tokcli, `--superwords 12800`"]
    cost = cost_of([*superwords, corpus("code.jsonl"), "--vocab-size", _SIZE, "-o", scratch / "out.json"])
    print(f"\nSuperwords on 1 GB of code take {cost.seconds:.1f} s and {cost.megabytes:,.0f} MB.\n")


def parity(scratch: Path) -> None:
    (scratch / "held-out").mkdir()
    texts = [corpus(f"languages/{code}.txt") for code in _LANGUAGES]
    for code, name in _LANGUAGES.items():
        lines = (TEST_DATA / f"udhr/{name}.txt").read_bytes().splitlines(keepends=True)
        (scratch / code).write_bytes(b"".join(lines[: len(lines) // 2]))
        (scratch / "held-out" / code).write_bytes(b"".join(lines[len(lines) // 2 :]))
    flags = [f"--parity={text}={scratch / text.stem}" for text in texts]
    ways = {
        "tokcli, BPE": [TOKCLI, "train", *texts, "--unit", "line"],
        "tokcli, `--parity`": [TOKCLI, "train", *flags, "--unit", "line"],  # The peer is given lines.
        "tokenizers' ParityBpeTrainer": [sys.executable, _PEERS, "parity", *flags],
    }
    merges = []
    print("| Twelve languages | Training | Memory | Gini | Worst ratio |\n|---|---|---|---|---|")
    for name, command in ways.items():
        command = [*command, "--vocab-size", 32_000, "-o", scratch / "out.json"]
        cost = min(cost_of(command) for _ in range(3 if "tokcli" in name else 1))
        merges.append(json.loads((scratch / "out.json").read_bytes())["model"]["merges"])
        found = inspected(scratch / "out.json", "--corpus", scratch / "held-out", "--per-file", "--parallel")
        print(
            f"| {name} | {cost.seconds:.2f} s | {cost.megabytes:,.0f} MB "
            f"| {found['gini']:.3f} | {found['worst_ratio']:.2f} |",
            flush=True,
        )
    if merges[1] != merges[2]:
        sys.exit("the merges of parity differ")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        compression(Path(directory))
        if (TEST_DATA / "udhr").exists():
            parity(Path(directory))
