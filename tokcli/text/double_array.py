"""SentencePiece's compiled normalization rules: a darts-clone double array of keys, then their replacements."""

import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

LABEL = 0x800000FF  # a value has the top bit set, so no byte matches it
HAS_LEAF = 0x100
VALUE = 0x7FFFFFFF

_BLOCK = 256
_IS_VALUE = 1 << 31

_Node = dict[int, "_Node | int"]  # by byte; under 0, where a key's replacement starts


def offset_of(unit: int) -> int:
    return unit >> 10 << (8 if unit & 0x200 else 0)


def edges_by_base(units: Sequence[int]) -> dict[int, list[int]]:
    edges = defaultdict(list)
    for index, unit in enumerate(units):
        if 0 < unit & LABEL <= 0xFF:
            edges[index ^ (unit & LABEL)].append(index)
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
    for base, edges in edges_by_base(units).items():
        for edge in edges:
            child = edge ^ offset_of(units[edge])
            nodes[base][edge ^ base] = nodes[child]
            if units[edge] & HAS_LEAF and child < len(units):
                nodes[child][0] = units[child] & VALUE
    return dict(nodes[offset_of(units[0])]), bytearray(blob[4 + size :])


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
            self.units[index] |= (index ^ base) << 10 | HAS_LEAF * (0 in node)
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
