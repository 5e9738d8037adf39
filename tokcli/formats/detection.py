"""Which format a tokenizer file is in, by its content. A name settles only what the content leaves open."""

import os
import re

from tokcli.storage import files
from tokcli.storage.compression import compression_of
from tokcli.storage.text import BOM

_SAMPLE_LINES, _SAMPLE_BYTES = 200, 1 << 14
_PIECE = re.compile(rb"\n[\x02-\x7f]\n[\x01-\x7f].{1,127}?[\x15\x18]", re.DOTALL)  # protobuf: a list's first text
_RANK = rb"(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{4}|[A-Za-z0-9+/]{3}=|[A-Za-z0-9+/]{2}==)[ \t]+[0-9]+"
_COUNTED = rb"\S+[ \t]+[0-9]+(?: #fairseq:overwrite)?"
_MERGE = rb"#version|\S+ \S+( [0-9]+)?[ \t]*(\r|\n|\Z)"
_JSON_START = re.compile(rb'\s*\{\s*"')
_TEKKEN_RANK = rb'"token_bytes"\s*:\s*"AA=="'
# Files that users may take for a tokenizer, by how they start.
_FOREIGN = {
    rb"(?s).{4}\0{4}\{\s*\"": "a safetensors file of weights",
    rb"PK\x03\x04": "a zip archive, such as PyTorch's weights",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"\x1f\x8b": "a gzip archive",
    rb"lmgg|fmgg|tjgg": "a GGML file, from before GGUF",
    rb"[01] b?'\\x00' 1\s": "an RWKV vocabulary",
    rb"<\w+>\t-?0\r?\n\S+\t-?[0-9]": "SentencePiece's listing of a model's pieces",
}


def is_gguf(path: str) -> bool:
    """Asked before the file is read, since the weights come with it."""
    return re.match(rb"GGUF(?:[^\0]\0\0\0|\0\0\0[^\0])", files.read_start(path, 8)) is not None


def is_json(name: str, data: bytes) -> bool:
    return name.lower().endswith(".json") or bool(_JSON_START.match(data))


def foreign_format(path: str) -> str | None:
    """Return what a file is, if it is of a known kind that tokcli does not read."""
    start = b"" if compression_of(path) else files.read_start(path, 64)  # such a file is read through its compression
    return next((name for pattern, name in _FOREIGN.items() if re.match(pattern, start)), None)


def format_of_file(path: str) -> str | None:
    """This is like `format_of`, but goes by the file's start alone, and knows GGUF too."""
    if is_gguf(path):
        return "gguf"
    start = files.read_start(path, _SAMPLE_BYTES + 1).removeprefix(BOM)
    return format_of(os.path.basename(path), start) if start and not foreign_format(path) else None


def _is_tekken(data: bytes) -> bool:
    at = data.find(b'"token_bytes"', 0, _SAMPLE_BYTES * 64)
    return at >= 0 and bool(re.search(_TEKKEN_RANK, data[at : _SAMPLE_BYTES * 64]))


def format_of(name: str, data: bytes) -> str:
    """Return the name of a format in the registry."""
    if _PIECE.match(data):
        return "sentencepiece"
    if _JSON_START.match(data) and _is_tekken(data):
        return "tekken"
    if re.search(rb'"model"\s*:\s*\{', data):
        return "hf"
    lines = [line.strip() for line in data[:_SAMPLE_BYTES].splitlines()[:_SAMPLE_LINES] if line.strip()]
    lines = lines[:-1] if len(data) > _SAMPLE_BYTES else lines  # the last may be cut
    has_ranks = lines and all(re.fullmatch(_RANK, line) for line in lines[:20]) and any(b"=" in line for line in lines)
    if has_ranks or (name.lower().endswith(".tiktoken") and not _JSON_START.match(data)):
        return "tiktoken"
    if is_json(name, data):
        return "vocab-json" if re.fullmatch(r".*vocab.*\.json|encoder\.json", name) else "hf"
    if lines and all(re.fullmatch(_COUNTED, line) for line in lines) and not re.search("merges|codes", name):
        return "fairseq"
    return "vocab-merges" if re.match(_MERGE, data) else "vocab-txt"
