"""A block on its way to disk."""

from typing import NamedTuple

from tokcli.corpus.losses import Location
from tokcli.corpus.totals import Totals
from tokcli.kernels.blocks import unpack


class EncodedBlock(NamedTuple):
    """Whole rows as they are to be written, or one part of a long one."""

    data: bytes
    ends: bytes  # where each row ends, in tokens
    totals: Totals
    resumes: bool = False
    continues: bool = False
    is_blank: bool = False  # the text gave no ids of its own
    uncut: tuple[bytes, Location] | None = None  # in place of the data, the ids of a part whose row has yet to be cut
    documents: list[int] | None = None  # which document each row is from, unless each gave one
    split: str | None = None  # if the rows have been given one already
    start: Location | None = None  # of the first row
    is_preference: bool = False
    text_sizes: bytes | None = None  # of each document, where a mixture is measured by them

    @property
    def size(self) -> int:
        return len(self.ends) // 4

    @property
    def tokens(self) -> int:
        return unpack(self.ends)[-1] if self.ends else 0
