"""Patterns that match as Oniguruma's do, on our own Unicode tables.

Text is translated to character classes and matched by `re` over that small alphabet. That is quicker
than sets of a thousand ranges, and leaves `re` no Unicode question to answer.
"""

import re
from collections.abc import Iterator
from functools import cached_property, lru_cache

from tokcli.errors import TokenizerError, quote
from tokcli.text.automaton import Automaton, compile_automaton
from tokcli.text.charset import CharSet, Partition
from tokcli.text.pattern_syntax import Parser
from tokcli.text.pattern_tree import (
    Atomic,
    Chars,
    Concat,
    Either,
    Repeat,
    Tree,
    backtracking_degree,
    can_be_empty,
    char_sets,
)

MAX_BACKTRACKING_DEGREE = 3


class Pattern:
    def __init__(self, tree: Tree) -> None:
        self.source: str | None = None
        self._tree = tree
        self._partition = Partition(list(dict.fromkeys(char_sets(tree))))
        self._can_be_empty = can_be_empty(tree)
        self._may_backtrack = True

    @staticmethod
    @lru_cache(maxsize=64)
    def parse(source: str) -> "Pattern":
        tree = Parser(source).parse()
        pattern = Pattern(tree)
        pattern.source = source
        pattern._may_backtrack = backtracking_degree(tree) <= MAX_BACKTRACKING_DEGREE
        if not pattern._may_backtrack and not pattern.automaton:
            raise TokenizerError(
                f"the pattern {quote(source)} is over the limit on a pattern's cost: it nests or chains repeats, and "
                "cannot be compiled to a table; simplify it"
            )
        try:
            if "(?<" in source:
                pattern.spans("")  # `re` is the one to know whether a lookbehind has a fixed width
        except re.error:
            raise TokenizerError(
                f"the pattern {quote(source)} looks behind by a varying length, "
                "which tokcli cannot run exactly; give each alternative one length"
            ) from None
        return pattern

    @staticmethod
    def literal(text: str) -> "Pattern":
        return Pattern(Concat(tuple(Chars(CharSet.of(char)) for char in text)))

    @cached_property
    def automaton(self) -> Automaton | None:
        return compile_automaton(self._tree, self._partition)

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        """Where each match starts and ends."""
        classes = text.translate(self._partition)
        if not self._may_backtrack and self.automaton:
            return self.automaton.spans(classes)
        if self._can_be_empty:
            return _spans_with_empty_matches(self._regex, classes)
        return map(re.Match.span, self._regex.finditer(classes))

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        return re.compile(self._spell(self._tree))

    def _spell(self, tree: Tree) -> str:
        if isinstance(tree, Chars):
            members = "".join(f"\\U{number:08x}" for number in sorted(self._partition.members[tree.chars]))
            return f"[{members}]" if members else r"[^\s\S]"
        if isinstance(tree, Concat):
            return "".join(map(self._spell, tree.items))
        if isinstance(tree, Either):
            return f"(?:{'|'.join(map(self._spell, tree.items))})"
        if isinstance(tree, Repeat):
            counts = f"{tree.least},{'' if tree.most is None else tree.most}"
            return f"(?:{self._spell(tree.item)}){{{counts}}}{'?' * tree.lazy}"
        if isinstance(tree, Atomic):
            return f"(?>{self._spell(tree.item)})"
        # `re` wants one width for a lookbehind, so each alternative gets its own.
        options = tree.item.items if tree.behind and isinstance(tree.item, Either) else (tree.item,)
        looks = "|".join(f"(?{'<' * tree.behind}={self._spell(option)})" for option in options)
        return f"(?!{looks})" if tree.negated else f"(?:{looks})"


def _spans_with_empty_matches(regex: re.Pattern[str], text: str) -> Iterator[tuple[int, int]]:
    """Unlike `re`, Oniguruma moves on by a character when an empty match touches the one before."""
    position, last_end = 0, -1
    while position <= len(text) and (match := regex.search(text, position)):
        if match.start() == match.end() == last_end:
            position += 1
        else:
            position = last_end = match.end()
            yield match.span()
