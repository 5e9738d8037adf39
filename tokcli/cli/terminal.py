"""A report in a terminal. Everything goes to rich as `Text`, so nothing is taken for markup."""

import io
import os
import shutil
from collections.abc import Iterable, Iterator

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from tokcli.analysis import layout as blocks
from tokcli.analysis.layout import Cell
from tokcli.engine.pipeline.spec import Json

_TONES = {"": "", "good": "green", "bad": "red", "dim": "dim"}
_TOKEN_COLOURS = tuple(f"black on color({number})" for number in (153, 222, 151, 218, 183))
_KIND_COLOURS = {"unknown": "bold white on color(160)", "special": "white on color(240)"}
_MASK_COLOURS = {
    True: ("black on color(151)", "black on color(114)"),
    False: ("color(250) on color(238)", "color(250) on color(240)"),
}
_EIGHTHS = " ▏▎▍▌▋▊▉"
_LABEL_WIDTH, _LEAST_LABEL_WIDTH = 24, 10


def render(parts: Iterable[blocks.Section]) -> bytes:
    has_colour = not os.environ.get("NO_COLOR") and bool(os.environ.get("FORCE_COLOR") or os.isatty(1))
    has_colour &= os.environ.get("TERM") != "dumb"
    output, width = io.StringIO(), max(shutil.get_terminal_size().columns, 40)
    console = Console(file=output, width=width, color_system="256" if has_colour else None, force_terminal=has_colour)
    screen = _Screen(console, has_colour)
    for number, part in enumerate(part for part in parts if not isinstance(part, blocks.Chart)):
        if number and not (screen.follows_heading or isinstance(part, blocks.Note)):
            console.print()
        for line in screen.lines(part):
            console.print(line, soft_wrap=True)
        screen.follows_heading = isinstance(part, blocks.Heading)
    return output.getvalue().encode(errors="backslashreplace")


