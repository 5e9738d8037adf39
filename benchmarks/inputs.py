"""The benchmarks' text, made from Debian 12 packages when it is first needed, and kept in $TOKCLI_CORPORA.

It needs `apt-get` with its package lists, and a few minutes. prose.jsonl is from NLTK's corpora, and needs micromamba.
"""

import gzip
import html
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

HOME = Path(os.environ.get("TOKCLI_CORPORA", "~/.cache/tokcli-corpora")).expanduser()

_HELP_LANGUAGES = ("de", "fr", "es", "ru", "el", "hi", "tr", "pl", "ja", "ko", "zh-cn", "zh-tw")
_MANUAL_LANGUAGES = ("de", "fr", "ru", "ja", "zh")
_has_cjk = re.compile("[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]").search


def corpus(name: str) -> Path:
    path = HOME / name
    if not path.exists():
        print(f"Making {path}", flush=True)
        # Another process makes it, since this one's memory would count towards the peak of every later child.
        subprocess.run([sys.executable, __file__, name], check=True)
    return path


def _make(name: str) -> None:
    path, unfinished = HOME / name, HOME / f"{name}.unfinished"
    path.parent.mkdir(parents=True, exist_ok=True)
    if name in _COPIES:
        _COPIES[name](unfinished)
    else:
        with unfinished.open("wb") as stream:
            stream.writelines(text.encode() for text in _RECIPES[name]())
    unfinished.replace(path)


def tokenizer(repository: str, name: str = "tokenizer.json") -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, name)
    return Path(cached if isinstance(cached, str) else hf_hub_download(repository, name))


def _files(package: str, pattern: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["apt-get", "--quiet=2", "download", package], cwd=scratch, check=True)
        (archive,) = Path(scratch).iterdir()
        subprocess.run(["dpkg-deb", "--extract", archive, scratch], check=True)
        yield from (path for path in sorted(Path(scratch).rglob(pattern)) if path.is_file() and not path.is_symlink())


def _texts(package: str, pattern: str) -> Iterator[str]:
    for path in _files(package, pattern):
        with (gzip.open if path.name.endswith((".gz", ".dz")) else open)(path, "rb") as stream:
            yield stream.read().decode(errors="ignore")


def _prose(package: str, pattern: str = "*.html") -> Iterator[str]:
    """A line for each paragraph of the pages, but for the shortest."""
    elements = (part for page in _texts(package, pattern) for part in re.split(r"</(?:p|div|h\d|li|td|title)>", page))
    lines = (" ".join(html.unescape(re.sub("<[^>]*>", "", element)).split()) for element in elements)
    return (f"{line}\n" for line in lines if len(line) > 20)


def _english() -> Iterator[str]:
    for package, pattern in (("dict-gcide", "*.dict.dz"), ("dict-wn", "*.dict.dz"), ("python3.11-doc", "*.rst.txt")):
        yield from _texts(package, pattern)
    yield from (text for text in _texts("linux-doc-6.1", "*.rst.txt") if not _has_cjk(text))
    yield from _prose("debian-handbook", "en-US/*.html")


def _translated_lines() -> list[str]:
    """No line twice, since repeats would flatter a cache."""
    packages = ["debian-handbook", *(f"libreoffice-help-{language}" for language in _HELP_LANGUAGES)]
    lines = [line for package in packages for line in _prose(package)]
    for language in _MANUAL_LANGUAGES:
        for page in _texts(f"manpages-{language}", "usr/share/man/**/*.gz"):
            lines += [f"{line}\n" for line in re.findall(r"(?m)^[^.'\n][^\n]*", page)]  # the rest are roff's requests
    return list(dict.fromkeys(lines))


def _code() -> Iterator[str]:
    room = 10**9
    for path in _files("linux-source-6.1", "*.tar.xz"):
        with tarfile.open(path, "r|xz") as archive:
            for member in archive:
                if member.isfile() and member.name[-2:] in (".c", ".h") and (stream := archive.extractfile(member)):
                    yield stream.read().decode(errors="ignore")
                    if (room := room - member.size) <= 0:
                        return


def _records(path: Path) -> Iterator[str]:
    """Documents of about 4 kB."""
    with path.open(encoding="utf-8", errors="ignore", newline="\n") as stream:
        number = 0
        while lines := stream.readlines(4096):
            yield json.dumps({"id": number, "text": "".join(lines)}, ensure_ascii=False) + "\n"
            number += 1


def _chats() -> Iterator[str]:
    """20,000 conversations of two questions and two answers, each of four lines."""
    lines = corpus("multilingual.txt").read_bytes().decode().split("\n")
    for first in range(0, 320_000, 16):
        turns = (" ".join(lines[at : at + 4]) for at in range(first, first + 16, 4))
        messages = [
            {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, turns, strict=True)
        ]
        yield json.dumps({"messages": messages}, ensure_ascii=False) + "\n"


def _novels_and_news() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as scratch:
        install = [
            "micromamba",
            "create",
            "-qy",
            "-p",
            f"{scratch}/data",
            "-c",
            "conda-forge",
            "--no-deps",
            "nltk_data",
        ]
        subprocess.run(install, check=True)
        for name in ("gutenberg", "reuters", "abc", "state_union", "inaugural", "webtext"):
            paths = sorted(Path(scratch, "data/lib/nltk_data/corpora", name).rglob("*"))
            for path in (path for path in paths if path.is_file() and path.name not in ("README", "cats.txt")):
                yield from _records(path)


def _english_copy(kind: str, path: Path) -> None:
    import pyarrow.json
    import pyarrow.parquet

    table = pyarrow.json.read_json(corpus("english.jsonl"))
    if kind == "parquet":
        pyarrow.parquet.write_table(table, path, 1000, compression="zstd")
    elif kind == "zstd":
        path.write_bytes(pyarrow.Codec("zstd", 3).compress(corpus("english.jsonl").read_bytes(), asbytes=True))
    else:
        path.mkdir(exist_ok=True)
        for number, text in enumerate(table["text"].to_pylist()):
            (path / f"{number:06}.txt").write_bytes(text.encode())


_COPIES = {
    name: partial(_english_copy, kind)
    for name, kind in (("english.parquet", "parquet"), ("english.jsonl.zst", "zstd"), ("files", "files"))
}
_RECIPES: dict[str, Callable[[], Iterator[str]]] = {
    "english.txt": _english,
    "english.jsonl": lambda: _records(corpus("english.txt")),
    "multilingual.txt": lambda: (line for line in _translated_lines() if not _has_cjk(line)),
    "cjk.txt": lambda: filter(_has_cjk, _translated_lines()),
    "chats.jsonl": _chats,
    "prose.jsonl": _novels_and_news,
    **{f"languages/{code}.txt": partial(_prose, f"libreoffice-help-{code}") for code in ("en-us", *_HELP_LANGUAGES)},
    "code.txt": _code,
    "code.jsonl": lambda: _records(corpus("code.txt")),
    "one-line.txt": lambda: iter(["A single short line to encode.\n"]),
}

if __name__ == "__main__":
    _make(sys.argv[1])
