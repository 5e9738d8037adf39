"""The few operations that every decoder comes down to. Each makes a list of tokens of another."""

import codecs
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import cast

from tokcli.engine.pipeline.steps import Replace
from tokcli.engine.text.byte_alphabet import to_bytes, to_text, unspell
from tokcli.engine.text.pattern import Pattern

# This gives a token's text, given whether it is the first of its document and whether it is the last.
Spell = Callable[[str, bool, bool], str]
# These are some tokens before a cut in a row, and some after it.
_Sides = tuple[list[str], list[str]]

CLEANUPS = [(" .", "."), (" ?", "?"), (" !", "!"), (" ,", ","), (" ' ", "'"), (" n't", "n't"), (" 'm", "'m")]
CLEANUPS += [(" do not", " don't"), (" 's", "'s"), (" 've", "'ve"), (" 're", "'re")]

# SentencePiece gives U+FFFD for each byte that is not UTF-8, and Python only one for the start of a character.
REPLACE_EACH_BYTE = "tokcli.replace_each_byte"
codecs.register_error(REPLACE_EACH_BYTE, lambda error: ("\ufffd", cast(UnicodeDecodeError, error).start + 1))

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f+][0-9A-Fa-f])>")
_RAW_BYTES = to_text(bytes(range(0x80, 0x100)))


class Verbatim(str):
    """An added token stands for its own text."""

    __slots__ = ()


def clean_up(text: str) -> str:
    for old, new in CLEANUPS:
        text = text.replace(old, new)
    return text


def literal_replacements(*pairs: tuple[str, str]) -> list[Replace]:
    return [Replace(Pattern.literal(old), new) for old, new in pairs if old != new]


class DecoderStep(ABC):
    """One operation of a decoder, from a list of tokens to another."""

    @abstractmethod
    def apply(self, tokens: list[str], keep_bytes: bool, has_first: bool = True, has_last: bool = True) -> list[str]:
        """`has_first` and `has_last` are false for a piece that lacks that end of its row."""

    def carry(self, left: list[str], right: list[str]) -> _Sides | None:
        """Return the tokens that are sure to flank the cut after this step, or None if the cut may change them."""
        return self.apply(left, True), self.apply(right, True)

    @abstractmethod
    def replacements(self) -> list[Replace] | None:
        """Tell what the step does once the row is a single token. None says that it depends on all of that token."""


@dataclass(eq=False, repr=False)  # Each method that a dataclass writes adds to every command's start-up.
class Respell(DecoderStep):
    """Applies a rule to each token alone."""

    rule: Spell
    on_whole_text: Callable[[], list[Replace]]
    separator: str = ""  # An added token gets this before it, in place of the rule.
    depends_on_first: bool = False
    depends_on_last: bool = False
    keeps_length: bool = False  # No token becomes empty.
    strips_head: bool = False  # It removes at most one leading ASCII character.

    def spell(self, token: str, first: bool, last: bool) -> str:
        if isinstance(token, Verbatim):
            return token if first or not self.separator else Verbatim(self.separator + token)
        return self.rule(token, first, last)

    def apply(self, tokens: list[str], keep_bytes: bool, has_first: bool = True, has_last: bool = True) -> list[str]:
        first, last = 0 if has_first else -1, len(tokens) - 1 if has_last else -1
        return [self.spell(token, at == first, at == last) for at, token in enumerate(tokens)]

    def carry(self, left: list[str], right: list[str]) -> _Sides | None:
        # The outermost tokens may be the row's first and last.
        left, right = left[self.depends_on_first :], right[: len(right) - self.depends_on_last]
        return self.apply(left, True, False, False), self.apply(right, True, False, False)

    def replacements(self) -> list[Replace]:
        return self.on_whole_text()


class Fuse(DecoderStep):
    """Joins all tokens into one."""

    def apply(self, tokens: list[str], keep_bytes: bool, has_first: bool = True, has_last: bool = True) -> list[str]:
        return [str("".join(tokens))]

    def replacements(self) -> list[Replace]:
        return []


