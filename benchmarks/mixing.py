"""What shuffling and a slow server cost, beside the plain job on 1 GB."""

import subprocess
import sys
import tempfile
from pathlib import Path

from inputs import HOME, corpus, tokenizer
from processes import GPT2, TOKCLI, cost_of, remove_outputs

_SERVER = Path(__file__).resolve().parent.parent / "tests" / "servers.py"
_LATENCY = 0.05  # seconds, added to each request
_RUNS = 3


def parquet_files() -> Path:
    """Return a directory with the code as eight files of uncompressed Parquet, so that a whole gigabyte is fetched."""
    if not (path := HOME / "code-parquet").exists():
        subprocess.run([sys.executable, __file__, "parquet"], check=True)  # Its memory would count as every child's.
    return path


def write_parquet_files() -> None:
    import pyarrow.json
    import pyarrow.parquet

    table, unfinished = pyarrow.json.read_json(corpus("code.jsonl")), HOME / "code-parquet.unfinished"
    unfinished.mkdir(exist_ok=True)
    for number, rows in enumerate([-(-len(table) // 8)] * 8):
        part = table.slice(number * rows, rows)
        pyarrow.parquet.write_table(part, unfinished / f"{number}.parquet", 1000, compression="none")
    unfinished.replace(HOME / "code-parquet")


def compare(name: str, plain: list[object], other: list[object], scratch: Path) -> None:
    """The two take turns, so that a slow spell of the machine falls on both."""
    command = [TOKCLI, "encode", "-t", tokenizer(GPT2), "--eos", "-o", scratch / "out.bin"]
    costs = []
    for arguments in [plain, other] * _RUNS:
        costs.append(cost_of([*command, *arguments], no_proxy="127.0.0.1"))
        remove_outputs(scratch)
    first, second, peak = min(costs[::2]).seconds, min(costs[1::2]).seconds, max(cost.megabytes for cost in costs[1::2])
    print(f"| {name} | {first:.2f} s | {second:.2f} s | {second / first:.2f} | {peak:.0f} MB |", flush=True)


def main(scratch: Path) -> None:
    records, lines, files = corpus("code.jsonl"), [corpus("code.txt"), "--unit", "line"], parquet_files()
    print("| 1 GB of code | Plain | This | Ratio | Peak memory |\n|---|---|---|---|---|")
    compare("`--shuffle`, 242,000 documents", [records], [records, "--shuffle"], scratch)
    compare("`--shuffle`, 25 million lines", lines, [*lines, "--shuffle"], scratch)
    compare("`--shuffle --budget`, 60M tokens", [records], [records, "--shuffle", f"--budget={records}=60M"], scratch)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, _SERVER, HOME, str(_LATENCY)], **pipes) as server:
        url = server.stdout.readline().strip()
        compare("Parquet over HTTP, 50 ms a request", [files], [f"{url}/{files.name}/*.parquet"], scratch)
        compare("JSON Lines over HTTP, 50 ms a request", [records], [f"{url}/{records.name}"], scratch)


if __name__ == "__main__" and len(sys.argv) > 1:
    write_parquet_files()
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