class _Screen:
    """Lays the blocks of a report out as lines for one console."""

    def __init__(self, console: Console, has_colour: bool) -> None:
        self._console, self._width, self._has_colour = console, console.width, has_colour
        self.follows_heading = False

    def lines(self, part: blocks.Section) -> Iterable[Text]:
        if isinstance(part, blocks.Heading | blocks.Note):
            return self._wrapped(
                Text(part.text, "bold cyan" if isinstance(part, blocks.Heading) else "dim"), self._width
            )
        if isinstance(part, blocks.Facts):
            return self._facts(part)
        if isinstance(part, blocks.Table):
            return self._text_table(part) if part.is_text else self._table(part)
        if isinstance(part, blocks.Bars):
            return self._bars(part)
        return self._tokens(part) if isinstance(part, blocks.Tokens) else ()

    def _wrapped(self, text: Text, width: int) -> list[Text]:
        lines = list(text.wrap(self._console, width, overflow="fold"))
        for line in lines:
            line.rstrip()
        return lines

    def _facts(self, facts: blocks.Facts) -> Iterator[Text]:
        width = min(max((cell_len(label) for label, _ in facts.rows), default=0), _LABEL_WIDTH)
        for label, value in facts.rows:
            if cell_len(label) > width:
                yield from self._wrapped(Text(label, "bold"), self._width)
            for at, line in enumerate(self._wrapped(_text(value), self._width - width - 2)):
                yield Text.assemble(
                    _padded(Text("" if at or cell_len(label) > width else label, "bold"), width + 2), line
                )

    def _text_table(self, table: blocks.Table) -> Iterator[Text]:
        rows = [[Text(name, "bold") for name in table.header], *(list(map(_text, row)) for row in table.rows)]
        widths = [min(max(cell.cell_len for cell in column), self._width // 2) for column in zip(*rows, strict=True)]
        for *first, last in rows:
            yield from self._wrapped(
                Text.assemble(*(_padded(cell, width) + "  " for cell, width in zip(first, widths, strict=False)), last),
                self._width,
            )

    def _table(self, table: blocks.Table) -> Iterator[Text]:
        """Lay out as many groups of columns as fit. The rest follow in another table."""
        rows = [[Text(name, "bold") for name in table.header], *(list(map(_text, row)) for row in table.rows)]
        widths = [min(max(cell.cell_len for cell in column), _LABEL_WIDTH) for column in zip(*rows, strict=True)]
        size = table.group_size
        waiting = [range(start, start + size) for start in range(1, len(widths), size)]
        if (room := self._width - sum(widths[1:]) - len(widths[1:]) - len(waiting)) >= _LEAST_LABEL_WIDTH:
            widths[0] = min(widths[0], room)  # shorter names are better than a second table
        while waiting:
            shown, used = list[range](), widths[0]
            while waiting and (used := used + 1 + sum(widths[at] + 1 for at in waiting[0])) <= (
                self._width if shown else used
            ):
                shown.append(waiting.pop(0))
            if table.groups:
                spans = [
                    (table.groups[(group[0] - 1) // size], sum(widths[at] + 1 for at in group) - 1) for group in shown
                ]
                yield Text.assemble(
                    " " * widths[0],
                    *(_padded(Text(_cut(name, width), "bold"), width + 2, flush_right=True) for name, width in spans),
                )
            for row in rows:
                line = _padded(Text(_cut(row[0].plain, widths[0]), row[0].style), widths[0])
                for at in (at for group in shown for at in group):
                    cell = Text(_cut(row[at].plain, widths[at]), row[at].style)
                    line += _padded(cell, widths[at] + 1 + ((at - 1) % size == 0), flush_right=True)
                yield line
            if waiting:
                yield Text()

    def _bars(self, bars: blocks.Bars) -> Iterator[Text]:
        width = min(self._width, 100) // 2 - 2 if self._width >= 76 else self._width - 2
        panels = [_panel(title, items, width) for title, items in bars.panels]
        if self._width < 76:
            yield from (line for panel in panels for line in panel)
            return
        for at in range(max(map(len, panels))):
            line = Text.assemble(*(_padded(panel[at] if at < len(panel) else Text(), width + 2) for panel in panels))
            line.rstrip()
            yield line

    def _tokens(self, tokens: blocks.Tokens) -> Iterator[Text]:
        """Lay out each token above its ids. A line ends with the token that holds a line end."""
        yield from self._wrapped(Text(tokens.title, "bold cyan"), self._width)
        lines = [Text(), Text(), Text()]
        for number, segment in enumerate(tokens.segments):
            for cells in self._cells(segment, number):
                if lines[0].cell_len + cells[0].cell_len >= self._width:
                    yield from self._finished(lines)
                    lines = [Text(), Text(), Text()]
                lines = [line + cell for line, cell in zip(lines, cells, strict=True)]
            if segment["text"].endswith(r"\n"):
                yield from self._finished(lines)
                lines = [Text(), Text(), Text()]
        yield from self._finished(lines)

    def _cells(self, segment: Json, number: int) -> Iterator[list[Text]]:
        """Return the text, the ids and the mask, of one width; several times over if the token is wider than the
        screen.
        """
        style = _KIND_COLOURS.get(segment["kind"]) or _TOKEN_COLOURS[number % len(_TOKEN_COLOURS)]
        style = _MASK_COLOURS[segment["learned"]][number % 2] if "learned" in segment else style
        text = (
            segment["text"]
            if self._has_colour
            else segment["text"].replace("·", r"\u00b7").replace(" ", "·").replace("│", r"\u2502")
        )
        texts, ids = (
            chop_cells(whole, self._width - 3) or [""] for whole in (text, ",".join(map(str, segment["ids"])))
        )
        for at in range(max(len(texts), len(ids))):
            top, bottom = ("".join(parts[at : at + 1]) for parts in (texts, ids))
            width, edge = max(cell_len(top), len(bottom)), " " if at or self._has_colour else "│"
            cells = Text(top, style), Text(bottom, "dim"), Text("^" * width * segment.get("learned", False), "green")
            yield [
                Text.assemble(start, _padded(cell, width)) for start, cell in zip((edge, edge, " "), cells, strict=True)
            ]

    def _finished(self, lines: list[Text]) -> Iterator[Text]:
        text, ids, mask = lines
        if text:
            yield from (line if self._has_colour else line + "│" for line in (text, ids))
        if mask.plain.strip():
            mask.rstrip()
            yield mask


def _text(value: blocks.Text) -> Text:
    return Text(value.text, _TONES[value.tone]) if isinstance(value, Cell) else Text(value)


def _padded(text: Text, width: int, *, flush_right: bool = False) -> Text:
    spaces = " " * (width - text.cell_len)
    return Text.assemble(spaces, text) if flush_right else Text.assemble(text, spaces)


def _cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else chop_cells(text, width - 1)[0] + "…"


def _panel(title: str, items: list[tuple[str, int]], width: int) -> list[Text]:
    label_width = max((cell_len(label) for label, _ in items), default=0)
    largest = max((count for _, count in items), default=0) or 1
    count_width = len(f"{largest:,}")
    lines = [Text(title, "bold")]
    for label, count in items:
        whole, part = divmod(max(count * 8 * max(width - label_width - count_width - 2, 1) // largest, count > 0), 8)
        bar = "█" * whole + _EIGHTHS[part].strip()
        lines.append(Text.assemble(_padded(Text(label), label_width), f" {count:>{count_width},} ", (bar, "blue")))
    return lines
