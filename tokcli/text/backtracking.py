"""Trees run by a backtracking engine: `re` where the cost is known to be small, and else `regex` with a time limit.

Text is translated to character classes and matched over that small alphabet. That is quicker than sets of a thousand
ranges, and leaves the engine no Unicode question to answer.
"""

import re
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

from tokcli.text.charset import Partition, Renumbering
from tokcli.text.pattern_tree import (
    Atomic,
    Backreference,
    Chars,
    Concat,
    Either,
    Group,
    Repeat,
    Tree,
    can_be_empty,
    subtrees,
)

# One text may take this long, which is some fifty times what a pattern needs if its cost is linear.
BASE_SECONDS, SECONDS_PER_CHARACTER = 10.0, 2e-5
_BATCH = 1024  # So many matches are found between two readings of the clock.


class Backtracker:
    def __init__(self, tree: Tree, partition: Partition, *, is_timed: bool) -> None:
        self._partition = partition
        self._is_timed = is_timed
        self._can_be_empty = can_be_empty(tree)
        # A backreference must tell the characters of one class apart.
        has_references = any(isinstance(node, Backreference) for node in subtrees(tree))
        self._renumbering = Renumbering(partition) if has_references else None
        if is_timed:
            import regex

            self._compiled: Any = regex.compile(self._spell(tree), regex.VERSION0)
        else:
            self._compiled = re.compile(self._spell(tree))

    def spans(self, text: str, start: int) -> Iterator[tuple[int, int]]:
        """Yield the matches from `start` on. TimeoutError says that the time limit has passed."""
        symbols = text.translate(self._partition if self._renumbering is None else self._renumbering)
        if self._is_timed:
            return self._timed_spans(symbols, start)
        return self._spans(symbols, start, -1, {})

    def _timed_spans(self, symbols: str, start: int) -> Iterator[tuple[int, int]]:
        """Matches are found in batches, so that the time which the caller spends on them does not count."""
        seconds, last_end = BASE_SECONDS + SECONDS_PER_CHARACTER * len(symbols), -1
        while seconds > 0:
            began, batch = time.thread_time(), []
            for span in islice(self._spans(symbols, start, last_end, {"timeout": seconds}), _BATCH):
                batch.append(span)
                # Each search for a match that may be empty has a timeout of its own.
                if self._can_be_empty and time.thread_time() - began > seconds:
                    raise TimeoutError
            seconds -= time.thread_time() - began
            yield from batch
            if len(batch) < _BATCH:
                return
            start = last_end = batch[-1][1]
        raise TimeoutError

    def _spans(self, symbols: str, start: int, last_end: int, limit: dict[str, float]) -> Iterator[tuple[int, int]]:
        if not self._can_be_empty:
            return (match.span() for match in self._compiled.finditer(symbols, start, **limit))
        return self._spans_with_empty_matches(symbols, start, last_end, limit)

    def _spans_with_empty_matches(
        self, symbols: str, position: int, last_end: int, limit: dict[str, float]
    ) -> Iterator[tuple[int, int]]:
        """Unlike Python's engines, Oniguruma moves on by a character when an empty match touches the one before."""
        while position <= len(symbols) and (match := self._compiled.search(symbols, position, **limit)):
            start, end = match.span()
            position = end + (start == end)
            if end != last_end:
                last_end = end
                yield start, end

    def _spell(self, tree: Tree) -> str:
        if isinstance(tree, Chars):
            numbers = sorted(self._partition.members[tree.chars])
            ranges = [(n, n) if self._renumbering is None else self._renumbering.ranges[n] for n in numbers]
            members = "".join(f"\\U{first:08x}" + f"-\\U{last:08x}" * (last > first) for first, last in ranges)
            return f"[{members}]" if members else "(?!)"
        if isinstance(tree, Concat):
            return "".join(map(self._spell, tree.items))
        if isinstance(tree, Either):
            return f"(?:{'|'.join(map(self._spell, tree.items))})"
        if isinstance(tree, Repeat):
            counts = f"{tree.least},{'' if tree.most is None else tree.most}"
            return f"(?:{self._spell(tree.item)}){{{counts}}}{'?' * tree.lazy}"
        if isinstance(tree, Atomic):
            return f"(?>{self._spell(tree.item)})"
        if isinstance(tree, Group):
            return f"(?P<group{tree.number}>{self._spell(tree.item)})"
        if isinstance(tree, Backreference):
            return f"(?P=group{tree.number})"
        return f"(?{'<' * tree.behind}{'!' if tree.negated else '='}{self._spell(tree.item)})"
