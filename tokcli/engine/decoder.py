"""Rows of ids back to text, and the removal of the spaces that a word-level tokenizer leaves at punctuation."""

import re
from collections.abc import Iterable
from itertools import chain

from tokcli.core.errors import InputError, quote
from tokcli.engine.kernels.backend import native
from tokcli.engine.kernels.blocks import unpack
from tokcli.engine.kernels.id_formatter import IdFormatter, UnknownIdError
from tokcli.engine.kernels.rows import IGNORED, Rows
from tokcli.engine.pipeline.decoders import for_piece
from tokcli.engine.pipeline.pipeline import Pipeline

_CONTEXTS = (8, 48)  # A cut is proved from so many ids on each side. Each replacement uses up some of their text.
_TRIES = 32


def unknown_id_message(pipeline: Pipeline, id_: object) -> str:
    if id_ == IGNORED:
        return f"the id {IGNORED} is no token, but a label that is left out of the loss; remove those before decoding"
    return (
        f"the id {quote(id_)} is not in the vocabulary, which ends at {pipeline.vocab_size - 1}; "
        "decode with the tokenizer that made these ids"
    )


def tokens_of(pipeline: Pipeline, ids: Iterable[int]) -> list[str]:
    """Return what the pipeline's decoder takes."""
    try:
        return list(map(pipeline.decoder_inputs.__getitem__, ids))
    except (KeyError, TypeError) as error:
        id_ = error.args[0] if isinstance(error, KeyError) else "[...]"
        raise InputError(unknown_id_message(pipeline, id_)) from None


