"""What Ray costs: 1 GB of code on two worker nodes of one CPU each, against a local run on two threads."""

import sys
import tempfile
from pathlib import Path

from inputs import corpus, tokenizer
from processes import GPT2, TOKCLI, best_seconds

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
import ray_cluster


def main(scratch: Path) -> None:
    jobs: dict[str, list[object]] = {
        "Train": ["train", "-o", scratch / "out.json"],
        "Encode GPT-2": [
            "encode",
            "-t",
            tokenizer(GPT2),
            "--format",
            "bin",
            "--shard-tokens",
            10**8,
            "-o",
            f"{scratch}/out/",
        ],
    }
    print("| Job | Local | On Ray | On Ray, one line | MB/s for each of Ray's CPUs |\n|---|---|---|---|---|")
    with ray_cluster.running() as cluster:
        cluster.add_node()
        cluster.add_node()
        for name, arguments in jobs.items():
            text = corpus("code.txt")
            local = best_seconds([TOKCLI, *arguments, text, "-j", 2], scratch)
            whole, fixed = (
                best_seconds([TOKCLI, *arguments, path, "--ray", cluster.address], scratch, **cluster.env)
                for path in (text, corpus("one-line.txt"))
            )
            rate = text.stat().st_size / (whole - fixed) / 2e6
            print(f"| {name} | {local:.1f} s | {whole:.1f} s | {fixed:.1f} s | {rate:.0f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
