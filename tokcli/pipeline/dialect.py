"""Where SentencePiece and llama.cpp run the same vocabulary differently from HF.

A definition always holds HF's spelling, which is what gets saved. With a dialect, it runs as its own library does.
"""

from dataclasses import dataclass

from tokcli.models.base import Model, byte_token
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
        return model.in_single_precision() if isinstance(model, Unigram) else model

    def normalizer(self, steps: list[Step]) -> list[Step]:
        from tokcli.pipeline.charsmap import Charsmap, LongestKeys

        return [LongestKeys(step, self.user_symbols) if isinstance(step, Charsmap) else step for step in steps]

    def symbol_finder(self, added: dict[int, AddedToken]) -> list[Step]:
        """SentencePiece looks for them after it has normalized the text, so what follows one gets no prefix."""
        tokens = {token.content: (id_, token) for id_, token in added.items() if not token.special}
        return [FindTokens(tokens, literal_special=True)] if tokens else []
