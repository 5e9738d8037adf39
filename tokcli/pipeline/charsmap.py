"""SentencePiece's compiled normalization rules, as HF applies them and as SentencePiece does."""

import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import count

from tokcli.errors import TokenizerError
from tokcli.pipeline.piece import Edit, Piece
from tokcli.pipeline.rewrites import CharMap, Rewrite
from tokcli.pipeline.steps import Step
from tokcli.text import graphemes
from tokcli.text.byte_alphabet import to_bytes, to_text
from tokcli.text.charset import NOTHING, CharSet
from tokcli.text.double_array import HAS_LEAF, LABEL, VALUE, edges_by_base, offset_of

_WHOLE_GRAPHEME_BYTES = 5
_LONGEST_KEY = 32  # characters; it stops a damaged file from leading round in a circle


class Charsmap(Rewrite):
    """HF's way. It raises ValueError or struct.error where the blob is not such rules."""

    def __init__(self, blob: bytes) -> None:
        self.blob = blob
        (size,) = struct.unpack_from("<I", blob)
        self._units: tuple[int, ...] = struct.unpack_from(f"<{size // 4}I", blob, 4)
        self._replacements = blob[4 + size :]
        self._replacements.decode()
        if not self._units:
            raise ValueError("no keys")
        self._characters: dict[int, dict[str, tuple[int, str | None]]] = {}
        self.changes = CharSet.of(self._one_character_keys(self._offset(0), b""))
        self._alone = CharMap(self.changes, lambda char: self._replacement(to_bytes(char)) or "")

    @cached_property
    def joiners(self) -> CharSet:  # type: ignore[override]
        return graphemes.joiners()

    @cached_property
    def leaders(self) -> CharSet:  # type: ignore[override]
        return graphemes.leaders()

    def rewrite(self, text: str) -> str:
        if text.isascii() and "\r" not in text:
            return self._alone.rewrite(text)
        return Piece(text).edited(self._edits(text)).text

    def track(self, piece: Piece) -> Piece:
        edits = list(self._edits(piece.text))
        deleted = 0
        for start, end, text in edits:
            if start > deleted or text:
                break
            deleted = end
        # HF forgets characters deleted from the start, so those after them move up to offset 0.
        lead = piece.lead and piece.lead + deleted
        return Piece(piece.text, piece.spans, lead, resumes=piece.resumes).edited(edits)

    @property
    def root(self) -> int:
        return self._offset(0)

    def next_characters(self, node: int) -> dict[str, tuple[int, str | None]]:
        """Return the characters that lead on from a node, each with its node and any replacement that ends there."""
        if node not in self._characters:
            found = self._characters[node] = {}
            waiting = [(node, b"")]
            while waiting:
                at, key = waiting.pop()
                for edge in self._edges.get(at, ()):
                    longer, child = key + bytes([edge ^ at]), edge ^ self._offset(edge)
                    if len(longer) < _character_size(longer[0]):
                        waiting.append((child, longer))
                    else:
                        ends = self._units[edge] & HAS_LEAF
                        found[to_text(longer)] = child, self._replacement_at(child) if ends else None
        return self._characters[node]

    def rules(self, node: int | None = None, key: str = "") -> Iterator[tuple[str, str]]:
        for char, (child, replacement) in self.next_characters(self.root if node is None else node).items():
            if replacement is not None:
                yield key + char, replacement
            if len(key) < _LONGEST_KEY:
                yield from self.rules(child, key + char)

    @cached_property
    def _edges(self) -> dict[int, list[int]]:
        return edges_by_base(self._units)

    def _edits(self, text: str) -> Iterator[Edit]:
        done = 0
        for start, end in graphemes.graphemes(text):
            if end - start > 1 and len(data := to_bytes(text[start:end])) <= _WHOLE_GRAPHEME_BYTES:
                replacement = self._replacement(data)
                if replacement is not None:
                    yield from self._alone.edits(text, done, start)
                    yield start, end, replacement
                    done = end
        yield from self._alone.edits(text, done, len(text))

    def _replacement(self, data: bytes) -> str | None:
        """Return the replacement of the shortest key that `data` starts with. HF gives it the whole grapheme."""
        node = self._offset(0)
        for byte in data:
            edge = node ^ byte
            if byte == 0 or edge >= len(self._units) or self._units[edge] & LABEL != byte:
                return None
            node = edge ^ self._offset(edge)
            if self._units[edge] & HAS_LEAF:
                return self._replacement_at(node)
        return None

    def _replacement_at(self, node: int) -> str:
        try:
            start = self._units[node] & VALUE
            return self._replacements[start : self._replacements.index(0, start)].decode()
        except (IndexError, ValueError):
            raise TokenizerError("the tokenizer's precompiled_charsmap is damaged; download it again") from None

    def _offset(self, index: int) -> int:
        return offset_of(self._units[index])

    def _one_character_keys(self, node: int, key: bytes) -> Iterator[str]:
        for byte in range(0x80, 0xC0) if key else (*range(1, 0x80), *range(0xC2, 0xF5)):
            edge = node ^ byte
            if edge < len(self._units) and self._units[edge] & LABEL == byte:
                longer = key + bytes([byte])
                if self._units[edge] & HAS_LEAF:
                    yield longer.decode()
                elif len(longer) < _character_size(longer[0]):
                    yield from self._one_character_keys(edge ^ self._offset(edge), longer)