class ByteLevel(DecoderStep):
    """Turns the characters of the byte alphabet back into the bytes that they stand for."""

    def spell(self, token: str, first: bool, last: bool) -> str:
        return token if isinstance(token, Verbatim) else to_text(unspell(token))

    def apply(self, tokens: list[str], keep_bytes: bool, has_first: bool = True, has_last: bool = True) -> list[str]:
        data = b"".join([token.encode() if isinstance(token, Verbatim) else unspell(token) for token in tokens])
        return [to_text(data) if keep_bytes else data.decode(errors="replace")]

    def carry(self, left: list[str], right: list[str]) -> _Sides | None:
        return _whole_characters(self.apply(left, True), self.apply(right, True))

    def replacements(self) -> None:
        """One character outside the alphabet, anywhere in a token, makes all of it plain text."""


class ByteFallback(DecoderStep):
    """Turns runs of tokens such as <0xE2> back into the text that their bytes spell."""

    def __init__(self, is_joined_next: bool = False) -> None:
        self.is_joined_next = is_joined_next  # No later step sees where its tokens end.

    def spell(self, token: str, first: bool, last: bool) -> str:
        return to_text(self._byte(token)) or token

    def apply(self, tokens: list[str], keep_bytes: bool, has_first: bool = True, has_last: bool = True) -> list[str]:
        result: list[str] = []
        for are_bytes, run in groupby(tokens, lambda token: bool(self._byte(token))):
            if not are_bytes:
                result += run
                continue
            data = b"".join(map(self._byte, run))
            result.append(to_text(data) if keep_bytes else data.decode(errors=REPLACE_EACH_BYTE))
        return result

    def carry(self, left: list[str], right: list[str]) -> _Sides | None:
        before, after = self.apply(left, True), self.apply(right, True)
        if self.is_joined_next:
            return _whole_characters(before, after)
        if self._byte(left[-1]) and self._byte(right[0]):
            return None
        # A run of bytes is one token, of which the outermost may be only a part.
        return before[bool(self._byte(left[0])) :], after[: len(after) - bool(self._byte(right[-1]))]

    def replacements(self) -> list[Replace]:
        """It changes only a text that is one byte token. `Decoder` sees to it that a row which is cut is longer."""
        return []

    def _byte(self, token: str) -> bytes:
        match = _BYTE_TOKEN.fullmatch(token)
        return bytes([int(match[1], 16)]) if match else b""


class Ctc(DecoderStep):
    """Drops repeated tokens and padding, as a speech model's output needs."""

    def __init__(self, pad_token: str, word_delimiter: str, cleanup: bool) -> None:
        self.pad_token, self.word_delimiter, self.cleanup = pad_token, word_delimiter, cleanup

    def apply(self, tokens: list[str], keep_bytes: bool, has_first: bool = True, has_last: bool = True) -> list[str]:
        texts = (str(token).replace(self.pad_token, "") for token, _ in groupby(tokens))
        if self.cleanup:
            texts = (clean_up(text).replace(self.word_delimiter, " ") for text in texts)
        return [text for text in texts if text]

    def carry(self, left: list[str], right: list[str]) -> _Sides | None:
        # A repeated token counts once, so a cut in its run would double its text, if it has any.
        return None if left[-1] == right[0] and self.apply(right[:1], True) else super().carry(left, right)

    def replacements(self) -> list[Replace]:
        return literal_replacements((self.pad_token, ""), *[*CLEANUPS, (self.word_delimiter, " ")] * self.cleanup)


def _whole_characters(left: list[str], right: list[str]) -> _Sides | None:
    """Join each side's text. Raw bytes at the edges may be parts of characters that are cut, or out of sight."""
    before, after = "".join(left), "".join(right)
    if after and 0x80 <= to_bytes(after[0])[0] < 0xC0:
        return None
    return [before.lstrip(_RAW_BYTES)], [after.rstrip(_RAW_BYTES)]
