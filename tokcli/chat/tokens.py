"""Rendered texts to ids, and their answers' places to ranges of tokens.

A token is labelled if any of it is in an answer, so one that merges across the start is not lost. Offsets define
that. Most texts need none, since each answer starts and ends within a few tokens of a special token.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tokcli.calls.encoding import TextEncoder
from tokcli.chat.answers import Span
from tokcli.chat.outline import Rendered
from tokcli.corpus.losses import DROPPED, Loss
from tokcli.kernels.blocks import pack, unpack
from tokcli.kernels.rows import IGNORED
from tokcli.kernels.strings import join_texts
from tokcli.pipeline.pipeline import Pipeline
from tokcli.runtime.encoder import UnencodableError

_NO_LABEL = pack([IGNORED % (1 << 32)])
_LONGEST_HEADER = 64  # characters between a special token and an answer's edge


class Tokens(NamedTuple):
    """A rendered conversation's ids, with the ranges of them that are to be learned."""

    text: str
    ids: bytes
    offsets: bytes  # These are a start and an end for each token, if they were asked for.
    learned: list[Span]  # These are ranges of tokens.
    losses: Sequence[tuple[Loss, int]]

    def labels(self) -> bytes:
        pieces, done = list[bytes](), 0
        for start, end in self.learned:
            pieces += _NO_LABEL * (start - done), self.ids[4 * max(start, done) : 4 * end]
            done = max(start, end)
        return b"".join(pieces) + _NO_LABEL * (len(self.ids) // 4 - done)

    def text_end(self, count: int) -> int:
        """Return where the text of the first `count` tokens ends."""
        return unpack(self.offsets)[2 * count - 1] if count else 0

    def with_start(self, ids: list[int]) -> "Tokens":
        learned = [(start + len(ids), end + len(ids)) for start, end in self.learned]
        return Tokens(self.text, pack(ids) + self.ids, bytes(8 * len(ids)) + self.offsets, learned, self.losses)

    def with_ending(self, ids: list[int]) -> "Tokens":
        """Add ids that end the last answer, and are learned with it."""
        longer, offsets = self.ids + pack(ids), self.offsets + pack([len(self.text)] * 2 * len(ids))
        learned = [*self.learned[:-1], *((start, len(longer) // 4) for start, _ in self.learned[-1:])]
        return Tokens(self.text, longer, offsets, learned, self.losses)


class TokenFinder:
    """Threads can share it."""

    def __init__(self, encoder: TextEncoder) -> None:
        self._encoder, self._pipeline = encoder, encoder.pipeline
        self._is_special = np.zeros(self._pipeline.vocab_size, np.bool_)
        self._is_special[list(self._pipeline.special_ids)] = True
        self._texts = _TokenTexts(self._pipeline)

    def by_offsets(self, rendered: Rendered) -> Tokens:
        aligners = self._literal_encoder.untrimmed_aligners
        aligner = aligners.take()
        aligned = aligner.align(join_texts([rendered.text]), 0, rendered.special_places)
        aligners.give_back(aligner)
        offsets = unpack(aligned.offsets)
        starts, ends = offsets[::2], offsets[1::2]
        learned = [
            (bisect_right(ends, start), bisect_left(starts, end)) for start, end in rendered.spans if start < end
        ]
        losses = [*rendered.losses, (DROPPED, aligned.encoded.dropped)] if aligned.encoded.dropped else rendered.losses
        return Tokens(rendered.text, aligned.encoded.rows.ids, aligned.offsets, learned, losses)

    def by_special_tokens(self, texts: Sequence[Rendered]) -> list[Tokens | None]:
        """Give what `by_offsets` gives, less the offsets, or None for a text that needs them."""
        encoder = self._encoder.encoders.take()
        try:
            encoded = encoder.encode(join_texts([rendered.text for rendered in texts]))
        except UnencodableError:
            return [None] * len(texts)
        self._encoder.encoders.give_back(encoder)
        if encoded.dropped:
            return [None] * len(texts)
        data, ids = encoded.rows.ids, unpack(encoded.rows.ids)
        specials: list[int] = self._is_special[np.frombuffer(data, np.uint32)].nonzero()[0].tolist()
        found, start, first = list[Tokens | None](), 0, 0
        for rendered, end in zip(texts, unpack(encoded.rows.ends), strict=True):
            last = bisect_left(specials, end, first)
            learned = self._learned(rendered, ids[start:end], [at - start for at in specials[first:last]])
            found.append(
                None
                if learned is None
                else Tokens(rendered.text, data[4 * start : 4 * end], b"", learned, rendered.losses)
            )
            start, first = end, last
        return found

    @cached_property
    def _literal_encoder(self) -> TextEncoder:
        """Its pipeline makes a special token only where it is told to."""
        return TextEncoder(Pipeline(self._pipeline.definition, literal_special=True))

    def _learned(self, rendered: Rendered, ids: Sequence[int], specials: list[int]) -> list[Span] | None:
        """`specials` are the indexes of the special tokens, which have to be those that the text is meant to have."""
        text, places, spelled = rendered.text, rendered.special_places, self._texts
        if len(specials) != len(places):
            return None
        edges = []
        for span in rendered.spans:
            for is_end, edge in enumerate(span if span[0] < span[1] else ()):
                nearest = bisect_left(places, edge) - 1
                if is_end and edge == len(text) and not text[-1].isspace():
                    edges.append(len(ids))
                    continue
                if nearest < 0 or edge - places[nearest] > _LONGEST_HEADER:
                    return None
                index, at = specials[nearest], places[nearest]
                while at < edge:
                    if index == len(ids) or not text.startswith(piece := spelled[ids[index]], at):
                        return None
                    index, at = index + 1, at + len(piece)
                edges.append(index - (at > edge and not is_end))
        return list(zip(edges[::2], edges[1::2], strict=True))


class _TokenTexts(dict[int, str]):
    """What each id spells in the middle of a text. One that cannot be followed so gets what no text starts with."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def __missing__(self, id_: int) -> str:
        pipeline = self._pipeline
        if added := pipeline.added.get(id_):
            text = "" if added.lstrip or added.rstrip else added.content
        else:
            text = pipeline.decoder.spell(pipeline.tokens[id_], False, False).decode(errors="surrogateescape")
        self[id_] = text or "\udc80"
        return self[id_]
