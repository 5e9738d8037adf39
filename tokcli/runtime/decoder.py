"""Ids back to text."""

from collections.abc import Iterable

from tokcli.errors import InputError, quote
from tokcli.kernels.id_formatter import IdFormatter, UnknownIdError
from tokcli.kernels.rows import Rows
from tokcli.pipeline.pipeline import Pipeline


def unknown_id_message(pipeline: Pipeline, id_: object) -> str:
    return (
        f"the id {quote(id_)} is not in the vocabulary, which ends at {pipeline.vocab_size - 1}; "
        "decode with the tokenizer that made these ids"
    )


def tokens_of(pipeline: Pipeline, ids: Iterable[int]) -> list[str]:
    """What the pipeline's decoder takes."""
    try:
        return list(map(pipeline.decoder_inputs.__getitem__, ids))
    except (KeyError, TypeError) as error:
        id_ = error.args[0] if isinstance(error, KeyError) else "[...]"
        raise InputError(unknown_id_message(pipeline, id_)) from None


class RowDecoder:
    """Rows to bytes, which are not always UTF-8. It equals `Decoder.decode_bytes` on each row."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._inputs = pipeline.decoder_inputs
        decoder = pipeline.decoder
        self.takes_parts = decoder.is_tokenwise and "" not in pipeline.model.vocab
        self.depends_on_place = decoder.depends_on_first or decoder.depends_on_last
        self._formatter = IdFormatter(
            self._text_of,
            pipeline.vocab_size,
            depends_on_first=decoder.depends_on_first,
            depends_on_last=decoder.depends_on_last,
        )
        self._blanks = IdFormatter(lambda id_, first, last: b"" if id_ in self._inputs else None, pipeline.vocab_size)

    def decode(self, rows: Rows, closing: bytes, *, has_first: bool = True, has_last: bool = True) -> bytes:
        """Decode whole rows, or a piece of one row that was cut where `inner_span` allows."""
        if self.takes_parts:
            return self._formatter.spell(rows, b"", closing, has_first=has_first, has_last=has_last)
        try:
            token_rows = [[self._inputs[id_] for id_ in row] for row in rows.lists()]
        except KeyError:
            raise UnknownIdError from None
        return b"".join(self._pipeline.decoder.decode_bytes(tokens) + closing for tokens in token_rows)

    def inner_span(self, ids: bytes) -> tuple[int, int] | None:
        """Find a stretch of these ids whose text is the same whatever stands before and after them in their row.

        The row may be cut at both ends of the stretch, and the pieces decoded apart. The stretch leaves out at
        least the first id and the last. None says that no such place is known.
        """
        count = len(ids) // 4
        return (1, count - 1) if self.takes_parts and count >= 2 else None

    def check(self, rows: Rows) -> None:
        """Raise UnknownIdError if `decode` would."""
        self._blanks.spell(rows)

    def _text_of(self, id_: int, first: bool, last: bool) -> bytes | None:
        token = self._inputs.get(id_)
        return None if token is None else self._pipeline.decoder.spell(token, first, last)
