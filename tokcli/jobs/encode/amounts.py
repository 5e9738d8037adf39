"""Stops for a split, a share or a shuffle that cannot come near what was asked, where the files' sizes show it."""

from collections.abc import Sequence
from itertools import groupby, takewhile
from operator import attrgetter

from tokcli.corpus.options import ReadOptions
from tokcli.corpus.sources import Source, total_size
from tokcli.errors import UsageError, byte_size, stop
from tokcli.mixing.mixture import Mixture, Portion, stop_repeating
from tokcli.rows.stages import Holdout

BY_UNIT = "a text file is one document here, so say what parts it with --unit line, --unit paragraph or --separator"

_BOOK_SIZE = 1 << 20
_MOST_BYTES_PER_TOKEN = 8
_MOST_COMPRESSION = 10


def is_one_document(source: Source, options: ReadOptions) -> bool:
    options = source.options or options
    is_text = not options.holds_records(source.suffix) and not source.is_archive
    return is_text and options.reads_whole_files


def outsized(sources: Sequence[Source], options: ReadOptions, most_share: float = 0.5) -> list[Source]:
    """Find the files that are one document each, and too much of the input for any order or division to be even."""
    total = sum(source.size or 0 for source in sources)
    large = (one for one in sources if (one.size or 0) > min(most_share * total, max(_BOOK_SIZE, total / 20)))
    return [source for source in large if is_one_document(source, options)]


def check_split(sources: Sequence[Source], options: ReadOptions, fraction: float, seed: int) -> None:
    """As long as each file is a document, its split is known before any is read."""
    sizes = [source.size or 0 for source in takewhile(lambda source: is_one_document(source, options), sources)]
    if not (sizes and (total := total_size(sources) or sum(sizes) * (len(sizes) == len(sources)))):
        return
    share = sum(sizes[at] for at in Holdout(fraction, seed).among(0, len(sizes))) / total
    check_held_out(share + fraction * (1 - sum(sizes) / total), fraction)


def check_held_out(share: float, fraction: float) -> None:
    if share == 1 or not fraction / 10 <= share <= max(4 * fraction, fraction + 0.2):
        stop(f"--val-fraction {fraction} would hold out {share:.0%} of the text; {BY_UNIT}", UsageError)


def check_shuffle(large: Sequence[Source]) -> None:
    for source in large[:1]:
        problem = f"--shuffle would leave {source.name}, which is much of the input, in one piece"
        stop(f"{problem}; {BY_UNIT}, or give --unit file to keep it so", UsageError)


def check_portions(sources: Sequence[Source], options: ReadOptions, mixture: Mixture) -> None:
    """Only what is sure from the sizes stops here. The mixture checks again when it has the tokens."""
    for number, run in groupby(sorted(sources, key=attrgetter("input")), attrgetter("input")):
        files, portion = list(run), mixture.portions[number]
        if any(file.size is None for file in files):
            continue
        stored, wanted = sum(file.size or 0 for file in files), _wanted_bytes(portion, files)
        is_packed = total_size(files) is None or any(file.is_archive for file in files)
        if portion.budget and portion.budget.size > 1024 + stored * (_MOST_COMPRESSION if is_packed else 1.5):
            stop_repeating(portion, byte_size(stored))
        too_long = (
            file.size or 0 for file in files if (file.size or 0) > 2 * wanted and is_one_document(file, options)
        )
        if 2 * sum(too_long) > stored:
            stop(f"{portion.name} cannot give so small a share; {BY_UNIT}", UsageError)


def _wanted_bytes(portion: Portion, files: Sequence[Source]) -> float:
    if portion.budget:
        return portion.budget.size * (_MOST_BYTES_PER_TOKEN if portion.budget.unit == "tokens" else 1)
    return (portion.weight or 1) * sum(file.size or 0 for file in files)
