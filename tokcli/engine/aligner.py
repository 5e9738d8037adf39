"""Documents to tokens with their offsets and word ids, with no template around them.

An offset and a word id say which characters and which word of its text a token came from.
"""

from abc import ABC, abstractmethod
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from io import BytesIO
from itertools import accumulate, takewhile
from typing import NamedTuple

from tokcli.core.errors import InputError
from tokcli.core.limits import LIMITS
from tokcli.engine.encoder import Encoded, EncoderPlan, Renumbering, UnencodableError
from tokcli.engine.kernels.backend import native
from tokcli.engine.kernels.blocks import Documents, pack, unpack
from tokcli.engine.kernels.lowering import lower_steps
from tokcli.engine.kernels.rows import Rows
from tokcli.engine.models.bpe import Bpe, Dropout
from tokcli.engine.models.unigram import Unigram
from tokcli.engine.pipeline.added_tokens import AddedToken, FindTokens
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.steps import Piece, Span, Step, run_steps, white_space
from tokcli.engine.text.byte_alphabet import to_bytes, to_text
from tokcli.engine.text.unicode import CharSet


class _AlignedToken(NamedTuple):
    """One token, with the characters and the word that it came from."""

    id: int
    source: Span
    word_id: int
    spelling: str | None  # An added token, and Unigram's unknown token, are spelled as the text that they stand for.
    is_one_for_one: bool  # Each of its characters came from exactly one character of the source.
    is_added: bool
    added_spaces: int = 0  # So many of its leading spaces were put in by a step, and are not in the source.


def _aligned_tokens(
    pipeline: Pipeline, steps: list[Step], text: str, dropout: Dropout | None
) -> tuple[list[_AlignedToken], int]:
    """Return the tokens of one text, and the number of characters that the model dropped."""
    model = pipeline.model
    tokens: list[_AlignedToken] = []
    dropped = 0
    spans = [(index, index + 1) for index in range(len(text))]
    for word_id, word in enumerate(run_steps(steps, Piece(text, spans, lead=1))):
        if word.token_id is not None:
            tokens.append(_token(word.token_id, word, word_id, 0, len(word.text), word.text))
            continue
        dropped += model.count_dropped(word.text)
        found = model.tokenize(word.text, dropout) if isinstance(model, Bpe) else model.tokenize(word.text)
        for id_, start, end in found:
            shows_source = id_ == model.unk_id and isinstance(model, Unigram)
            token = _token(id_, word, word_id, start, end, word.text[start:end] if shows_source else None)
            tokens.append(token._replace(added_spaces=_added_spaces(word, start, end)))
    return tokens, dropped


def _without_spaces(span: Span, token: str, added_spaces: int, trims: list[bool], *, is_first: bool) -> Span:
    """Leave a token's outer spaces out of its offsets, once for each post-processor that asks for that.

    A true entry of `trims` spares a single space before the first token of a window.
    """
    (start, end), spaces = span, _trimmed_spaces()
    leading, trailing = len(token) - len(token.lstrip(spaces)), len(token) - len(token.rstrip(spaces))
    for spares_prefix in trims:
        if not (spares_prefix and leading == 1 and (is_first or start == 0)):
            start = min(start + max(leading - added_spaces, 0), end)
        end = max(end - trailing, start) if end >= trailing else end
    return start, end


def _trimmed_spaces() -> str:
    return "Ġ" + white_space()


def _token(id_: int, word: Piece, word_id: int, start: int, end: int, spelling: str | None) -> _AlignedToken:
    is_one_for_one = all(last - first == 1 for first, last in (word.spans or [])[start:end])
    return _AlignedToken(id_, word.source(start, end), word_id, spelling, is_one_for_one, word.token_id is not None)


def _added_spaces(word: Piece, start: int, end: int) -> int:
    """A prefix has no source of its own, and shares that of the character after it."""
    spans, spaces = word.spans or [], takewhile(lambda at: word.text[at] in _trimmed_spaces(), range(start, end))
    return sum(spans[at : at + 1] == spans[at + 1 : at + 2] for at in spaces)


class Aligned(NamedTuple):
    """Encoded rows with their word ids and offsets. Each column has 32-bit numbers, in the order of the ids."""

    encoded: Encoded
    word_ids: bytes
    offsets: bytes  # These are a start and an end for each token, in characters of its document.
    first_offsets: bytes  # A token has these where it is the first of a window. They are empty if nothing is trimmed.
    spellings: dict[int, str]  # By index, these tokens are spelled as the text that they stand for.
    # This has a byte for each document. It is 1 unless characters were merged or a prefix was spared from trimming,
    # which are the cases where our offsets differ from HF's on purpose.
    is_plain: bytes

    def row_offsets(self) -> bytes:
        """Return the offsets as they are where each row is one window."""
        if not self.first_offsets:
            return self.offsets
        offsets = bytearray(self.offsets)
        for start in (8 * end for end in (0, *unpack(self.encoded.rows.ends))):
            offsets[start : start + 8] = self.first_offsets[start : start + 8]
        return bytes(offsets)

    @classmethod
    def joined(cls, parts: Sequence["Aligned"]) -> "Aligned":
        if len(parts) == 1:
            return parts[0]
        starts = accumulate((part.encoded.rows.total for part in parts), initial=0)
        return cls(
            Encoded.joined([part.encoded for part in parts]),
            b"".join(part.word_ids for part in parts),
            b"".join(part.offsets for part in parts),
            b"".join(part.first_offsets for part in parts),
            {
                start + at: text
                for part, start in zip(parts, starts, strict=False)
                for at, text in part.spellings.items()
            },
            b"".join(part.is_plain for part in parts),
        )


