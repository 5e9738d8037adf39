"""Where SentencePiece and llama.cpp run the same vocabulary differently from HF.

A definition always holds HF's spelling, which is what gets saved. With a dialect, it runs as its own library does.
"""

import copy
from dataclasses import dataclass

from tokcli.models.base import Model, byte_token
from tokcli.models.bpe import Bpe
from tokcli.models.unigram import Unigram
from tokcli.pipeline.added_tokens import AddedToken, FindTokens
from tokcli.pipeline.steps import Step


@dataclass(frozen=True)
class Dialect:
    """Both rewrite by the longest key, and sum Unigram's scores in 32 bits over the whole text."""

    finds_special_tokens: bool  # llama.cpp does; for SentencePiece they are always text
    user_symbols: tuple[str, ...] = ()  # SentencePiece's user-defined pieces, which its normalizer leaves alone

    def model(self, model: Model, special_tokens: list[str]) -> Model:
        model = model.hiding([*special_tokens, *map(byte_token, range(256) if model.byte_fallback else ())])
        if isinstance(model, Bpe):
            model = copy.copy(model)
            model.ignore_merges = False  # which only HF needs, for the user's symbols
        return model.in_single_precision() if isinstance(model, Unigram) else model

    def normalizer(self, steps: list[Step]) -> list[Step]:
        from tokcli.pipeline.charsmap import Charsmap, LongestKeys

        return [LongestKeys(step, self.user_symbols) if isinstance(step, Charsmap) else step for step in steps]

    def symbol_finder(self, model: Model) -> list[Step]:
        """SentencePiece's BPE looks for them in the normalized text, so what follows one gets no prefix."""
        tokens = {text: (model.vocab[text], AddedToken(text, special=False)) for text in self.user_symbols}
        return [FindTokens(tokens, literal_special=True)] if tokens and isinstance(model, Bpe) else []
