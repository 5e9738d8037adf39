"""Check an installed tokcli: train, encode, decode, inspect and convert. It prints a hash of what was trained.

usage: main_job.py native|python [COMMAND]     the backend that it must have; by default COMMAND is this Python's tokcli
"""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

CORPUS = Path(__file__).resolve().parent.parent / "corpora" / "prose.txt"
TEXT = "Hello, wörld 猫\n".encode()


def main(backend: str, *command: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:

        def tokcli(*arguments: object, stdin: bytes = b"") -> bytes:
            whole = [*(command or (sys.executable, "-m", "tokcli")), *map(str, arguments)]
            return subprocess.run(whole, input=stdin, stdout=subprocess.PIPE, cwd=scratch, check=True).stdout

        tokcli("train", CORPUS, "--vocab-size", 500, "-q")
        tokcli("encode", CORPUS, "-o", "ids.npy", "-q")
        tokcli("convert", "tokenizer.json", "ranks.tiktoken", "-q")
        tokcli("inspect", "--corpus", CORPUS, "--check", "lossless", "--html", "page.html", "-q")
        checks = {
            "the backend": f"({backend})".encode() in tokcli("--version"),
            "the round trip through a pipe": tokcli("decode", stdin=tokcli("encode", stdin=TEXT)) == TEXT,
            "the round trip through a file": tokcli("decode", "ids.npy", "--skip-special", "-q") == CORPUS.read_bytes(),
        }
        for name in (name for name, holds in checks.items() if not holds):
            sys.exit(f"{name} is wrong")
        print(hashlib.sha256(Path(scratch, "tokenizer.json").read_bytes()).hexdigest())


if __name__ == "__main__":
    main(*sys.argv[1:])