class LongestKeys(Rewrite):
    """SentencePiece's way: at each place the longest key counts, unless one of `kept` starts there."""

    def __init__(self, rules: Charsmap, kept: Sequence[str]) -> None:
        self._rules = rules
        self.changes = rules.changes
        later = self._later_characters()
        touched = {*later, *rules.changes}
        self._kept = sorted((text for text in kept if not touched.isdisjoint(text)), key=len, reverse=True)
        self.joiners = CharSet.of(char for char in later if not char.isascii())
        # The kernel takes no ASCII joiner, so what may stand before one leads instead.
        keys = (
            [key for key, _ in rules.rules() if any(map(str.isascii, key[1:]))] if any(map(str.isascii, later)) else []
        )
        self.leaders = CharSet.of(char for text in (*keys, *self._kept) for char in text[:-1])

    def rewrite(self, text: str) -> str:
        if text.isascii() and self.ascii_leaders.isdisjoint(text):
            return text.translate(self._ascii)
        return Piece(text).edited(self._edits(text)).text

    @cached_property
    def _ascii(self) -> dict[int, str]:
        return {point: new for point in range(128) for _, _, new in self._edits(chr(point))}

    def track(self, piece: Piece) -> Piece:
        return piece.edited(self._edits(piece.text))

    def _later_characters(self) -> set[str]:
        """Return the characters that stand in a key after its first."""
        waiting = {node for node, _ in self._rules.next_characters(self._rules.root).values()}
        seen, later = set(waiting), set[str]()
        while waiting:
            following = self._rules.next_characters(waiting.pop())
            later.update(following)
            nodes = {node for node, _ in following.values()} - seen
            seen |= nodes
            waiting |= nodes
        return later

    def longest_key(self, text: str, start: int) -> Edit | None:
        node, longest = self._rules.root, None
        for at in range(start, len(text)):
            if (step := self._rules.next_characters(node).get(text[at])) is None:
                break
            node, longest = step[0], longest if step[1] is None else (start, at + 1, step[1])
        return longest

    def _edits(self, text: str) -> Iterator[Edit]:
        start = 0
        while start < len(text):
            if kept := next((kept for kept in self._kept if text.startswith(kept, start)), None):
                start += len(kept)
                continue
            if longest := self.longest_key(text, start):
                yield longest
            start = longest[1] if longest else start + 1


class SpacesByChunk(Step):
    """SentencePiece's removal of extra spaces, for a model with a run of spaces in a user-defined symbol.

    SentencePiece takes the text in chunks: a symbol, a key of the rules, or a character. It drops the spaces that
    start a chunk after a space, so those inside a symbol stay. No kernel does this.
    """

    def __init__(self, rules: LongestKeys | None, symbols: Sequence[str]) -> None:
        self._rules = rules
        self._symbols = re.compile("|".join(map(re.escape, sorted(symbols, key=len, reverse=True))))

    def apply(self, piece: Piece) -> Iterator[Piece]:
        yield piece.edited(self._edits(piece.text))

    def _edits(self, text: str) -> Iterator[Edit]:
        start, follows_space = 0, True
        while start < len(text):
            if symbol := self._symbols.match(text, start):
                end, chunk = symbol.end(), symbol[0]
            else:
                key = self._rules.longest_key(text, start) if self._rules else None
                end, chunk = key[1:] if key else (start + 1, text[start])
            chunk = chunk.lstrip(" ") if follows_space else chunk
            if chunk != text[start:end]:
                yield start, end, chunk
            start, follows_space = end, chunk.endswith(" ") if chunk else follows_space


class UnknownRuns(Rewrite):
    """Marian looks a run of unknown characters up as a whole. This keeps a part of a longer run from being found."""

    changes = NOTHING

    def __init__(self, pieces: Iterable[str], strays: Sequence[str]) -> None:
        self._strays = frozenset(strays)
        known = {piece for piece in pieces if len(piece) == 1} - self._strays
        self.leaders = ~CharSet.of(known)
        self._runs = re.compile(f"[^{re.escape(''.join(sorted(known)))}]{{2,}}")
        taken = known.union(*strays)
        self._blank = next(char for char in map(chr, count(0xE000)) if char not in taken)

    def rewrite(self, text: str) -> str:
        return Piece(text).edited(self._edits(text)).text

    def track(self, piece: Piece) -> Piece:
        return piece.edited(self._edits(piece.text))

    def _edits(self, text: str) -> Iterator[Edit]:
        runs = (run for run in self._runs.finditer(text) if run[0] not in self._strays)
        return ((at, at + 1, self._blank) for run in runs for at in range(*run.span()))


def _character_size(first_byte: int) -> int:
    return 1 + (first_byte >= 0xC0) + (first_byte >= 0xE0) + (first_byte >= 0xF0)
