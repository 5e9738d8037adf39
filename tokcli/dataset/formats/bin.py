"""Ids alone, as nanoGPT reads them."""

from tokcli.corpus.sources import Source
from tokcli.dataset.formats.base import BinaryFormat, Header


class Bin(BinaryFormat):
    """Nothing in the file says how wide its ids are."""

    suffixes = (".bin",)
    is_flat = True

    def read_header(self, source: Source, head: bytes, width: int) -> Header:
        return Header(0, f"<u{width}")


FORMAT = Bin()
