"""SentencePiece's compiled normalization rules, as HF applies them and as SentencePiece does.

They are a darts-clone double array of keys, then their replacements. HF looks up grapheme clusters (UAX #29).
"""

import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from itertools import count
from typing import Any

from tokcli.core.errors import TokenizerError
from tokcli.engine.pipeline.rewrites import CharMap, Rewrite
from tokcli.engine.pipeline.steps import Edit, Piece, Step
from tokcli.engine.text import unicode
from tokcli.engine.text.byte_alphabet import to_bytes, to_text
from tokcli.engine.text.pattern import Pattern
from tokcli.engine.text.pattern_tree import Chars, Concat, Either, Repeat, Tree
from tokcli.engine.text.unicode import NOTHING, CharSet

_LABEL = 0x800000FF  # a value has the top bit set, so no byte matches it
_HAS_LEAF = 0x100
_VALUE = 0x7FFFFFFF
_BLOCK = 256
_IS_VALUE = 1 << 31
_WHOLE_GRAPHEME_BYTES = 5
_LONGEST_KEY = 32  # characters; it stops a damaged file from leading round in a circle

_Node = dict[int, "_Node | int"]  # by byte; under 0, where a key's replacement starts


def _offset_of(unit: int) -> int:
    return unit >> 10 << (8 if unit & 0x200 else 0)


def _edges_by_base(units: Sequence[int]) -> dict[int, list[int]]:
    edges = defaultdict(list)
    for index, unit in enumerate(units):
        if 0 < unit & _LABEL <= 0xFF:
            edges[index ^ (unit & _LABEL)].append(index)
    return edges


def compile_rules(rules: Mapping[str, str], earlier: bytes = b"") -> bytes:
    """With `earlier`, they are added to rules that are compiled already."""
    root, replacements = _unpacked(earlier) if earlier else ({}, bytearray())
    starts, own = dict[str, int](), {id(root)}
    for key, replacement in sorted(rules.items()):
        if replacement not in starts:
            starts[replacement] = len(replacements)
            replacements += replacement.encode() + b"\0"
        node: Any = root
        for byte in key.encode():
            if id(node.get(byte)) not in own:  # earlier keys share their endings, so those are copied
                node[byte] = dict(node.get(byte, {}))
                own.add(id(node[byte]))
            node = node[byte]
        node[0] = starts[replacement]
    units = _Layout(root).units
    return struct.pack(f"<I{len(units)}I", 4 * len(units), *units) + replacements


def _unpacked(blob: bytes) -> tuple[_Node, bytearray]:
    (size,) = struct.unpack_from("<I", blob)
    units = struct.unpack_from(f"<{size // 4}I", blob, 4)
    nodes: defaultdict[int, _Node] = defaultdict(dict)
    for base, edges in _edges_by_base(units).items():
        for edge in edges:
            child = edge ^ _offset_of(units[edge])
            nodes[base][edge ^ base] = nodes[child]
            if units[edge] & _HAS_LEAF and child < len(units):
                nodes[child][0] = units[child] & _VALUE
    return dict(nodes[_offset_of(units[0])]), bytearray(blob[4 + size :])


class _Layout:
    """A node's children lie at its base XOR their bytes, so all in one block. No two nodes share a base."""

    def __init__(self, root: _Node) -> None:
        self.units = [0] + [_IS_VALUE] * (_BLOCK - 1)
        self._free = dict.fromkeys(range(1, _BLOCK))  # of the last block
        self._bases = {0}
        waiting, placed = [(0, root)], dict[int, int]()
        while waiting:
            index, node = waiting.pop()
            is_new = id(node) not in placed
            base = placed[id(node)] = self._place(list(node)) if is_new else placed[id(node)]
            self.units[index] |= (index ^ base) << 10 | _HAS_LEAF * (0 in node)
            for byte, child in node.items() if is_new else ():
                self.units[base ^ byte] = _IS_VALUE | child if isinstance(child, int) else byte
                if not isinstance(child, int):
                    waiting.append((base ^ byte, child))

    def _place(self, labels: list[int]) -> int:
        candidates = (slot ^ labels[0] for slot in self._free)
        fitting = (
            base for base in candidates if base not in self._bases and all(base ^ b in self._free for b in labels)
        )
        base = next(fitting, len(self.units))
        if base == len(self.units):
            self._free = dict.fromkeys(range(base, base + _BLOCK))
            self.units += [_IS_VALUE] * _BLOCK
        self._bases.add(base)
        for label in labels:
            del self._free[base ^ label]
        return base


