"""XLM's preprocessing: Moses tokenization, then lower-casing and accent removal.

It follows transformers' XLMTokenizer, which uses Python's own Unicode data, so this does too.
"""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from tokcli.core.errors import TokenizerError, UsageError, flag, quote
from tokcli.engine.pipeline.steps import Piece, Span, Step

_TO_ASCII = str.maketrans(
    "，、”“∶：？《》）！（；」「～’━〈〉【】％０１２３４５６７８９", ',,""::?"")!(;""~\'-<>[]%0123456789'
) | {ord("…"): "..."}
_WIDE_STOP = re.compile(r"[。．]\s*")
_ROMANIAN = str.maketrans("ŞşŢţȘșȚțĂăÂâÎî", "SsTtSsTtAaAaIi")
_OWN_SEGMENTER = ("ja", "th", "zh")
_LONGEST_REWRITE = 8  # characters that Moses may delete or insert in a row, in looking for a word's source


@dataclass(frozen=True)
class Moses(Step):
    """The step that splits text into words as Moses does for one language."""

    lang: str = "en"
    lowercase: bool = True

    def __post_init__(self) -> None:
        if self.lang in _OWN_SEGMENTER:
            raise UsageError(
                f"XLM segments {quote(self.lang)} with a tool of its own, which tokcli lacks; segment the text first "
                f"and use {flag('--lang')} en"
            )
        if not re.fullmatch("[a-z]{2,3}", self.lang):
            raise UsageError(f"{quote(self.lang)} is not a language code; give {flag('--lang')} one such as en or fr")

    def check(self) -> None:
        _moses(self.lang)

    def always_splits(self, left: str, right: str) -> bool:
        """Tell whether the two sides give the words that they give together, whatever stands around them.

        That is so at a space between two letters on either side. Every rule of Moses needs a mark, a digit or another
        kind of space, and reads at most one letter past that. A line end will not do, since XLM deletes it.
        """
        letters = left[-2:] + right[1:3]
        return right[0] == " " and len(letters) == 4 and letters.isalpha()

    def apply(self, piece: Piece) -> Iterator[Piece]:
        words = self._words(piece.text)
        if piece.spans is None:
            yield from map(Piece, words)
            return
        sources = self._sources(piece.text, "".join(words))
        for word in words:
            yield Piece(word, [piece.source(*next(sources)) for _ in word])

    def _words(self, text: str) -> list[str]:
        normalizer, tokenizer = _moses(self.lang)
        text = normalizer.normalize(_WIDE_STOP.sub(". ", text).translate(_TO_ASCII))
        text = _without(text, "C")
        if self.lang == "ro":
            text = text.translate(_ROMANIAN)
        return self._fold(" ".join(tokenizer.tokenize(text, escape=False))).split(" ")

    def _fold(self, text: str) -> str:
        if not self.lowercase:
            return text
        decomposed = unicodedata.normalize("NFD", text.lower())
        return _without(decomposed, "Mn").lower()

    def _sources(self, text: str, output: str) -> Iterator[Span]:
        """Moses keeps no offsets, so each output character is matched to the nearest input like it."""
        inputs = [
            (folded, index)
            for index, char in enumerate(text)
            if not char.isspace() and unicodedata.category(char)[0] != "C"
            for folded in self._fold(char.translate(_TO_ASCII))
        ] or [("", 0)]
        at = 0
        for char in output:
            ahead = [folded for folded, _ in inputs[at : at + _LONGEST_REWRITE]]
            if char in ahead and (char.isalnum() or not any(map(str.isalnum, ahead[: ahead.index(char)]))):
                at += ahead.index(char)
            index = inputs[min(at, len(inputs) - 1)][1]
            yield index, index + 1
            at += bool(ahead) and (char in ahead or char.isalnum() == ahead[0].isalnum())


def _without(text: str, category: str) -> str:
    return text.translate({ord(char): None for char in set(text) if unicodedata.category(char).startswith(category)})


@cache
def _moses(lang: str) -> tuple[Any, Any]:
    try:
        import sacremoses
    except ImportError:
        raise TokenizerError("XLM tokenizers need Moses; run: pip install sacremoses") from None
    return sacremoses.MosesPunctNormalizer(lang=lang), sacremoses.MosesTokenizer(lang=lang)
