"""Which format a tokenizer file is in, by its content. A name settles only what the content leaves open."""

import re

from tokcli.storage import files

_SAMPLE_LINES = 200
_PIECE = re.compile(rb"\n[\x02-\x7f]\n[\x01-\x7f].{1,127}?[\x15\x18]", re.DOTALL)  # protobuf: a list's first text
_RANK = re.compile(rb"(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{4}|[A-Za-z0-9+/]{3}=|[A-Za-z0-9+/]{2}==)[ \t]+[0-9]+")
_COUNTED = re.compile(rb"\S+[ \t]+[0-9]+(?: #fairseq:overwrite)?")
_MERGE = re.compile(rb"#version|\S+ \S+( [0-9]+)?[ \t]*(\r|\n|\Z)")
_JSON_START = re.compile(rb'\s*\{\s*"')


def is_gguf(path: str) -> bool:
    """Asked before the file is read, since the weights come with it."""
    return re.match(rb"GGUF(?:[^\0]\0\0\0|\0\0\0[^\0])", files.read_start(path, 8)) is not None


def is_json(name: str, data: bytes) -> bool:
    return name.lower().endswith(".json") or bool(_JSON_START.match(data))


def format_of(name: str, data: bytes) -> str:
    """One of sentencepiece, whole, vocab-json, tiktoken, fairseq, merges and vocab-txt."""
    if _PIECE.match(data):
        return "sentencepiece"
    if re.search(rb'"model"\s*:\s*\{', data):
        return "whole"
    lines = [line.strip() for line in data[: 1 << 14].splitlines()[:_SAMPLE_LINES] if line.strip()]
    lines = lines[:-1] if len(data) > 1 << 14 else lines  # the last may be cut
    has_ranks = lines and all(map(_RANK.fullmatch, lines[:20])) and any(b"=" in line for line in lines)
    if has_ranks or (name.lower().endswith(".tiktoken") and not _JSON_START.match(data)):
        return "tiktoken"
    if is_json(name, data):
        return "vocab-json" if re.fullmatch(r".*vocab.*\.json|encoder\.json", name) else "whole"
    if lines and all(map(_COUNTED.fullmatch, lines)) and not re.search("merges|codes", name):
        return "fairseq"
    return "merges" if _MERGE.match(data) else "vocab-txt"
