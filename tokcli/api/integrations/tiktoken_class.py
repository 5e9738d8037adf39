"""A `tiktoken.Encoding` on our engine. Its public methods all end in a core, which is what is replaced."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, lru_cache, wraps
from typing import Any, Literal

import tiktoken

from tokcli.api.decoding import TextDecoder
from tokcli.api.integrations import switch
from tokcli.core.errors import InputError, TokcliError, TokenizerError, UsageError, logging_warnings, quote, warn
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
_FOR_ONE_ROW = "encode", "encode_ordinary", "decode", "decode_bytes"


def _batch_method(ours: Callable[..., Any]) -> Any:
    """Leave a call to tiktoken if it would refuse the thread count, or would call a subclass's method for each row."""

    @wraps(getattr(tiktoken.Encoding, ours.__name__))
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        threads = options.get("num_threads")
        is_usual = threads is None or (type(threads) is int and threads > 0)
        is_usual &= all(getattr(type(self), name) is getattr(tiktoken.Encoding, name) for name in _FOR_ONE_ROW)
        is_ours = is_usual and isinstance(self._core_bpe, _Core)
        return (ours if is_ours else _library(ours.__name__))(self, *arguments, **options)

    return method


class _Methods:
    """What takes over from the methods of an `Encoding`. The batch methods take the engine's threads."""

    @property
    def _core_bpe(self) -> Any:
        """A core that the program has put in the place of the first may have other tables, and so is left alone."""
        source, core = self.__dict__.get("_tokcli") or _source_of(self), self.__dict__["_core_bpe"]
        return source.core if source.original is core else core

    @_core_bpe.setter
    def _core_bpe(self, core: Any) -> None:
        vars(self).setdefault("_core_bpe", core)
        _source_of(self)
        vars(self)["_core_bpe"] = core

    @_batch_method
    def encode_ordinary_batch(self, text: Iterable[str], *, num_threads: int | None = 8) -> Any:
        texts = list(text)
        try:
            return self._core_bpe.encode_each(texts, num_threads)
        except (InputError, UsageError):  # It is for tiktoken to mend surrogates, and to word the other errors.
            return _library("encode_ordinary_batch")(self, texts, num_threads=num_threads)

    @_batch_method
    def encode_batch(
        self: Any,
        text: Iterable[str],
        *,
        num_threads: int | None = 8,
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

    @_batch_method
    def decode_batch(
        self: Any, batch: Iterable[Sequence[int]], *, errors: str = "replace", num_threads: int = 8
    ) -> Any:
        return [self.decode(tokens, errors) for tokens in batch]

    @_batch_method
    def decode_bytes_batch(self, batch: Iterable[Sequence[int]], *, num_threads: int = 8) -> list[bytes]:
        return list(map(self._core_bpe.decode_bytes, batch))


class StandInEncoding(_Methods, tiktoken.Encoding):  # type: ignore[misc]
    """An `Encoding` that runs on the engine whether or not the switch is on."""

    @classmethod
    def of(cls, original: Any) -> Any:
        encoding: Any = object.__new__(cls)
        vars(encoding).update(vars(original), _original=original)
        is_ours = isinstance(encoding._core_bpe, _Core)
        for message in _source_of(encoding).warnings:
            warn(message)
        return encoding if is_ours else original

    def __reduce__(self) -> tuple[Any, ...]:
        return StandInEncoding.of, (self._original,)


class _Source:
    """What a core is built from when it is first used. It copies the tables, which programs go on to change."""

    def __init__(self, encoding: Any) -> None:
        self._name, self.original = encoding.name, vars(encoding)["_core_bpe"]
        self._tables = encoding._pat_str, dict(encoding._mergeable_ranks), dict(encoding._special_tokens)
        self.warnings: list[str] = []

    @cached_property
    def core(self) -> Any:
        with logging_warnings(is_shown=False) as remarks:
            self.warnings = remarks.warnings
            try:
                core = _Core(self.original, *self._tables)
            except TokcliError as error:
                warn(message := f"{quote(self._name)} stays on tiktoken's own engine: {error}")
                switch.report(message)
                return self.original
        switch.report(f"{quote(self._name)} runs on tokcli's engine", is_routine=True)
        return core


def _source_of(encoding: Any) -> Any:
    return vars(encoding).get("_tokcli") or vars(encoding).setdefault("_tokcli", _Source(encoding))


class _Core:
    """What this does not define, such as the lookups of single tokens, goes to tiktoken's own core."""

    def __init__(self, original: Any, pattern: str, ranks: dict[bytes, int], specials: dict[str, int]) -> None:
        self._original, self._specials = original, specials
        vocab = {token.decode("latin-1").translate(ALPHABET): rank for token, rank in ranks.items()}
        pattern = Parser(pattern, fancy=True).respell()
        self._pipeline = Pipeline(Definition(model_of_ranks(vocab), components_for(pattern)))
        self._encoder = TextEncoder(self._pipeline)
        if not self._encoder.plan.is_compiled:
            raise TokenizerError("tokcli would run it in Python, which is slower")
        vars(self).update({name: getattr(original, name) for name in dir(original) if not hasattr(_Core, name)})

    def encode_ordinary(self, text: str) -> Any:
        try:
            return self._encoder.encode_text(text)
        except (InputError, UsageError):
            return self._original.encode_ordinary(text)

    def encode_each(self, texts: list[str], threads: int | None) -> list[list[int]]:
        blocks = self._encoder.rows(Examples.of_strings(texts), _BARE, None, threads and min(threads, usable_cpus()))
        return [row for rows in blocks for row in rows.lists()]

    def encode(self, text: str, allowed_special: Collection[str]) -> Any:
        if not isinstance(allowed_special, (set, frozenset)) or not isinstance(text, str):
            return self._original.encode(text, allowed_special)
        try:
            if not allowed_special:
                return self._encoder.encode_text(text)
            parts = _any_of(frozenset(self._specials.keys() & allowed_special)).split(text)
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


_library = switch.Replacement(tiktoken.Encoding, vars(_Methods)).original
