"""A `tiktoken.Encoding` on our engine. Its public methods all end in a core, which is what is replaced."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any, Literal, Self

import tiktoken

from tokcli.api.decoding import TextDecoder
from tokcli.core.errors import InputError, TokcliError, TokenizerError, UsageError, quote, warn
from tokcli.engine.kernels.blocks import pack
from tokcli.engine.kernels.rows import RowTemplate
from tokcli.engine.pipeline.decoder_steps import Verbatim
from tokcli.engine.pipeline.definition import Definition
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.text.byte_alphabet import ALPHABET
from tokcli.engine.text.pattern_syntax import Parser
from tokcli.execution.threads import usable_cpus
from tokcli.formats.tiktoken import components_for, model_of_ranks
from tokcli.rows.strings import Examples, TextEncoder

Tokens = Literal["all"] | Collection[str]

_BARE = RowTemplate([], [])


class StandInEncoding(tiktoken.Encoding):  # type: ignore[misc]
    """The batch methods take the engine's threads in place of tiktoken's."""

    @classmethod
    def of(cls, original: Any) -> Any:
        try:
            core = _Core(original)
        except TokcliError as error:
            warn(f"{quote(original.name)} stays on tiktoken's own engine: {error}")
            return original
        encoding: Self = object.__new__(cls)
        encoding.__dict__.update(vars(original), _core_bpe=core, _original=original)
        return encoding

    def encode_ordinary_batch(self, text: Iterable[str], *, num_threads: int = 8) -> list[list[int]]:
        texts = list(text)
        try:
            return self._core_bpe.encode_each(texts, num_threads)  # type: ignore[no-any-return]
        except (InputError, UsageError):  # It is for tiktoken to mend surrogates, and to word the other errors.
            return super().encode_ordinary_batch(texts, num_threads=num_threads)  # type: ignore[no-any-return]

    def encode_batch(
        self,
        text: Iterable[str],
        *,
        num_threads: int = 8,
        allowed_special: Tokens = frozenset(),
        disallowed_special: Tokens = "all",
    ) -> list[list[int]]:
        texts, specials = list(text), self.special_tokens_set
        watched = _any_of(frozenset((*specials, *(() if disallowed_special == "all" else disallowed_special))))
        is_ordinary = [isinstance(one, str) and not watched.search(one) for one in texts]
        ordinary = [one for one, is_so in zip(texts, is_ordinary, strict=True) if is_so]
        rows = iter(self.encode_ordinary_batch(ordinary, num_threads=num_threads))
        options = {"allowed_special": allowed_special, "disallowed_special": disallowed_special}
        return [
            next(rows) if is_so else self.encode(one, **options) for one, is_so in zip(texts, is_ordinary, strict=True)
        ]

    def decode_batch(
        self, batch: Iterable[Sequence[int]], *, errors: str = "replace", num_threads: int = 8
    ) -> list[str]:
        return [self.decode(tokens, errors) for tokens in batch]

    def decode_bytes_batch(self, batch: Iterable[Sequence[int]], *, num_threads: int = 8) -> list[bytes]:
        return list(map(self._core_bpe.decode_bytes, batch))

    def __reduce__(self) -> tuple[Any, ...]:
        return StandInEncoding.of, (self._original,)


class _Core:
    """What this does not define, such as the lookups of single tokens, goes to tiktoken's own core."""

    def __init__(self, original: Any) -> None:
        self._original, self._specials = original._core_bpe, original._special_tokens
        vocab = {token.decode("latin-1").translate(ALPHABET): rank for token, rank in original._mergeable_ranks.items()}
        pattern = Parser(original._pat_str, fancy=True).respell()
        self._pipeline = Pipeline(Definition(model_of_ranks(vocab), components_for(pattern)))
        self._encoder = TextEncoder(self._pipeline)
        if not self._encoder.plan.is_compiled:
            raise TokenizerError("tokcli would run it in Python, which is slower")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def encode_ordinary(self, text: str) -> Any:
        try:
            return self._encoder.encode_text(text)
        except (InputError, UsageError):
            return self._original.encode_ordinary(text)

    def encode_each(self, texts: list[str], threads: int) -> list[list[int]]:
        blocks = self._encoder.rows(Examples.of_strings(texts), _BARE, None, min(threads, usable_cpus()))
        return [row for rows in blocks for row in rows.lists()]

    def encode(self, text: str, allowed_special: Collection[str]) -> Any:
        if not isinstance(allowed_special, set | frozenset) or not isinstance(text, str):
            return self._original.encode(text, allowed_special)
        parts = _any_of(frozenset(self._specials.keys() & allowed_special)).split(text) if allowed_special else [text]
        try:
            ids = self._encoder.encode_text(parts[0])
            for special, following in zip(parts[1::2], parts[2::2], strict=True):
                ids += (self._specials[special], *self._encoder.encode_text(following))
        except InputError:
            return self._original.encode(text, allowed_special)
        return ids

    def encode_to_tiktoken_buffer(self, text: str, allowed_special: Collection[str]) -> bytes:
        return pack(self.encode(text, allowed_special))

    def decode_bytes(self, tokens: Any) -> Any:
        data = self._decoder.in_kernels([tokens], False, as_bytes=True)[0] if type(tokens) in (list, tuple) else None
        return self._original.decode_bytes(tokens) if data is None else data

    @cached_property
    def _decoder(self) -> TextDecoder:
        specials = {id_: Verbatim(token) for token, id_ in self._specials.items()}
        return TextDecoder(self._pipeline, specials | self._pipeline.model.tokens)


@lru_cache(maxsize=64)
def _any_of(tokens: frozenset[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")