class RowDecoder:
    """Turns rows into bytes, which are not always UTF-8. It equals `Decoder.decode_bytes` on each row."""

    def __init__(self, pipeline: Pipeline, inputs: dict[int, str] | None = None) -> None:
        """`inputs` gives what the decoder takes for each id, in place of the pipeline's own."""
        self._pipeline = pipeline
        self._inputs = pipeline.decoder_inputs if inputs is None else inputs
        decoder = pipeline.decoder
        self._after_table = None if "" in pipeline.model.vocab else decoder.after_spelling
        self._formatter = IdFormatter(
            self._text_of,
            pipeline.vocab_size if inputs is None else max(inputs, default=-1) + 1,
            tokens=len(self._inputs),
            depends_on_first=decoder.depends_on_first,
            depends_on_last=decoder.depends_on_last,
        )
        self._blanks = IdFormatter(
            lambda id_, first, last: b"" if id_ in self._inputs else None, pipeline.vocab_size, tokens=len(self._inputs)
        )
        # A table alone gives the text, so a row may be cut between any two ids.
        self.cuts_anywhere = self._after_table == []
        # The kernels do all of the work, without the GIL.
        self.takes_parts = self.cuts_anywhere or (
            self._after_table is not None and self._formatter.lowered(tuple(self._after_table)) is not None
        )
        self.depends_on_place = decoder.depends_on_first or decoder.depends_on_last or not self.cuts_anywhere

    def decode(self, rows: Rows, closing: bytes, *, has_first: bool = True, has_last: bool = True) -> bytes:
        """Decode whole rows, or a piece of one row that was cut where `inner_span` allows."""
        if self.cuts_anywhere:
            return self._formatter.spell(rows, b"", closing, has_first=has_first, has_last=has_last)
        if self._after_table is not None:
            steps = for_piece(self._after_table, has_first, has_last)
            return self._formatter.spell_through(steps, rows, closing, has_first=has_first, has_last=has_last)
        try:
            token_rows = [[self._inputs[id_] for id_ in row] for row in rows.lists()]
        except KeyError:
            raise UnknownIdError from None
        decode = self._pipeline.decoder.decode_bytes
        return b"".join(decode(tokens, has_first=has_first, has_last=has_last) + closing for tokens in token_rows)

    def kernel(self, more_ids: int) -> "tuple[native.IdFormatter, list[native.Stage]] | None":
        """Return the table and the stages that decode whole rows, once enough ids have come to pay for them."""
        if self._after_table is None or self._formatter.is_sparse or not self._formatter.is_worth_compiling(more_ids):
            return None
        stages = self._formatter.lowered(tuple(self._after_table))
        return None if stages is None else (self._formatter.compiled(), stages)

    def inner_span(self, ids: bytes) -> tuple[int, int] | None:
        """Find a stretch of these ids whose text is the same whatever stands before and after them in their row.

        The row may be cut at both ends of the stretch, and the pieces decoded apart. The stretch leaves out at
        least the first id and the last, and may be empty. None says that no such place is known.
        """
        numbers = unpack(ids)
        if self.cuts_anywhere:
            return (1, len(numbers) - 1) if len(numbers) >= 2 else None
        if not (start := self._safe_cut(numbers, range(1, len(numbers)))):
            return None
        # The second cut is proved within what the first leaves, so that they hold together.
        rest = numbers[start:]
        return start, start + self._safe_cut(rest, range(len(rest) - 1, 0, -1))

    def _safe_cut(self, ids: "memoryview[int]", places: range) -> int:
        """Try the first of these places, and then some from all over. Return 0 if none is known to be safe."""
        for context in _CONTEXTS:
            inner = places[min(context, len(places) // 2) :]
            for at in chain(inner[:_TRIES], places[:: len(places) // _TRIES + 1]):
                try:
                    left = [self._inputs[id_] for id_ in ids[max(at - context, 0) : at]]
                    right = [self._inputs[id_] for id_ in ids[at : at + context]]
                except KeyError:
                    continue  # It is for `check` and `decode` to report an unknown id.
                if self._pipeline.decoder.is_safe_cut(left, right):
                    return at
        return 0

    def check(self, rows: Rows) -> None:
        """Raise UnknownIdError if `decode` would."""
        self._blanks.spell(rows)

    def _text_of(self, id_: int, first: bool, last: bool) -> bytes | None:
        token = self._inputs.get(id_)
        return None if token is None else self._pipeline.decoder.spell(token, first, last)


_APOSTROPHE = "(?:'|’)"
_ENGLISH = r"(?:t|s|m|d|re|ve|ll|clock|am)(?![a-z0-9\x80-\xff])"
_ELIDED = ("[cdjlmnst]", "qu", "jusqu", "(?:lors|puis|quoi|quel|pres)qu", "aujourd")
_WORD = r"[a-z0-9\x80-\xff]"
_APART = " '"


def _after(word: str, more: str = "") -> str:
    return f"(?<=(?<![a-z0-9'\\x80-\\xff]){word}{more})"


# Each match is one space. Moses writes `l 'homme` by its English rules, and `l' homme` by its French ones.
_GAP = re.compile(
    "|".join(
        (
            r"(?<=\S) (?=[.,!?;:%)\]}])",
            r"(?<=[(\[{]) (?=\S)",
            rf"(?<=\S) (?={_APOSTROPHE}{_ENGLISH}|n{_APOSTROPHE}t(?!{_WORD}))",
            *(f"{_after(word)} (?={_APOSTROPHE}{_WORD})" for word in _ELIDED),
            *(f"{_after(word, mark)} (?={_WORD})" for word in _ELIDED for mark in "'’"),
            rf"(?<={_WORD}) (?=' {_ENGLISH})",  # BERT sets the apostrophe apart on both sides
            rf"(?<={_WORD} ') (?={_ENGLISH})",
            *(f"{_after(word)} (?=' {_WORD})|{_after(word, _APART)} (?={_WORD})" for word in _ELIDED),
        )
    )
    .join(("(?= )(?:", ")"))
    .encode(),
    re.IGNORECASE,
)
_REACH = 16  # bytes that the pattern looks at on either side


def clean_up(data: bytes) -> bytes:
    return _GAP.sub(b"", data)


class Cleaner:
    """Applies `clean_up` to text that comes in pieces."""

    def __init__(self) -> None:
        self._before = self._held = b""

    def feed(self, data: bytes, *, is_last: bool = False) -> bytes:
        text, start = self._before + self._held + data, len(self._before)
        end = len(text) if is_last else max(len(text) - _REACH, text.rfind(b"\n") + 1, start)
        gaps = [match.start() for match in _GAP.finditer(text, start) if match.start() < end]
        self._before, self._held = text[max(end - _REACH, 0) : end], text[end:]
        starts = (start, *(gap + 1 for gap in gaps))
        return b"".join(text[left:right] for left, right in zip(starts, (*gaps, end), strict=True))