class AlignerPlan:
    """The tables that threads share for finding offsets. Each thread then needs an aligner of its own."""

    def __init__(self, plan: EncoderPlan, *, trims: bool = True) -> None:
        """`trims` says whether offsets leave out spaces where the post-processor asks for that."""
        self.plan, self.pipeline = plan, plan.pipeline
        self.trims = (plan.dictionary or plan.pipeline).template.trims * trims
        steps = self.pipeline.steps
        self._stages = lower_steps(steps) if plan.model else None
        # Where no step parts words at spaces, a further split may give the cache words that repeat.
        self._finer = lower_steps(plan.stages.before_cache[len(steps) :]) or []
        if self.is_compiled:
            vocab = self.pipeline.model.vocab if self.trims else {}
            self._trimming = native.Trimming(self.trims, CharSet.of(_trimmed_spaces()).edges, vocab)
            self._cache = native.SharedCache()

    @property
    def is_compiled(self) -> bool:
        return self._stages is not None

    def new_aligner(self, dropout: Dropout | None = None) -> "Aligner":
        aligner: Aligner = PythonAligner(self, dropout)
        if self._stages is not None and (lowered := self.plan.model):
            model = self.pipeline.model
            shown_unknown = model.unk_id if isinstance(model, Unigram) else None
            kernel = native.Aligner(self._stages, self._finer, lowered, self._trimming, shown_unknown, self._cache)
            aligner = _NativeAligner(kernel, aligner, dropout)
        return _DictionaryAligner(aligner, Renumbering(self.plan.dictionary)) if self.plan.dictionary else aligner

    def align_long(self, aligner: "Aligner", text: bytes, size: int) -> Aligned:
        """Align one document in parts of about `size` bytes, since a whole one takes 45 times its size.

        An aligner cannot resume a document. So each part is aligned behind the end of the one before, whose tokens are
        then dropped, and whose last word shows how the numbers of the words go on.
        """
        ids, word_ids, offsets, spellings = BytesIO(), BytesIO(), BytesIO(), dict[int, str]()
        characters = last_word = special_tokens = dropped = 0
        for start, end, context, known in self._parts(aligner, text, size):
            aligned, skipped = aligner.align(Documents.of([context + text[start:end]])), known.encoded.rows.total
            words = _shifted(aligned.word_ids[4 * skipped :], last_word - unpack(known.word_ids)[-1] if skipped else 0)
            spellings |= {ids.tell() // 4 + at - skipped: one for at, one in aligned.spellings.items() if at >= skipped}
            ids.write(aligned.encoded.rows.ids[4 * skipped :])
            word_ids.write(words)
            offsets.write(_shifted(aligned.row_offsets()[8 * skipped :], characters - len(to_text(context))))
            special_tokens += aligned.encoded.special_tokens - known.encoded.special_tokens
            dropped += aligned.encoded.dropped - known.encoded.dropped
            characters, last_word = characters + len(to_text(text[start:end])), unpack(words)[-1] if words else 0
        encoded = Encoded(Rows.single(ids.getvalue()), special_tokens, dropped)
        return Aligned(encoded, word_ids.getvalue(), offsets.getvalue(), b"", spellings, b"\0")

    def _parts(self, aligner: "Aligner", text: bytes, size: int) -> Iterator[tuple[int, int, bytes, Aligned]]:
        """Yield each part's start and end, with the text before it and the tokens of that."""
        from tokcli.engine.pipeline.safe_boundaries import find_boundary

        start, context, known = 0, b"", aligner.align(Documents.of([b""]))
        for at in range(0, len(text) - size, size):
            cut = find_boundary(self.plan.stages.before_cache, text[at : at + size], errors="replace")
            ending = to_text(text[at : at + cut][-8 * LIMITS.offsets_context :])[-LIMITS.offsets_context :]
            tokens = aligner.align(Documents.of([to_bytes(ending)]))
            # The last token must be one that the whole text has too.
            if (
                len(ending) == LIMITS.offsets_context
                and tokens.offsets
                and unpack(tokens.offsets)[-1] > LIMITS.offsets_context // 2
            ):
                yield start, at + cut, context, known
                start, context, known = at + cut, to_bytes(ending), tokens
        yield start, len(text), context, known


class Aligner(ABC):
    """Encodes documents, and finds each token's offsets and word id. It serves one thread."""

    @abstractmethod
    def align(self, documents: Documents, first_number: int = 0, allowed_specials: Sequence[int] = ()) -> Aligned:
        """`first_number` counts the documents before these, which dropout is seeded by.

        `allowed_specials` is for one document, and a pipeline in which special tokens stay text. One that is spelled
        at any of these sorted places is a token after all.
        """


class PythonAligner(Aligner):
    """The aligner that runs the steps in Python, and defines the result."""

    def __init__(self, plan: AlignerPlan, dropout: Dropout | None) -> None:
        self._pipeline, self._trims, self._dropout = plan.pipeline, plan.trims, dropout and dropout.copy()

    def align(self, documents: Documents, first_number: int = 0, allowed_specials: Sequence[int] = ()) -> Aligned:
        pipeline, steps = self._pipeline, [_allowing(step, allowed_specials) for step in self._pipeline.steps]
        ids, ends, word_ids, offsets, first_offsets = (array("I") for _ in range(5))
        spellings, is_plain = dict[int, str](), bytearray()
        special_tokens = dropped = 0
        for data in documents.texts():
            if self._dropout:
                self._dropout.begin_document(first_number + len(ends))
            try:
                tokens, lost = _aligned_tokens(pipeline, steps, to_text(data), self._dropout)
            except InputError as error:
                raise UnencodableError(str(error), len(ends)) from None
            is_plain.append(all(map(self._is_plain, tokens)))
            for token in tokens:
                if token.spelling is not None:
                    spellings[len(ids)] = token.spelling
                special_tokens += token.is_added and token.id in pipeline.special_ids
                ids.append(token.id)
                word_ids.append(token.word_id)
                offsets.extend(self._trimmed(token, is_first=False))
                first_offsets.extend(self._trimmed(token, is_first=True) if self._trims else ())
            ends.append(len(ids))
            dropped += lost
        encoded = Encoded(Rows(ids.tobytes(), ends.tobytes()), special_tokens, dropped)
        return Aligned(encoded, bytes(word_ids), bytes(offsets), bytes(first_offsets), spellings, bytes(is_plain))

    def _trimmed(self, token: _AlignedToken, *, is_first: bool) -> tuple[int, int]:
        if not self._trims:
            return token.source
        spelling = self._pipeline.model.tokens[token.id] if token.spelling is None else token.spelling
        return _without_spaces(token.source, spelling, token.added_spaces, self._trims, is_first=is_first)

    def _is_plain(self, token: _AlignedToken) -> bool:
        as_in_hf = self._trimmed(token._replace(added_spaces=0), is_first=False)
        return token.is_one_for_one and as_in_hf == self._trimmed(token, is_first=False)


class _NativeAligner(Aligner):
    """The aligner that runs in the kernels."""

    def __init__(self, kernel: "native.Aligner", definition: Aligner, dropout: Dropout | None) -> None:
        self._kernel, self._definition = kernel, definition
        if dropout:
            kernel.set_dropout(dropout.threshold, dropout.seed)

    def align(self, documents: Documents, first_number: int = 0, allowed_specials: Sequence[int] = ()) -> Aligned:
        try:
            result = self._kernel.align(*documents[:3], first_number, pack(allowed_specials))
        except native.UnencodableError:
            return self._definition.align(documents, first_number, allowed_specials)  # It says which word, and where.
        except OverflowError as error:
            raise UnencodableError(f"cannot encode {error}; split it into smaller documents") from None
        return Aligned(Encoded(Rows(*result[:2]), *result[7:]), *result[2:7])


class _DictionaryAligner(Aligner):
    """Wraps an aligner, and changes its ids to a dictionary's."""

    def __init__(self, aligner: Aligner, renumbering: Renumbering) -> None:
        self._aligner, self._renumbering = aligner, renumbering

    def align(self, documents: Documents, first_number: int = 0, allowed_specials: Sequence[int] = ()) -> Aligned:
        aligned = self._aligner.align(documents, first_number, allowed_specials)
        return aligned._replace(encoded=self._renumbering.apply(aligned.encoded), spellings={})


class _FindAllowedTokens(FindTokens):
    """Finds special tokens only at the given places, and leaves them as text elsewhere."""

    def __init__(self, step: FindTokens, places: Sequence[int]) -> None:
        self.tokens, self.literal_special, self._regex = step.tokens, step.literal_special, step._regex
        self._places = places

    def stays_text(self, token: AddedToken, piece: Piece, start: int, end: int) -> bool:
        first, last = piece.source(start, end)
        return self.literal_special and bisect_left(self._places, first) == bisect_left(self._places, last)


def _shifted(numbers: bytes, by: int) -> bytes:
    import numpy as np

    return (np.frombuffer(numbers, np.uint32) + np.int64(by)).astype(np.uint32).tobytes()


def _allowing(step: Step, places: Sequence[int]) -> Step:
    return _FindAllowedTokens(step, places) if places and isinstance(step, FindTokens) else step
