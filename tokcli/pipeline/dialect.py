"""Where SentencePiece and llama.cpp run the same vocabulary differently from HF.

A definition always holds HF's spelling, which is what gets saved. With a dialect, it runs as its own library does.
"""

import copy
from dataclasses import dataclass

from tokcli.models.base import Model, byte_token
from tokcli.models.bpe import Bpe
from tokcli.models.unigram import Unigram
from tokcli.pipeline.added_tokens import AddedToken, FindTokens
from tokcli.pipeline.steps import Replace, Step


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
        from tokcli.pipeline.charsmap import Charsmap, LongestKeys, SpacesByChunk, UnknownRuns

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
