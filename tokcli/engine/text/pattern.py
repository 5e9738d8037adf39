"""Patterns that match as Oniguruma's do, on our own Unicode tables.

Two backtracking engines run trees: `re` where the cost is known to be small, and else `regex` with a time limit. Text
is translated to character classes and matched over that small alphabet. That is quicker than sets of a thousand ranges,
and leaves the engine no Unicode question to answer.
"""

import re
import time
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import chain, islice
from operator import methodcaller
from typing import TYPE_CHECKING

from tokcli.core.errors import InputError, TokenizerError, plural, quote
from tokcli.core.limits import LIMITS
from tokcli.engine.text.automaton import Automaton, LookaheadAutomaton, compile_automaton, compile_with_lookahead
from tokcli.engine.text.pattern_syntax import TEXT_END, TEXT_START, Parser
from tokcli.engine.text.pattern_tree import (
    Atomic,
    Backreference,
    Chars,
    Concat,
    Either,
    Group,
    Look,
    Reach,
    Repeat,
    Tree,
    backtracking_degree,
    can_be_empty,
    char_sets,
    subtrees,
    unrolled_size,
)
from tokcli.engine.text.unicode import EVERYTHING, NOTHING, CharSet, Partition, Renumbering

if TYPE_CHECKING:
    import regex


_BATCH = 1024  # So many matches are found between two readings of the clock.
_MAX_BACKTRACKING_DEGREE = 3
_MAX_UNROLLED_SIZE = 1_000_000  # `regex` compiles a copy of a repeat's item for each time that it must match.


class _Backtracker:
    """Finds a pattern's matches with `re` or `regex`, on text that is translated to classes."""

    def __init__(self, tree: Tree, partition: Partition, *, is_cheap: bool) -> None:
        """With `is_cheap` the caller vouches for the cost, and there is no time limit."""
        self._tree = tree
        self._partition = partition
        self._is_cheap = is_cheap
        self._can_be_empty = can_be_empty(tree)
        # A backreference must tell the characters of one class apart.
        has_references = any(isinstance(node, Backreference) for node in subtrees(tree))
        self._renumbering = Renumbering(partition) if has_references else None
        self._has_one_repeat = not has_references and backtracking_degree(tree) <= 1

    def spans(self, text: str, start: int) -> Iterator[tuple[int, int]]:
        """Yield the matches from `start` on. TimeoutError says that the time limit has passed."""
        symbols = text.translate(self._partition if self._renumbering is None else self._renumbering)
        # Reading the clock makes `regex` four times slower than `re`, so it is spared where no attempt can be long.
        is_cheap = self._is_cheap or (self._has_one_repeat and not self._has_long_run(symbols))
        untimed = self._untimed if is_cheap else None
        if untimed and not self._can_be_empty:
            return map(re.Match.span, untimed.finditer(symbols, start))
        return chain.from_iterable(self._batches(symbols, start, untimed))

    def _has_long_run(self, symbols: str) -> bool:
        return len(symbols) >= LIMITS.linear_run and any(run.search(symbols) for run in self._long_runs)

    @cached_property
    def _long_runs(self) -> list[re.Pattern[str]]:
        repeats = (node for node in subtrees(self._tree) if isinstance(node, Repeat) and node.most != 1)
        items = {self._spell(Either(tuple(map(Chars, dict.fromkeys(char_sets(node)))))) for node in repeats}
        return [re.compile(f"{item}(?<!{item}{item}){item}{{{LIMITS.linear_run}}}") for item in items if item != "(?:)"]

    @cached_property
    def _untimed(self) -> re.Pattern[str] | None:
        try:
            return re.compile(self._spell(self._tree))
        except re.error:
            return None  # `re` looks behind only by a fixed width.

    @cached_property
    def _timed(self) -> "regex.Pattern[str]":
        import regex

        return regex.compile(self._spell(self._tree), regex.VERSION0)

    def _batches(self, symbols: str, position: int, untimed: re.Pattern[str] | None) -> Iterator[list[tuple[int, int]]]:
        """Matches are found in batches, so that the time which the caller spends on them does not count."""
        seconds, last_end = LIMITS.pattern_seconds + LIMITS.pattern_seconds_per_character * len(symbols), -1
        while position <= len(symbols):
            began, batch, searched_from = time.thread_time(), [], position
            if untimed:
                spans = map(re.Match.span, untimed.finditer(symbols, position))
            elif seconds > 0:
                matches = self._timed.finditer(symbols, position, concurrent=False, timeout=seconds)
                spans = map(methodcaller("span"), matches)
            else:
                raise TimeoutError
            for start, end in islice(spans, _BATCH):
                # After an empty match, Python's engines try for a longer one in its place. Oniguruma moves on.
                if start < position:
                    break
                position = end + (start == end)
                # Nor does Oniguruma report an empty match that touches the one before.
                if end != last_end:
                    last_end = end
                    batch.append((start, end))
            seconds -= time.thread_time() - began
            if position == searched_from:
                return
            yield batch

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


