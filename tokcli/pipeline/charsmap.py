"""SentencePiece's compiled normalization rules, applied as HF's Precompiled normalizer applies them."""

import struct
from collections.abc import Iterator
from functools import cached_property

from tokcli.errors import TokenizerError
from tokcli.pipeline.piece import Edit, Piece
from tokcli.pipeline.rewrites import CharMap, Rewrite
from tokcli.text import graphemes
from tokcli.text.byte_alphabet import to_bytes
from tokcli.text.charset import CharSet

_WHOLE_GRAPHEME_BYTES = 5
_LABEL = 0x800000FF
_HAS_LEAF = 0x100


class Charsmap(Rewrite):
    """The blob is a darts-clone double array of keys, then their replacements, each ended by NUL.

    Raises ValueError or struct.error where it is not.
    """

    def __init__(self, blob: bytes) -> None:
        (size,) = struct.unpack_from("<I", blob)
        self._units: tuple[int, ...] = struct.unpack_from(f"<{size // 4}I", blob, 4)
        self._replacements = blob[4 + size :]
        self._replacements.decode()
        if not self._units:
            raise ValueError("no keys")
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
        """That of the shortest key that `data` starts with: HF gives it the whole grapheme."""
        node = self._offset(0)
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
            start = self._units[node] & 0x7FFFFFFF
            return self._replacements[start : self._replacements.index(0, start)].decode()
        except (IndexError, ValueError):
            raise TokenizerError("the tokenizer's precompiled_charsmap is damaged; download it again") from None

    def _offset(self, index: int) -> int:
        unit = self._units[index]
        return unit >> 10 << (8 if unit & 0x200 else 0)

    def _one_character_keys(self, node: int, key: bytes) -> Iterator[str]:
        for byte in range(0x80, 0xC0) if key else (*range(1, 0x80), *range(0xC2, 0xF5)):
            edge = node ^ byte
            if edge < len(self._units) and self._units[edge] & _LABEL == byte:
                longer = key + bytes([byte])
                if self._units[edge] & _HAS_LEAF:
                    yield longer.decode()
                elif len(longer) < 1 + (longer[0] >= 0xC0) + (longer[0] >= 0xE0) + (longer[0] >= 0xF0):
                    yield from self._one_character_keys(edge ^ self._offset(edge), longer)
