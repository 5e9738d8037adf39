"""Parallel text from two files, read side by side. In a block of pairs, each source is followed by its target."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tokcli.core.errors import InputError, UsageError, flag, plural, spelled
from tokcli.corpus.blocks import Origin, ParsedBlock, Place, Stream
from tokcli.corpus.listing import open_sources
from tokcli.corpus.losses import Location, Loss, Losses
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source
from tokcli.engine.kernels.blocks import Documents, is_utf8


def _side_options(options: ReadOptions) -> tuple[ReadOptions, ReadOptions]:
    """Return the options for reading the source files, and those for the target files."""
    source = replace(options, target_field=None)
    template = None if options.target_field else options.template
    return source, replace(source, field=options.target_field or options.field, template=template, keep=())


def open_pairs(
    paths: Sequence[str], target_paths: Sequence[str], globs: Sequence[str], options: ReadOptions
) -> list[Source]:
    """List both sides. The targets are the second half of the result."""
    sources, targets = map(open_sources, (paths, target_paths), (globs, globs), _side_options(options))
    if len(sources) != len(targets):
        counts = f"{plural(len(sources), 'source file')} and {plural(len(targets), 'target file')}"
        raise UsageError(f"there are {counts}; give one target for each source, in the same order")
    if sum(source.path is None for source in (*sources, *targets)) > 1:
        raise UsageError("only one side can come from stdin; name a file for the other")
    return sources + targets


def file_pairs(sources: Sequence[Source]) -> Iterator[tuple[Source, Source]]:
    return zip(sources[: len(sources) // 2], sources[len(sources) // 2 :], strict=True)


def pair_places(sources: Sequence[Source], options: ReadOptions) -> Iterator[Place]:
    for pair in file_pairs(sources):
        yield Stream(read_pairs(*pair, options), is_live=not all(side.is_repeatable for side in pair))


def read_pairs(source: Source, target: Source, options: ReadOptions) -> Iterator[ParsedBlock]:
    sides = [_Side(*arguments) for arguments in zip((source, target), _side_options(options), strict=True)]
    while count := min([side.fill() for side in sides]):
        kept, losses = [], Losses()
        for side in sides:
            losses.update(side.take_losses())
        values = sides[0].kept[:count] or [()] * count
        for pair in zip(sides[0].lines[:count], sides[0].take(count), sides[1].take(count), values, strict=True):
            if options.errors != "skip" or all(map(is_utf8, (pair[1], pair[2], *pair[3]))):
                kept.append(pair)
            else:
                losses.add(Loss("skipped {}", "bad pair"), 1, Location(source.name, pair[0]))
        documents = Documents.of([text for pair in kept for text in pair[1:3]])
        origin = Origin(source.name, [pair[0] for pair in kept for _ in sides], source.input)
        if options.keep:
            origin = origin._replace(kept=[pair[3] for pair in kept for _ in sides])
        yield ParsedBlock(documents, (origin,), len(documents.data) + 2 * count, losses)
    if any(side.texts for side in sides):
        first, second = (plural(side.count_all(), "line" if side.is_by_line else "document") for side in sides)
        raise InputError(f"{source.name} has {first} and {target.name} has {second}; make them line up")


class _Side:
    """One of the two files of a parallel text, with the documents that await their partners."""

    def __init__(self, source: Source, options: ReadOptions) -> None:
        is_text = not options.holds_records(source.suffix)
        self.is_by_line = is_text and options.unit == "line" and options.separator is None
        self._skips = options.errors == "skip"
        # A broken record cannot be skipped, since its partner would have no place.
        self._blocks = Reader(replace(options, errors="bytes") if self._skips else options).blocks(source)
        self.texts: list[bytes] = []
        self.lines: list[int] = []
        self.kept: list[tuple[bytes, ...]] = []
        self._losses = Losses()
        self._taken = 0

    def fill(self) -> int:
        while not self.texts and (block := self._next_block()):
            self.texts = list(block.documents.texts())
            self.lines = [line for origin in block.origins for line in origin.lines]
            self.kept = block.kept_values()
            for loss, count in block.losses.counts.items():
                if not (self._skips and loss.noun == "bad byte"):  # their pairs are counted as skipped
                    self._losses.add(loss, count, block.losses.first.get(loss))
        return len(self.texts)

    def _next_block(self) -> ParsedBlock | None:
        try:
            block = next(self._blocks, None)
            return None if block is None else block.parse()
        except InputError as error:
            raise InputError(str(error).replace(spelled(f", or use {flag('--errors', 'skip')}"), "")) from None

    def take(self, count: int) -> list[bytes]:
        taken = self.texts[:count]
        del self.texts[:count], self.lines[:count], self.kept[:count]
        self._taken += count
        return taken

    def take_losses(self) -> Losses:
        losses, self._losses = self._losses, Losses()
        return losses

    def count_all(self) -> int:
        while count := self.fill():
            self.take(count)
        return self._taken