def graphemes(text: str) -> Iterator[tuple[int, int]]:
    return _grapheme().spans(text)


def joiners() -> CharSet:
    """Characters that may belong to the grapheme before them."""
    return unicode.chars("grapheme_extend") | unicode.VOWEL_JAMO | unicode.TRAILING_JAMO | unicode.REGIONAL_INDICATORS


@cache
def _grapheme() -> Pattern:
    def named(name: str) -> Chars:
        return Chars(unicode.chars(f"grapheme_{name}"))

    def sequence(*items: Tree) -> Concat:
        return Concat(items)

    def any_number(item: Tree) -> Repeat:
        return Repeat(item, 0, None)

    leading, vowel, trailing = Chars(unicode.LEADING_JAMO), Chars(unicode.VOWEL_JAMO), Chars(unicode.TRAILING_JAMO)
    open_syllables = unicode.open_syllables()
    vowels = sequence(Chars(open_syllables | unicode.VOWEL_JAMO), any_number(vowel))
    nucleus = Either((vowels, Chars(unicode.SYLLABLES - open_syllables)))
    pictograph, consonant, linker = named("pictograph"), named("consonant"), named("linker")
    emoji_link = sequence(any_number(named("pictograph_extend")), Chars(unicode.ZERO_WIDTH_JOINER), pictograph)
    filler = named("conjunct_extend")
    conjunct_link = sequence(any_number(Chars(filler.chars - linker.chars)), linker, any_number(filler), consonant)
    core = (
        sequence(any_number(leading), nucleus, any_number(trailing)),
        Repeat(leading, 1, None),
        Repeat(trailing, 1, None),
        Repeat(Chars(unicode.REGIONAL_INDICATORS), 2, 2),
        sequence(pictograph, any_number(emoji_link)),
        sequence(consonant, any_number(conjunct_link)),
        Chars(~named("control").chars),
    )
    line_end = sequence(Chars(CharSet.of("\r")), Chars(CharSet.of("\n")))
    cluster = sequence(any_number(named("prepend")), Either(core), any_number(named("extend")))
    return Pattern(Either((line_end, named("control"), cluster)))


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
        self.root = self._offset(0)
        self._characters: dict[int, dict[str, tuple[int, str | None]]] = {}
        self._tails: dict[tuple[int, int], list[tuple[bytes, int]]] = {}
        self.changes = CharSet.of(self._one_character_keys(self.root, b""))
        self._alone = CharMap(self.changes, lambda char: self._replacement(to_bytes(char)) or "")

    @cached_property
    def joiners(self) -> CharSet:  # type: ignore[override]
        return joiners()

    @cached_property
    def leaders(self) -> CharSet:  # type: ignore[override]
        """These may draw the next character that is not a joiner into their grapheme."""
        linking = unicode.chars("grapheme_prepend") | unicode.chars("grapheme_linker")
        return linking | unicode.ZERO_WIDTH_JOINER | unicode.LEADING_JAMO | CharSet.of("\r")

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

    def next_characters(self, node: int) -> dict[str, tuple[int, str | None]]:
        """Return the characters that lead on from a node, each with its node and any replacement that ends there."""
        if node not in self._characters:
            self._characters[node] = {
                to_text(char): (child, self._replacement_at(child) if self._units[edge] & _HAS_LEAF else None)
                for char, edge in self._last_edges(node)
                for child in [edge ^ self._offset(edge)]
            }
        return self._characters[node]

    def rules(self, node: int | None = None, key: str = "") -> Iterator[tuple[str, str]]:
        for char, (child, replacement) in self.next_characters(self.root if node is None else node).items():
            if replacement is not None:
                yield key + char, replacement
            if len(key) < _LONGEST_KEY:
                yield from self.rules(child, key + char)

    @cached_property
    def later_characters(self) -> set[str]:
        """These stand in a key after its first."""
        waiting = {node for _, node in self._steps_from(self.root)}
        seen, later = set(waiting), set[bytes]()
        while waiting:
            for char, node in self._steps_from(waiting.pop()):
                later.add(char)
                if node not in seen:
                    seen.add(node)
                    waiting.add(node)
        return set(map(to_text, later))

    def _steps_from(self, node: int) -> list[tuple[bytes, int]]:
        return [(char, edge ^ _offset_of(self._units[edge])) for char, edge in self._last_edges(node)]

    def _last_edges(self, node: int, size: int = 0) -> list[tuple[bytes, int]]:
        """Return each character that leads on from a node, or the last `size` bytes of one, with its last edge."""
        if (found := self._tails.get((node, size))) is None:
            found = self._tails[node, size] = []
            for edge in self._edges.get(node, ()):
                byte = bytes([edge ^ node])
                if rest := (size or _character_size(byte[0])) - 1:
                    found += [(byte + tail, last) for tail, last in self._last_edges(edge ^ self._offset(edge), rest)]
                else:
                    found.append((byte, edge))
        return found

    @cached_property
    def _edges(self) -> dict[int, list[int]]:
        return _edges_by_base(self._units)

    def _edits(self, text: str) -> Iterator[Edit]:
        done = 0
        for start, end in graphemes(text):
            if end - start > 1 and len(data := to_bytes(text[start:end])) <= _WHOLE_GRAPHEME_BYTES:
                replacement = self._replacement(data)
                if replacement is not None:
                    yield from self._alone.edits(text, done, start)
                    yield start, end, replacement
                    done = end
        yield from self._alone.edits(text, done, len(text))

    def _replacement(self, data: bytes) -> str | None:
        """Return the replacement of the shortest key that `data` starts with. HF gives it the whole grapheme."""
        node = self.root
        for byte in data:
            edge = node ^ byte
            if byte == 0 or edge >= len(self._units) or self._units[edge] & _LABEL != byte:
                return None
            node = edge ^ self._offset(edge)
            if self._units[edge] & _HAS_LEAF:
                return self._replacement_at(node)
        return None

    def _replacement_at(self, node: int) -> str:
        try:
            start = self._units[node] & _VALUE
            return self._replacements[start : self._replacements.index(0, start)].decode()
        except (IndexError, ValueError):
            raise TokenizerError("the tokenizer's precompiled_charsmap is damaged; download it again") from None

    def _offset(self, index: int) -> int:
        return _offset_of(self._units[index])

    def _one_character_keys(self, node: int, key: bytes) -> Iterator[str]:
        for byte in range(0x80, 0xC0) if key else (*range(1, 0x80), *range(0xC2, 0xF5)):
            edge = node ^ byte
            if edge < len(self._units) and self._units[edge] & _LABEL == byte:
                longer = key + bytes([byte])
                if self._units[edge] & _HAS_LEAF:
                    yield longer.decode()
                elif len(longer) < _character_size(longer[0]):
                    yield from self._one_character_keys(edge ^ self._offset(edge), longer)


# A job builds its pipeline more than once, and most of that time would go here.
charsmap_of = lru_cache(maxsize=4)(Charsmap)


class LongestKeys(Rewrite):
    """SentencePiece's way: at each place the longest key counts, unless one of `kept` starts there."""

    def __init__(self, rules: Charsmap, kept: Sequence[str]) -> None:
        self._rules = rules
        self.changes = rules.changes
        later = rules.later_characters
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
