"""Rendered texts to ids, and their answers' places to ranges of tokens.

An answer follows exactly the ids that its prompt has alone, even where the two would merge. Most texts need no offsets
to show that, since each answer starts and ends within a few tokens of a marker.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from tokcli.corpus.losses import DROPPED, Loss
from tokcli.engine.encoder import UnencodableError
from tokcli.engine.kernels.blocks import join_texts, pack, unpack, utf8
from tokcli.engine.kernels.rows import IGNORED
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.rows.chat.literal import Span
from tokcli.rows.chat.outline import Rendered
from tokcli.rows.strings import TextEncoder

_NO_LABEL = pack([IGNORED % (1 << 32)])
_LONGEST_HEADER = 64  # characters between a marker and an answer's edge
# A text that goes on from another must not get the space that starts a text, so it is encoded after one of these.
_ANCHORS = ("", "\n", "0")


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
        start = self.learned[-1][0] if self.learned else len(self.ids) // 4
        learned = [*self.learned[:-1], (start, len(longer) // 4)]
        return Tokens(self.text, longer, offsets, learned, self.losses)


class TokenFinder:
    """Threads can share it."""

    def __init__(self, encoder: TextEncoder, guarded: Collection[str]) -> None:
        """The `guarded` tokens are tokens only at a text's special places."""
        self._encoder, self._pipeline, self._guarded = encoder, encoder.pipeline, guarded
        self._is_special = np.zeros(self._pipeline.vocab_size, np.bool_)
        self._is_special[[id_ for id_, token in self._pipeline.added.items() if token.content in guarded]] = True
        self._texts = _TokenTexts(self._pipeline)
        self._header_ids = lru_cache(1024)(lambda header: unpack(pack(encoder.encode_text(header))))

    def rows(self, rendered: Rendered) -> list[Tokens]:
        """Return one row; or, where an answer and its prompt merge, a row for each answer."""
        whole = self.by_offsets(rendered)
        if not rendered.follows_prompts:
            return [whole]
        prompts = [self.by_offsets(_part(rendered, 0, start)) for start, _ in rendered.spans]
        if all(whole.ids.startswith(prompt.ids) for prompt in prompts):
            learned = [(len(prompt.ids) // 4, end) for prompt, (_, end) in zip(prompts, whole.learned, strict=True)]
            return [whole._replace(learned=learned)]
        rows = []
        for prompt, (start, end) in zip(prompts, rendered.spans, strict=True):
            answer, size = self.following(_part(rendered, start, end)), len(prompt.ids) // 4
            offsets = prompt.offsets + pack(start + offset for offset in unpack(answer.offsets))
            learned = [(size, size + len(answer.ids) // 4)]
            rows.append(Tokens(rendered.text[:end], prompt.ids + answer.ids, offsets, learned, ()))
        return [*rows[:-1], rows[-1]._replace(losses=whole.losses)]

    def following(self, rendered: Rendered, token: str = "") -> Tokens:
        """Encode a text that goes on after this added token, or else in the middle of another text."""
        for anchor in (token,) if token else _ANCHORS:
            places = [0] * bool(token) + [place + len(anchor) for place in rendered.special_places]
            known = self.by_offsets(Rendered(anchor, [], places[: bool(token)])).ids
            found = self.by_offsets(Rendered(anchor + rendered.text, [], places))
            ids, offsets = found.ids[len(known) :], unpack(found.offsets)[len(known) // 2 :]
            start = b"".join(self._pipeline.token_bytes([id_])[id_] for id_ in unpack(ids[:12]))
            if found.ids.startswith(known) and utf8(rendered.text[: len(start)]).startswith(start):
                break
        return Tokens(rendered.text, ids, pack(max(offset - len(anchor), 0) for offset in offsets), [], found.losses)

    def by_offsets(self, rendered: Rendered) -> Tokens:
        """A token is learned if any of it is in a span."""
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
        """Give the one row that `rows` gives, less the offsets, or None for a text that needs them."""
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
        """Its pipeline makes a guarded token only where it is told to."""
        definition = self._pipeline.definition
        added = tuple(one._replace(special=one.content in self._guarded) for one in definition.added_tokens)
        return TextEncoder(Pipeline(replace(definition, added_tokens=added), literal_special=True))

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
                header = ids[specials[nearest] : index]
                if rendered.follows_prompts and not is_end and header != self._header_ids(text[places[nearest] : edge]):
                    return None
                edges.append(index - (at > edge and not is_end))
        return list(zip(edges[::2], edges[1::2], strict=True))


def _part(rendered: Rendered, start: int, end: int) -> Rendered:
    places = rendered.special_places
    kept = places[bisect_left(places, start) : bisect_left(places, end)]
    return Rendered(rendered.text[start:end], [], [place - start for place in kept])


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
