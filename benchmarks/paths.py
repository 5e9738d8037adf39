"""Each flag, input format and output format beside the plain job, in CPU time for a byte of text.

The plain job is GPT-2 on 40 MB of english's JSON Lines, to a .bin file.
Start-up is measured on ten documents and taken off.
"""

import csv
import gzip
import json
import shlex
import subprocess
import sys
import tarfile
import tempfile
from itertools import islice
from pathlib import Path

from inputs import corpus, tokenizer
from processes import GPT2, TOKCLI, cost_of, remove_outputs

_DOCUMENTS = {"all": 10_000, "few": 1000, "start": 10}
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
_FLAGS = (
    *("--bos", "--literal-special", "--errors replace", "--checksum sha256", "--shard-tokens 1M", "--val-fraction 0.1"),
    *("--resume", "--slice 0/1", "--shuffle", "--weight a.jsonl=0.999", "--max-tokens 10G", "--template '{id} {text}'"),
    *("--max-length 2000", "--min-length 5", "--max-length 512 --overflow split", "--dropout 0.1"),
)
_ROW_FLAGS = ("--keep id", "--max-length 2048 --pad --pad-token !", "--pack 4096", "--chunk 512", "--offsets")
_INPUTS = ("a.txt", "a.txt --unit line", "a.txt --unit paragraph", "a.json", "a.csv", "a.parquet", "a.arrow")
_INPUTS += ("a.jsonl.gz", "a.jsonl.zst", "a.tar", "files", "wide.txt")
_OUTPUTS = ("out.txt", "out.txt --format tokens", "out.jsonl", "out.parquet", "out.npy", "out.bin.zst", "out.ds")
_OUTPUTS += ("out.bin --format llmc", "out --format megatron")
# Each path has its name, its command, and whether it is so slow that a tenth of the text will do.
PATHS = [
    ("plain", "encode a.jsonl -o out.bin", False),
    *((f"`{flags}`", f"encode a.jsonl -o out.bin {flags}", False) for flags in _FLAGS),
    *((f"`{flags}`, to JSON Lines", f"encode a.jsonl -o out.jsonl {flags}", False) for flags in _ROW_FLAGS),
    ("`--count`", "encode a.jsonl --count", False),
    ("pairs, to JSON Lines", "encode pairs.jsonl --target-field other -o out.jsonl", False),
    ("`--chat`, to JSON Lines", "encode chats.jsonl --chat-template chat.jinja -o out.jsonl", False),
    *((f"from `{name}`", f"encode {name} -o out.bin", False) for name in _INPUTS),
    *((f"to `{name}`", f"encode a.jsonl -o {name}", False) for name in _OUTPUTS),
    ("superwords", "encode a.jsonl -o out.bin -t ../superwords.json", False),
    ("CLIP", "encode a.jsonl -o out.bin -t ../clip.json", False),
    ("a pattern with a leading `\\b`", "encode a.jsonl -o out.bin -t ../boundary.json", True),
    ("XLM", "encode a.jsonl -o out.bin -t ../xlm/", True),
    ("`decode`", "decode gpt2.bin -o out.txt", False),
    ("`decode`, CLIP", "decode clip.bin -o out.txt -t ../clip.json", False),
    ("`inspect --corpus`", "inspect --corpus a.jsonl", False),
]
_RECIPES = {
    "superwords.json": "--superwords 2000",
    "clip.json": "--preset clip",
    "boundary.json": r"--pattern ' ?\b\w+|\s+|[^\w\s]+'",
    "xlm/": "--preset xlm",
}


def write_inputs(directory: Path, count: int) -> None:
    import pyarrow.feather
    import pyarrow.parquet

    with corpus("english.jsonl").open() as stream:
        records = list(map(json.loads, islice(stream, count)))
    texts = [record["text"] for record in records]
    pairs = [{"text": text[: len(text) // 2], "other": text[len(text) // 2 :]} for text in texts]
    chats = [
        {"messages": [{"role": "user", "content": pair["text"]}, {"role": "assistant", "content": pair["other"]}]}
        for pair in pairs
    ]
    (directory / "files").mkdir(parents=True)
    for name, values in (("a", records), ("pairs", pairs), ("chats", chats)):
        (directory / f"{name}.jsonl").write_text("".join(json.dumps(value) + "\n" for value in values))
    lines = (directory / "a.jsonl").read_bytes()
    (directory / "a.jsonl.gz").write_bytes(gzip.compress(lines, 1))
    (directory / "a.jsonl.zst").write_bytes(pyarrow.compress(lines, "zstd", asbytes=True))
    (directory / "a.json").write_text(json.dumps(records))
    (directory / "a.txt").write_text("".join(texts), encoding="utf-8")
    (directory / "wide.txt").write_text("".join(texts), encoding="utf-16")
    (directory / "chat.jinja").write_text(_TEMPLATE)
    with (directory / "a.csv").open("w", encoding="utf-8", newline="") as table:
        csv.writer(table).writerows([("id", "text"), *enumerate(texts)])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), directory / "a.parquet", 1000)
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(records), directory / "a.arrow", chunksize=1000)
    for number, text in enumerate(texts):
        (directory / f"files/{number}.txt").write_text(text, encoding="utf-8")
    with tarfile.open(directory / "a.tar", "w") as archive:
        archive.add(directory / "files", "files")


def cpu_seconds(command: str, directory: Path) -> float:
    eos = ["--eos"] * command.startswith("encode")
    arguments = ["env", "-C", directory, TOKCLI, *shlex.split(command), *eos, "-j", "1"]
    remove_outputs(directory)
    return cost_of(arguments, TOKCLI_TOKENIZER=str(tokenizer(GPT2))).cpu_seconds


def main(scratch: Path) -> None:
    for name, count in _DOCUMENTS.items():
        subprocess.run([sys.executable, __file__, scratch / name, str(count)], check=True)
    for name, flags in _RECIPES.items():
        cost_of(
            [
                TOKCLI,
                "train",
                scratch / "few/a.jsonl",
                "--vocab-size",
                16_000,
                *shlex.split(flags),
                "-o",
                f"{scratch}/{name}",
            ]
        )
    for name in ("all", "start"):
        for command in ("encode a.jsonl -o gpt2.bin", "encode a.jsonl -o clip.bin -t ../clip.json"):
            cpu_seconds(command, scratch / name)
    costs = {}
    print("| Path | Nanoseconds a byte | Over the plain job |\n|---|---|---|")
    for name, command, is_slow in PATHS:
        directory = scratch / ("few" if is_slow else "all")
        seconds = min(cpu_seconds(command, directory) for _ in range(3 if name == "plain" else 1))
        costs[name] = (seconds - cpu_seconds(command, scratch / "start")) / (directory / "a.txt").stat().st_size
        print(f"| {name} | {costs[name] * 1e9:.1f} | {costs[name] / costs['plain']:.1f} |", flush=True)


if __name__ == "__main__" and len(sys.argv) > 1:
    write_inputs(Path(sys.argv[1]), int(sys.argv[2]))
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
