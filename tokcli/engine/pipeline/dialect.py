"""Where SentencePiece and llama.cpp run the same vocabulary differently from HF.

A definition always holds HF's spelling, which is what gets saved. With a dialect, it runs as its own library does.
"""

import binascii
import copy
import struct
from dataclasses import dataclass

from tokcli.core.errors import TokenizerError
from tokcli.engine.models.base import Model, byte_token
from tokcli.engine.models.bpe import Bpe
from tokcli.engine.models.unigram import Unigram
from tokcli.engine.pipeline.added_tokens import AddedToken, FindTokens
from tokcli.engine.pipeline.charsmap import Charsmap, LongestKeys, SpacesByChunk, UnknownRuns, charsmap_of
from tokcli.engine.pipeline.decoder_steps import ByteFallback, DecoderStep, Fuse, Respell, Verbatim
from tokcli.engine.pipeline.spec import Spec
from tokcli.engine.pipeline.steps import Replace, Step

_MARKER = "▁"


@dataclass(frozen=True)
class Dialect:
    """Both rewrite by the longest key, and sum Unigram's scores in 32 bits over the whole text."""

    finds_special_tokens: bool  # llama.cpp does; for SentencePiece they are always text
    user_symbols: tuple[str, ...] = ()  # SentencePiece's user-defined pieces, which its normalizer leaves alone
    hidden: tuple[str, ...] = ()  # control pieces that are no added tokens, and that text never becomes either
    strays: tuple[str, ...] = ()  # Marian's tokens that stand for a whole run of unknown characters
    keeps_split: bool = False  # the steps are HF's, and only the tokens that text cannot become differ

    @property
    def is_slight(self) -> bool:
        """This says whether the one difference is that a word spelled like a byte token, as <0x41> is, stays text."""
        return self.keeps_split and self.finds_special_tokens

    def hiding(self, model: Model, special_tokens: list[str]) -> Model:
        byte_tokens = map(byte_token, range(256) if model.byte_fallback else ())
        return model.hiding([*special_tokens, *self.hidden, *byte_tokens])

    def model(self, model: Model, special_tokens: list[str]) -> Model:
        model = self.hiding(model, special_tokens)
        if isinstance(model, Bpe):
            model = copy.copy(model)
            model.ignore_merges = False  # which only HF needs, for the user's symbols
        return model.in_single_precision() if isinstance(model, Unigram) else model

    def normalizer(self, steps: list[Step], model: Model) -> list[Step]:
        rules = [LongestKeys(step, self.user_symbols) for step in steps if isinstance(step, Charsmap)]
        if any("  " in symbol for symbol in self.user_symbols) and any(map(_collapses_spaces, steps)):
            rest = [step for step in steps if not isinstance(step, Charsmap) and not _collapses_spaces(step)]
            steps = [SpacesByChunk(rules[0] if rules else None, self.user_symbols), *rest]
        else:
            steps = [rules.pop(0) if isinstance(step, Charsmap) else step for step in steps]
        return [*steps, UnknownRuns(model.pieces, self.strays)] if self.strays else steps

    def symbol_finder(self, model: Model) -> list[Step]:
        """SentencePiece's BPE looks for them in the normalized text, so what follows one gets no prefix."""
        tokens = {text: (model.vocab[text], AddedToken(text, special=False)) for text in self.user_symbols}
        return [FindTokens(tokens, literal_special=True)] if tokens and isinstance(model, Bpe) else []


def _collapses_spaces(step: Step) -> bool:
    return isinstance(step, Replace) and step.pattern.source == " {2,}"


def own_steps(rules: Spec, steps: list[DecoderStep]) -> list[DecoderStep]:
    """Return the steps that run in place of HF's `steps`."""
    if unk_token := rules.optional("unk_token", str):
        unmark = _Unmark(unk_token, rules.get("unk_surface", str), rules.get("strips_prefix", bool))
        steps = [unmark, *(step for step in steps if isinstance(step, ByteFallback | Fuse))]
    encoded = rules.get("denormalizer", str, "")
    return [*steps, Denormalize(encoded)] if encoded else steps


class _Unmark(Respell):
    """Only a marker counts as the prefix, so the space that begins the unknown token's text stays."""

    def __init__(self, unk_token: str, unk_surface: str, strips_prefix: bool) -> None:
        def unmark(token: str, first: bool, last: bool) -> str:
            return (token.removeprefix(_MARKER) if first and strips_prefix else token).replace(_MARKER, " ")

        super().__init__(unmark, list, depends_on_first=strips_prefix)
        self._unk_token, self._unk_surface = unk_token, Verbatim(unk_surface)

    def spell(self, token: str, first: bool, last: bool) -> str:
        return self._unk_surface if token == self._unk_token else super().spell(token, first, last)


class Denormalize(DecoderStep):
    """Rewrites a row's text by the model's denormalization rules."""

    def __init__(self, encoded: str) -> None:
        try:
            self._charsmap = charsmap_of(binascii.a2b_base64(encoded))
        except (ValueError, struct.error):
            raise TokenizerError("the model's denormalization rules are damaged; download it again") from None
        self._keys = LongestKeys(self._charsmap, ())

    def apply(self, tokens: list[str], keep_bytes: bool, has_first: bool = True, has_last: bool = True) -> list[str]:
        return [self._keys.rewrite("".join(tokens))]

    def replacements(self) -> None:
        """The longest key wins at each place, which no order of replacements can say."""

    def settled(self, text: str) -> tuple[str, str]:
        """Return the result for the start of a text that may go on, and the rest, in which a key may yet end."""
        start = 0
        while start < len(text) and not self._starts_a_key(text[start:]):
            longest = self._keys.longest_key(text, start)
            start = longest[1] if longest else start + 1
        return self._keys.rewrite(text[:start]), text[start:]

    def _starts_a_key(self, text: str) -> bool:
        following = self._charsmap.next_characters(self._charsmap.root)
        for char in text:
            if char not in following:
                return False
            following = self._charsmap.next_characters(following[char][0])
        return bool(following)
