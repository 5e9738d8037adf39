"""Patterns that match as Oniguruma's do, on our own Unicode tables."""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from tokcli.errors import InputError, TokenizerError, plural, quote
from tokcli.text.automaton import Automaton, compile_automaton
from tokcli.text.charset import EVERYTHING, NOTHING, CharSet, Partition
from tokcli.text.pattern_shorthands import TEXT_END, TEXT_START
from tokcli.text.pattern_syntax import Parser
from tokcli.text.pattern_tree import (
    Chars,
    Concat,
    Either,
    Look,
    Repeat,
    Tree,
    backtracking_degree,
    char_sets,
    unrolled_size,
)

if TYPE_CHECKING:
    from tokcli.text.backtracking import Backtracker
    from tokcli.text.lookahead import LookaheadAutomaton
    from tokcli.text.pattern_reach import Reach

MAX_BACKTRACKING_DEGREE = 3
MAX_UNROLLED_SIZE = 1_000_000  # `regex` compiles a copy of a repeat's item for each time that it must match.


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
        if unrolled_size(tree) > MAX_UNROLLED_SIZE:
            raise TokenizerError(
                f"the pattern {quote(source)} is over the limit of {MAX_UNROLLED_SIZE:,} items with its counted "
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
    def any_automaton(self) -> "Automaton | LookaheadAutomaton | None":
        """This is the pattern's automaton, or else one that also reads the text backwards, to look far ahead."""
        if self.automaton:
            return self.automaton
        from tokcli.text.lookahead import compile_with_lookahead

        return compile_with_lookahead(self._tree)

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
    def reach(self) -> "Reach":
        from tokcli.text.pattern_reach import Reach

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
    def _engine(self) -> "Automaton | LookaheadAutomaton | Backtracker":
        """Automata take linear time, but `re` is quicker on the usual patterns, and on those that tokcli builds."""
        from tokcli.text.backtracking import Backtracker

        if self.source is None or (backtracking_degree(self._tree) <= MAX_BACKTRACKING_DEGREE and self.automaton):
            return Backtracker(self._tree, self._partition, is_cheap=True)
        return self.any_automaton or Backtracker(self._tree, self._partition, is_cheap=False)
