"""Vocabularies and merges in files of their own: vocab.json, vocab.txt, merges.txt, fastBPE's pair."""

import re
from typing import NamedTuple

import orjson

from tokcli.errors import TokenizerError, quote
from tokcli.formats.model_json import by_id, checked_vocab
from tokcli.formats.text_files import naming, parse_json, read_utf8, split_lines
from tokcli.models.fastbpe import WORD_END
from tokcli.pipeline.presets import PRESETS
from tokcli.pipeline.spec import Spec, refuse

_COUNTED_PIECE = re.compile(r"(\S+) [0-9]+")


class Merges(NamedTuple):
    path: str
    lines: list[str]
    first_line: int

    @property
    def have_counts(self) -> bool:
        return bool(self.lines) and self.lines[0].count(" ") == 2

    def place(self, index: int) -> str:
        return f"{self.path}: line {self.first_line + index}"

    def pairs(self) -> list[tuple[str, str]]:
        """fastBPE's third field, the count, is left out."""
        fields = [line.split() for line in self.lines]
        for index, parts in enumerate(fields):
            if len(parts) not in (2, 3):
                refuse(self.place(index), f"{quote(self.lines[index])} is not two tokens")
        return [(parts[0], parts[1]) for parts in fields]


def read_merges(path: str) -> Merges:
    with naming(path):
        lines = split_lines(read_utf8(path))
    while lines and not lines[-1].strip():
        lines.pop()
    has_header = bool(lines) and lines[0].startswith("#version")  # any other line with a # is a merge
    return Merges(path, lines[has_header:], 1 + has_header)


def read_vocab(path: str, *, counted: bool = False) -> dict[str, int]:
    """JSON, or a token on each line. With `counted`, the lines are fastBPE's: `piece@@ count`."""
    with naming(path):
        data = read_utf8(path)
        if path.lower().endswith(".json") or re.match(rb'\s*\{\s*"', data):
            return checked_vocab(Spec(parse_json(data), "").value, "")
        lines = split_lines(data)
        if not lines:
            raise TokenizerError("the file is empty; download it again")
        tokens = _xlm_tokens(lines) if counted else [line.rstrip(" \t") for line in lines]
        return {token: id_ for id_, token in enumerate(tokens)}


def _xlm_tokens(lines: list[str]) -> list[str]:
    """XLM numbers its special tokens first, and marks a word's last piece where fastBPE marks the others."""
    tokens = list(PRESETS["xlm"].specials)
    for number, line in enumerate(lines, 1):
        match = _COUNTED_PIECE.fullmatch(line) or refuse(f"line {number}", f"{quote(line)} is not a piece and a count")
        tokens.append(match[1][:-2] if match[1].endswith("@@") else match[1] + WORD_END)
    return tokens


def vocab_json(vocab: dict[str, int]) -> bytes:
    return orjson.dumps(by_id(vocab), option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


def merges_txt(merges: list[tuple[str, str]]) -> bytes:
    """With no header, as XLM reads it."""
    return "".join(f"{left} {right}\n" for left, right in merges).encode()
