"""Vocabularies and merges in files of their own: vocab.json, vocab.txt, merges.txt, fastBPE's pair."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import orjson

from tokcli.core.errors import TokenizerError, quote
from tokcli.engine.models.bpe import WORD_END
from tokcli.engine.pipeline.spec import Spec, refuse
from tokcli.formats.model_json import by_id, checked_vocab
from tokcli.formats.registry import is_json
from tokcli.formats.text_files import naming, parse_json, read_utf8, split_lines

_COUNTED_PIECE = re.compile(r"([^ ]+) [0-9]+")


class Merges(NamedTuple):
    """The lines of a file of merges."""

    path: str
    lines: list[str]
    header: str

    @property
    def have_counts(self) -> bool:
        return bool(self.lines) and self.lines[0].count(" ") == 2

    def place(self, index: int) -> str:
        return f"{self.path}: line {1 + bool(self.header) + index}"

    def pairs(self) -> list[tuple[str, str]]:
        """fastBPE's third field, the count, is left out."""
        fields = [line.strip(" ").split(" ") if " " in line.strip(" ") else line.split() for line in self.lines]
        fields = [list(filter(None, parts)) for parts in fields]  # only a space parts tokens, which may hold a tab
        for index, parts in enumerate(fields):
            if len(parts) not in (2, 3):
                refuse(self.place(index), f"{quote(self.lines[index])} is not two tokens")
        return [(parts[0], parts[1]) for parts in fields]


def read_merges(path: str, data: bytes) -> Merges:
    with naming(path):
        lines = split_lines(data)
    while lines and not lines[-1].strip():
        lines.pop()
    has_header = bool(lines) and lines[0].startswith("#version")  # any other line with a # is a merge
    return Merges(path, lines[has_header:], lines[0].strip() if has_header else "")


def read_vocab(path: str, *, specials: Sequence[str] = ()) -> dict[str, int]:
    """JSON, or a token on each line. With `specials`, which come first, the lines are fastBPE's: `piece@@ count`."""
    with naming(path):
        data = read_utf8(path)
        if is_json(path, data):
            return checked_vocab(Spec(parse_json(data), "").value, "")
        lines = split_lines(data)
        if not lines:
            raise TokenizerError("the file is empty; download it again")
        tokens = [*specials, *_counted_tokens(lines)] if specials else [line.rstrip(" \t") for line in lines]
        return {token: id_ for id_, token in enumerate(tokens)}


def _counted_tokens(lines: list[str]) -> list[str]:
    """We mark a word's last piece, where these files mark the others."""
    tokens = []
    for number, line in enumerate(lines, 1):
        match = _COUNTED_PIECE.fullmatch(line) or refuse(f"line {number}", f"{quote(line)} is not a piece and a count")
        tokens.append(match[1][:-2] if match[1].endswith("@@") else match[1] + WORD_END)
    return tokens


def vocab_json(vocab: dict[str, int]) -> bytes:
    return orjson.dumps(by_id(vocab), option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


def splittable_merges(merges: list[tuple[str, str]], format_: str) -> tuple[list[str], list[str]]:
    """Return the merges as `left right`, less those that could not be read back, and what that loses."""
    lines = [f"{left} {right}" for left, right in merges]
    unfit = {line for line in lines if line.count(" ") > 1 or "\n" in line or "\r" in line}
    first = next((merge for merge, line in zip(merges, lines, strict=True) if line in unfit), None)
    loss = f"{format_} cannot hold a merge with a space or a line end in it, such as {quote(first)}"
    return [line for line in lines if line not in unfit], [loss] * bool(unfit)


def merges_txt(merges: list[tuple[str, str]]) -> bytes:
    """Return merges.txt with no header, as XLM reads it."""
    return "".join(f"{left} {right}\n" for left, right in merges).encode()