class Pattern:
    """A parsed pattern, which builds each of its matchers when that is first needed."""

    def __init__(self, tree: Tree) -> None:
        self.source: str | None = None
        self._tree = tree
        self._partition = Partition(list(dict.fromkeys(char_sets(tree))))
        items = tree.items if isinstance(tree, Concat) and tree.items else (tree,)
        self.matches_only_at_start, self.matches_only_at_end = items[0] is TEXT_START, items[-1] is TEXT_END

    @staticmethod
    @lru_cache(maxsize=64)
    def parse(source: str) -> "Pattern":
        tree = Parser(source).parse()
        pattern = Pattern(tree)
        pattern.source = source
        if unrolled_size(tree) > _MAX_UNROLLED_SIZE:
            raise TokenizerError(
                f"the pattern {quote(source)} is over the limit of {_MAX_UNROLLED_SIZE:,} items with its counted "
                "repeats written out; give them lower counts"
            )
        return pattern

    @staticmethod
    def literal(text: str) -> "Pattern":
        return Pattern(Concat(tuple(Chars(CharSet.of(char)) for char in text)))

    @cached_property
    def runs(self) -> list[tuple[CharSet, bool]] | None:
        """This is for a choice of classes that share no character: each class, and whether it matches a whole run."""
        found, seen = [], NOTHING
        for option in self._tree.items if isinstance(self._tree, Either) else ():
            is_run = isinstance(option, Repeat) and option[1:] == (1, None, False)
            item = option.item if isinstance(option, Repeat) and is_run else option
            if not isinstance(item, Chars) or item.chars & seen:
                return None
            found.append((item.chars, is_run))
            seen |= item.chars
        return found or None

    @cached_property
    def automaton(self) -> Automaton | None:
        return compile_automaton(self._tree, self._partition)

    @cached_property
    def any_automaton(self) -> Automaton | LookaheadAutomaton | None:
        """This is the pattern's automaton, or else one that also reads the text backwards, to look far ahead."""
        return self.automaton or compile_with_lookahead(self._tree)

    @cached_property
    def automaton_after_start(self) -> Automaton | None:
        """Where the pattern matches only at the start of a text, this is the automaton of the rest of it."""
        if not (self.matches_only_at_start and isinstance(self._tree, Concat)):
            return None
        return compile_automaton(Concat(self._tree.items[1:]), self._partition)

    @cached_property
    def between_matches(self) -> "Pattern | None":
        """Where the pattern is nothing but a lookahead, this one matches the stretches between its empty matches."""
        if not isinstance(self._tree, Look) or self._tree.behind:
            return None
        elsewhere = Concat((self._tree._replace(negated=not self._tree.negated), Chars(EVERYTHING)))
        return Pattern(Concat((Chars(EVERYTHING), Repeat(elsewhere, 0, None))))

    @cached_property
    def reach(self) -> Reach:
        return Reach(self._tree, self._partition)

    def spans(self, text: str, start: int = 0) -> Iterator[tuple[int, int]]:
        """Yield where each match starts and ends. The text before `start` is only looked behind at."""
        try:
            yield from self._engine.spans(text, start)
        except (TimeoutError, MemoryError):
            raise InputError(
                f"the pattern {quote(self.source)} is over its limit of time or memory on a text of "
                f"{plural(len(text), 'character')} that begins {quote(text[:40])}; simplify the pattern's repeats"
            ) from None

    @cached_property
    def _engine(self) -> Automaton | LookaheadAutomaton | _Backtracker:
        """Automata take linear time, but `re` is quicker on the usual patterns, and on those that tokcli builds."""
        if self.source is None or (backtracking_degree(self._tree) <= _MAX_BACKTRACKING_DEGREE and self.automaton):
            return _Backtracker(self._tree, self._partition, is_cheap=True)
        return self.any_automaton or _Backtracker(self._tree, self._partition, is_cheap=False)
