"""Interrupt many jobs at random moments. Each must die of its first signal, say nothing, and leave nothing behind.

A job that hangs is aborted, which prints the stacks of its threads. Only this script's own children are signalled.
"""

import argparse
import json
import os
import random
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PROSE = Path(__file__).resolve().parent.parent / "corpora" / "prose.txt"
PATIENCE = 30  # seconds
COPIES = 400  # of the input, so that no job ends by itself
JOBS = (
    "encode -t ../tokenizer.json -o out.jsonl",
    "encode -t ../tokenizer.json -o out.jsonl.gz",
    "encode -t ../tokenizer.json -o out.bin",
    "encode -t ../tokenizer.json -o out.jsonl --offsets",
)


def prepare(command: list[str], work: Path) -> None:
    subprocess.run([*command, "train", PROSE, "--vocab-size", "500", "-q"], cwd=work, check=True)
    lines = "".join(json.dumps({"text": line}) + "\n" for line in PROSE.read_text(encoding="utf-8").splitlines())
    (work / "0.jsonl").write_text(lines * (8_000_000 // len(lines)))
    for number in range(1, COPIES):
        with open(work / f"{number}.jsonl", "wb") as copy:
            copy.write(lines.encode() * (500_000 // len(lines)))


def fault_of(command: list[str], work: Path, jobs: int, seed: int) -> str | None:
    rng = random.Random(seed)
    job, number = rng.choice(JOBS), rng.choice((signal.SIGINT, signal.SIGTERM))
    inputs = [f"../{name}.jsonl" for name in range(COPIES)]
    # Small blocks have the threads meet far more often.
    env = os.environ | {"PYTHONFAULTHANDLER": "1", "TOKCLI_BLOCK_SIZE": str(rng.choice((1 << 11, 1 << 14, 1 << 17)))}
    with tempfile.TemporaryDirectory(dir=work) as place, tempfile.TemporaryFile() as errors:
        whole = [*command, *job.split(), *inputs, "-q", "-j", str(jobs)]
        with subprocess.Popen(whole, cwd=place, env=env, stderr=errors, process_group=0) as process:
            deadline = time.monotonic() + PATIENCE
            while not os.listdir(place) and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.002)
            time.sleep(rng.uniform(0, rng.choice((0.01, 0.3, 3 if "--offsets" in job else 0.3))))
            if process.poll() is None:
                # A terminal sends Ctrl-C to the job's whole group.
                (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
            try:
                process.wait(PATIENCE)
            except subprocess.TimeoutExpired:
                process.send_signal(signal.SIGABRT)
        errors.seek(0)
        found = process.returncode, os.listdir(place), errors.read().decode(errors="replace")
    if found == (-number, [], ""):
        return None
    status = "a hang" if found[0] == -signal.SIGABRT else f"status {found[0]}"
    return f"seed {seed}, {number.name} to `{job}`: {status}, left {found[1]}\n{found[2]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signals", type=int, default=200)
    parser.add_argument("--jobs", type=int, default=16, help="each job's -j")
    parser.add_argument("--at-once", type=int, default=4, help="jobs that run together, as load for each other")
    parser.add_argument("--minutes", type=float, default=60, help="no job is started after this time")
    parser.add_argument("--command", type=shlex.split, default=[sys.executable, "-m", "tokcli"])
    options = parser.parse_args()
    # A shell starts its background jobs with SIGINT ignored, which the children would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    deadline, faults = time.monotonic() + 60 * options.minutes, list[str | None]()

    def trial(seed: int) -> None:
        if time.monotonic() < deadline:
            faults.append(fault := fault_of(options.command, Path(work), options.jobs, seed))
            if fault:
                print(fault, flush=True)

    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(options.at_once) as pool:
        prepare(options.command, Path(work))
        list(pool.map(trial, range(options.signals)))
    print(f"{len(faults)} signals at -j {options.jobs}, {sum(map(bool, faults))} faults")
    sys.exit(any(faults) or len(faults) < options.signals)


if __name__ == "__main__":
    main()
