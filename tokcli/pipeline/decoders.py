"""tokenizer.json's decoders: steps from tokens to tokens, whose last result is joined."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from tokcli.pipeline.piece import Piece
from tokcli.pipeline.pre_tokenizers import byte_level_settings, metaspace_settings
from tokcli.pipeline.spec import Spec
from tokcli.text.byte_alphabet import to_bytes, to_text, unspell

# A token's text, given whether it is the first of its document and whether it is the last.
Spell = Callable[[str, bool, bool], str]

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f+][0-9A-Fa-f])>")
_CLEANUPS = [(" .", "."), (" ?", "?"), (" !", "!"), (" ,", ","), (" ' ", "'"), (" n't", "n't"), (" 'm", "'m")]
_CLEANUPS += [(" do not", " don't"), (" 's", "'s"), (" 've", "'ve"), (" 're", "'re")]


class Verbatim(str):
    """An added token, which stands for its own text."""

    __slots__ = ()


class _Step(ABC):
    @abstractmethod
    def apply(self, tokens: list[str], keep_bytes: bool) -> list[str]: ...


@dataclass(frozen=True)
class _Respell(_Step):
    """A rule for each token alone."""

    rule: Spell
    separator: str = ""  # what an added token gets before it, in place of the rule
    depends_on_first: bool = False
    depends_on_last: bool = False
    keeps_length: bool = False  # no token becomes empty
    strips_head: bool = False  # it removes at most one leading ASCII character

    def spell(self, token: str, first: bool, last: bool) -> str:
        if isinstance(token, Verbatim):
            return token if first or not self.separator else Verbatim(self.separator + token)
        return self.rule(token, first, last)

    def apply(self, tokens: list[str], keep_bytes: bool) -> list[str]:
        return [self.spell(token, at == 0, at == len(tokens) - 1) for at, token in enumerate(tokens)]


class _Fuse(_Step):
    def apply(self, tokens: list[str], keep_bytes: bool) -> list[str]:
        return [str("".join(tokens))]


class _ByteLevel(_Step):
    def spell(self, token: str, first: bool, last: bool) -> str:
        return token if isinstance(token, Verbatim) else to_text(unspell(token))

    def apply(self, tokens: list[str], keep_bytes: bool) -> list[str]:
        data = b"".join([token.encode() if isinstance(token, Verbatim) else unspell(token) for token in tokens])
        return [to_text(data) if keep_bytes else data.decode(errors="replace")]


class _ByteFallback(_Step):
    def spell(self, token: str, first: bool, last: bool) -> str:
        return to_text(self._byte(token)) or token

    def apply(self, tokens: list[str], keep_bytes: bool) -> list[str]:
        result: list[str] = []
        for are_bytes, run in groupby(tokens, lambda token: bool(self._byte(token))):
            if not are_bytes:
                result += run
                continue
            data = b"".join(map(self._byte, run))
            try:
                result.append(to_text(data) if keep_bytes else data.decode())
            except UnicodeDecodeError:
                result += "\ufffd" * len(data)
        return result

    def _byte(self, token: str) -> bytes:
        match = _BYTE_TOKEN.fullmatch(token)
        return bytes([int(match[1], 16)]) if match else b""


@dataclass(frozen=True)
class _Ctc(_Step):
    pad_token: str
    word_delimiter: str
    cleanup: bool

    def apply(self, tokens: list[str], keep_bytes: bool) -> list[str]:
        texts = (str(token).replace(self.pad_token, "") for token, _ in groupby(tokens))
        if self.cleanup:
            texts = (_clean_up(text).replace(self.word_delimiter, " ") for text in texts)
        return [text for text in texts if text]


class Decoder:
    def __init__(self, spec: Spec | None) -> None:
        with_spaces = _Respell(lambda token, first, last: token if first else " " + token, " ", depends_on_first=True)
        self._steps: Sequence[_Step] = [with_spaces] if spec is None else _steps(spec)
        self._spells: list[Spell] = []
        self.depends_on_first = self.depends_on_last = False
        # Whether `spell` gives the bytes of `decode_bytes`, token by token, so that a table can.
        self.is_tokenwise = self._take_apart()

    def decode(self, tokens: list[str]) -> str:
        """Bytes that are not UTF-8 become U+FFFD."""
        return self._run(tokens, keep_bytes=False)

    def decode_bytes(self, tokens: list[str]) -> bytes:
        return to_bytes(self._run(tokens, keep_bytes=True))

    def spell(self, token: str, first: bool, last: bool) -> bytes:
        for spell in self._spells:
            token = spell(token, first, last)
        return to_bytes(token)

    def spell_alone(self, token: str) -> bytes:
        """In the middle of a text. Where tokens depend on one another, this is as near as one token can tell."""
        if self.is_tokenwise:
            return self.spell(token, False, False)
        filler = Verbatim("\ue000")
        return self.decode_bytes([filler, token, filler]).removeprefix(filler.encode()).removesuffix(filler.encode())

    def _run(self, tokens: list[str], *, keep_bytes: bool) -> str:
        for step in self._steps:
            tokens = step.apply(tokens, keep_bytes)
        return str("".join(tokens))

    def _take_apart(self) -> bool:
        grouped = fused = may_be_empty = False
        for step in self._steps:
            if isinstance(step, _Fuse):
                fused = True
            elif isinstance(step, _ByteLevel | _ByteFallback) and not grouped and not fused:
                self._spells.append(step.spell)
                grouped, fused = True, isinstance(step, _ByteLevel)
            elif isinstance(step, _Respell) and not grouped and not fused:
                self._spells.append(step.spell)
                self.depends_on_first |= step.depends_on_first
                self.depends_on_last |= step.depends_on_last
                may_be_empty |= not step.keeps_length
            elif isinstance(step, _Respell) and step.strips_head and fused and not may_be_empty:
                self._spells.append(_on_first_token(step.rule))
                self.depends_on_first = may_be_empty = True
            else:
                return False
        return True


def _on_first_token(rule: Spell) -> Spell:
    return lambda token, first, last: rule(token, first, last) if first else token


def _steps(spec: Spec) -> list[_Step]:
    return spec.build(_BUILDERS, _TELLTALES)


def _clean_up(text: str) -> str:
    for old, new in _CLEANUPS:
        text = text.replace(old, new)
    return text


def _bpe(spec: Spec) -> list[_Step]:
    suffix = spec.get("suffix", str, "</w>")
    return [_Respell(lambda token, first, last: token.replace(suffix, "" if last else " "), depends_on_last=True)]


def _byte_level(spec: Spec) -> list[_Step]:
    byte_level_settings(spec)
    return [_ByteLevel()]


def _ctc(spec: Spec) -> list[_Step]:
    pad_token, delimiter = spec.get("pad_token", str, "<pad>"), spec.get("word_delimiter_token", str, "|")
    return [_Ctc(pad_token, delimiter, spec.get("cleanup", bool, True))]


def _metaspace(spec: Spec) -> list[_Step]:
    marker, scheme, _ = metaspace_settings(spec)
    at_start = " " if scheme == "never" else ""
    return [
        _Respell(lambda token, first, last: token.replace(marker, at_start if first else " "), depends_on_first=True)
    ]


def _replace(spec: Spec) -> list[_Step]:
    pattern, literal = spec.pattern()
    content = spec.get("content", str)

    def replace(token: str, first: bool, last: bool) -> str:
        if literal or not token:
            return token.replace(literal, content) if literal else token
        return Piece(token).edited((start, end, content) for start, end in pattern.spans(token)).text

    return [_Respell(replace, keeps_length=bool(content))]


def _strip(spec: Spec) -> list[_Step]:
    char, start, stop = spec.char("content", " "), spec.get("start", int, 0), spec.get("stop", int, 0)

    def strip(token: str, first: bool, last: bool) -> str:
        head, tail = len(token) - len(token.lstrip(char)), len(token) - len(token.rstrip(char))
        return token[min(start, head) : len(token) - min(stop, tail)]

    return [_Respell(strip, strips_head=start <= 1 and stop == 0 and char.isascii())]


def _wordpiece(spec: Spec) -> list[_Step]:
    prefix, cleanup = spec.get("prefix", str, "##"), spec.get("cleanup", bool, True)

    def join(token: str, first: bool, last: bool) -> str:
        if not first:
            token = token[len(prefix) :] if token.startswith(prefix) else " " + token
        return _clean_up(token) if cleanup else token

    return [_Respell(join, " ", depends_on_first=True)]


_BUILDERS: dict[str, Callable[[Spec], list[_Step]]] = {
    "BPEDecoder": _bpe,
    "ByteFallback": lambda spec: [_ByteFallback()],
    "ByteLevel": _byte_level,
    "CTC": _ctc,
    "Fuse": lambda spec: [_Fuse()],
    "Metaspace": _metaspace,
    "Replace": _replace,
    "Sequence": lambda spec: [step for item in spec.children("decoders") for step in _steps(item)],
    "Strip": _strip,
    "WordPiece": _wordpiece,
}
_TELLTALES = {
    "suffix": "BPEDecoder",
    "prefix": "WordPiece",
    "replacement": "Metaspace",
    "pad_token": "CTC",
    "decoders": "Sequence",
    "pattern": "Replace",
    "start": "Strip",
}
