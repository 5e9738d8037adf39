"""Decoding ids that are in memory: lists, arrays and tensors."""

from collections.abc import Iterable
from operator import index
from typing import Any

from tokcli.core.errors import InputError, UsageError, quote
from tokcli.engine.decoder import RowDecoder, unknown_id_message
from tokcli.engine.kernels.backend import native
from tokcli.engine.kernels.blocks import pack
from tokcli.engine.pipeline.decode_stream import DecodeStream, DenormalizedStream, TokenwiseStream
from tokcli.engine.pipeline.pipeline import Pipeline


class TextDecoder:
    """Decodes rows of ids to strings, as the pipeline's decoder does. Threads can share it."""

    def __init__(self, pipeline: Pipeline, inputs: dict[int, str] | None = None) -> None:
        """`inputs` gives what the decoder takes for each id, in place of the pipeline's own."""
        self._pipeline = pipeline
        self._inputs = pipeline.decoder_inputs if inputs is None else inputs
        self._rows = RowDecoder(pipeline, self._inputs)
        self._kernel: tuple[native.IdFormatter, list[native.Stage]] | None = None
        self._special_ids = pack(sorted(pipeline.special_ids))
        self._errors = "replace" if pipeline.decoder.replaces_as_python else "strict"
        # Streams share these: one is for those that keep special tokens, and one for those that skip them.
        self._inner_texts: tuple[dict[int, str], dict[int, str]] = {}, {}

    def __reduce__(self) -> tuple[Any, ...]:
        return TextDecoder, (self._pipeline, self._inputs)

    def decode(self, rows: list[Any], skips_special: bool, *, as_bytes: bool = False) -> list[Any]:
        """Return the text of each row, or its bytes."""
        rows = [row if type(row) is list else as_list(row) for row in rows]
        texts = self.in_kernels(rows, skips_special, as_bytes=as_bytes)
        if None not in texts:
            return texts
        pairs = zip(rows, texts, strict=True)
        return [self._by_definition(row, skips_special, as_bytes) if text is None else text for row, text in pairs]

    def in_kernels(self, rows: list[Any], skips_special: bool, *, as_bytes: bool = False) -> list[Any]:
        """This is `decode` for lists, but it gives None for each row that the kernels leave to the definition."""
        if not self._kernel:
            self._kernel = self._rows.kernel(sum(map(len, rows)))
        if not self._kernel:
            return [None] * len(rows)
        skipped = self._special_ids if skips_special else b""
        return native.decode_rows(*self._kernel, rows, skipped, None if as_bytes else self._errors)

    def stream(self, skips_special: bool) -> DecodeStream:
        skipped = self._pipeline.special_ids if skips_special else frozenset()
        decoder, inner_texts = self._pipeline.decoder, self._inner_texts[skips_special]
        if decoder.denormalizer:
            return DenormalizedStream(self._before_denormalizer, skipped, decoder.errors, decoder.denormalizer)
        if self._rows.cuts_anywhere and not decoder.depends_on_last:
            return TokenwiseStream(self._decode_bytes, skipped, decoder.errors, self._inner_bytes, inner_texts)
        return DecodeStream(self._decode_bytes, skipped, decoder.errors)

    def _before_denormalizer(self, ids: list[int]) -> bytes:
        return self._pipeline.decoder.before_denormalizer(self._tokens(list(map(self._checked, ids)), False))

    def _decode_bytes(self, ids: list[int]) -> bytes:
        data: bytes = self.decode([ids], False, as_bytes=True)[0]
        return data

    def _inner_bytes(self, id_: int) -> bytes:
        return self._pipeline.decoder.spell(self._inputs[self._checked(id_)], False, False)

    def _by_definition(self, ids: list[Any], skips_special: bool, as_bytes: bool) -> str | bytes:
        try:
            tokens = self._tokens(ids, skips_special)
        except (KeyError, TypeError):
            tokens = self._tokens([self._checked(id_) for id_ in ids], skips_special)
        decoder = self._pipeline.decoder
        return decoder.decode_bytes(tokens) if as_bytes else decoder.decode(tokens)

    def _tokens(self, ids: list[int], skips_special: bool) -> list[str]:
        if skips_special:
            ids = [id_ for id_ in ids if id_ not in self._pipeline.special_ids]
        return list(map(self._inputs.__getitem__, ids))

    def _checked(self, value: Any) -> int:
        if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
            raise InputError("these are rows of ids, not one row; use decode_batch, or decode one row at a time")
        id_ = index(value) if hasattr(value, "__index__") else value  # The items of a tensor do not hash as numbers.
        if not isinstance(id_, int) or id_ not in self._inputs:
            raise InputError(unknown_id_message(self._pipeline, id_))
        return id_


def as_list(ids: Any) -> list[Any]:
    listed = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(listed, str | bytes) or not isinstance(listed, Iterable):
        raise UsageError(f"expected ids, found {quote(ids)}; give a list of numbers")
    return list(listed)
