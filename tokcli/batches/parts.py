"""A text file that is one document, and much of the input, in parts that are shuffled and shared out as documents are.

Only the first part gets a BOS and only the last an EOS, so the parts together are the file's own ids.
"""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter

from tokcli.corpus.blocks import ParsedBlock
from tokcli.corpus.framing import FindBoundary
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source
from tokcli.jobs.encode.amounts import outsized

# A part's place is all that travels with its text, so its noun says whether it resumes and continues a document.
PART_NOUNS = {
    "the first part, from line": (False, True),
    "the part from line": (True, True),
    "the last part, from line": (True, False),
}
# Saved positions depend on these, so they can never change.
_BYTES_PER_CELL, _USUAL_SIZE, _FEWEST_PARTS = 8, 1 << 14, 1024


def part_sizes(
    sources: list[Source], options: ReadOptions, length: int, world_size: int, *, is_weighted: bool
) -> dict[str, int]:
    """Return the size of a part for each file that needs parts. One fills two rows or more."""
    groups = [list(run) for _, run in groupby(sources, attrgetter("input"))] if is_weighted else [sources]
    return {
        source.name: max(_BYTES_PER_CELL * length, min((source.size or 0) // (_FEWEST_PARTS * world_size), _USUAL_SIZE))
        for group in groups
        for source in outsized(group, options, 1 / (4 * world_size))
    }


def read_parts(source: Source, options: ReadOptions, find_boundary: FindBoundary) -> Iterator[ParsedBlock]:
    def find_end(data: bytes) -> int:
        return find_boundary(data) or max(data.rfind(b" "), 0)

    nouns = {flags: noun for noun, flags in PART_NOUNS.items()}
    for block in (unparsed.parse() for unparsed in Reader(options, find_end).blocks(source)):
        documents = block.documents
        if noun := nouns.get((documents.resumes, documents.continues)):
            origins = [origin._replace(noun=noun) for origin in block.origins]
            block = block._replace(documents=documents._replace(resumes=False, continues=False), origins=origins)
        yield block
