"""Plain text: a document for each line, each paragraph, each stretch between separators, or the whole file."""

import re
from collections.abc import Iterator
from functools import partial

from tokcli.core.errors import flag, note, stop
from tokcli.corpus.blocks import Block, ParsedBlock, RawBlock
from tokcli.corpus.framing import (
    BLANK_LINE,
    LINE_END,
    NO_DELIMITER,
    Delimiter,
    FindBoundary,
    no_boundary,
    with_line_feeds,
)
from tokcli.corpus.losses import Loss, Losses
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.readers.base import DelimitedReader
from tokcli.corpus.sources import HEAD_SIZE, Source
from tokcli.engine.kernels.blocks import Documents, is_utf8, line_ends, pack
from tokcli.engine.text.byte_alphabet import to_bytes
from tokcli.storage.compression import peek
from tokcli.storage.input import STDIN_NAME
from tokcli.storage.text import BOM, bad_byte, drop_bom

RECORD_STARTS = (b"{", b"\n{", b"\r\n{")  # Every file that `_records_format` names has one, after any BOM.

_RECORD = rb'\{\s*"[^"\n]+"\s*:'
_VERBS = {"replace": "replaced", "skip": "skipped", "bytes": "passed through"}
_LEADING_BLANK_LINES = re.compile(rb"(?:[ \t\r]{0,1000}(?:\n|\Z))*+")
_TRAILING_BLANK_LINE = re.compile(rb"\n[ \t\r]{0,1000}\Z")


class RawReader(DelimitedReader):
    """Takes the bytes as they are, with any BOM and every CR."""

    _is_raw = True

    def _delimiter(self) -> Delimiter:
        return _delimiter_of(self._options, is_raw=self._is_raw)

    def _layout(self, offset: int) -> tuple[RawBlock, Delimiter, FindBoundary]:
        source, options, delimiter = self._source, self._options, self._delimiter()
        options.refuse_fields(source.name)
        if delimiter is NO_DELIMITER:
            parser = partial(parse_document, errors=options.errors)
        elif delimiter is LINE_END:
            parser = partial(_parse_lines, errors=options.errors, keep_cr=self._is_raw, keep_lf=self._keep_lf)
        else:
            start = None if source.start else offset
            parser = partial(_parse_delimited, options=options, keep_cr=self._is_raw, text_start=start)
        # To be skipped, a document has to be seen whole before any of it is written.
        is_whole = options.errors == "skip" and delimiter is not NO_DELIMITER
        blank = RawBlock(source.name, parser, source.input, offset=offset)
        return blank, delimiter, no_boundary if is_whole else self._find_boundary

    def _from_the_start(self, chunks: Iterator[bytes]) -> Iterator[Block]:
        return self._framed(0, self._as_utf8(chunks, "utf-8"))

    def _text_start(self, head: bytes) -> int:
        return 0


class TextReader(RawReader):
    """Checks that a file is text. One that is a single document keeps its BOM and its CRs."""

    _is_raw = False

    def _from_the_start(self, chunks: Iterator[bytes]) -> Iterator[Block]:
        head, chunks = peek(self._as_utf8(chunks), lambda head: True)
        self._check_for_records(head)
        if self._options.reads_whole_files:
            return self._framed(0, chunks)
        (offset, chunks), separator = drop_bom(chunks), self._options.separator
        # Between separators a CR is text, unless it has to stand for a line end in the separator.
        has_line_ends = separator is None or ("\n" in separator and "\r" not in separator)
        return self._framed(offset, with_line_feeds(chunks) if has_line_ends else chunks)

    def _text_start(self, head: bytes) -> int:
        self.check_head(head)
        self._check_for_records(head)
        return len(BOM) * (head.startswith(BOM) and not self._options.reads_whole_files)

    def _check_for_records(self, head: bytes) -> None:
        source, options = self._source, self._options
        if not (options.input_format or options.records_as_text) and (kind := _records_format(source, head)):
            # Whoever asks for ids may well want those of some JSON.
            (stop if options.for_training else note)(
                f"{source.name} looks like records, whose syntax is read as text; add {flag('--input-format', kind)}, "
                "or text"
            )


def _records_format(source: Source, head: bytes) -> str | None:
    """Return the format of records that come with no suffix to say so, as from a pipe."""
    head = head.removeprefix(BOM)
    first, _, rest = head[: 8 * HEAD_SIZE].lstrip().partition(b"\n")
    if source.size is None or source.name == STDIN_NAME:
        if re.match(rb"\s*(\[\s*)?" + _RECORD, head):
            return "jsonl"
        for kind, mark in (("csv", b"[,;]"), ("tsv", b"\t")):
            cells = [cell.strip(b'"\r') for cell in re.split(mark, first[:HEAD_SIZE])]
            if len(cells) > 1 and b"text" in cells and all(re.fullmatch(rb"[\w.-]*", cell) for cell in cells):
                return kind
    # A source tree has JSON under many suffixes, so a file has to show a text field or a second record.
    if head.startswith(RECORD_STARTS) and re.match(_RECORD, first):
        has_more = source.suffix != ".txt" and first.rstrip().endswith(b"}") and re.match(_RECORD, rest)
        return "jsonl" if has_more or re.match(rb'[^\[]*?"text"\s*:\s*"', first) else None
    return None


def _delimiter_of(options: ReadOptions, *, is_raw: bool) -> Delimiter:
    if options.separator is None:
        return {"file": NO_DELIMITER, "line": LINE_END, "paragraph": BLANK_LINE}[options.unit]
    data = to_bytes(options.separator)
    pattern = re.escape(data) if is_raw else rb"\r?\n".join(map(re.escape, data.split(b"\n")))
    return Delimiter(re.compile(pattern), len(data) + data.count(b"\n"))


def mend(block: RawBlock, errors: str, noun: str = "line") -> tuple[bytes, Losses]:
    """Apply an error policy to the block's bytes. Here `skip` drops bytes, not documents."""
    data, losses = block.data, Losses()
    at = None if is_utf8(data) else _first_bad_byte(data)
    if at is None:
        return data, losses
    line = block.line + (data.count(b"\n", 0, at) if noun == "line" else 0)
    if errors == "strict":
        raise bad_byte(block.name, block.lines_before() + line, block.offset + at, data[at])
    valid, place = data.decode(errors="ignore").encode(), block.locate(line)._replace(noun=noun)
    losses.add(Loss(_VERBS[errors] + " {}", "bad byte"), len(data) - len(valid), place)
    return valid if errors == "skip" else data if errors == "bytes" else data.decode(errors="replace").encode(), losses


def _first_bad_byte(data: bytes) -> int | None:
    try:
        data.decode()
    except UnicodeDecodeError as error:
        return error.start
    return None


def parse_document(block: RawBlock, errors: str) -> ParsedBlock:
    data, losses = mend(block, errors)
    return block.parsed(Documents(data, pack([len(data)]), 0, block.resumes, block.continues), [block.line], losses)


def _parse_lines(block: RawBlock, errors: str, *, keep_cr: bool, keep_lf: bool) -> ParsedBlock:
    """Training keeps one LF on each line, as HF's trainer does."""
    if block.continues:
        return parse_document(block, errors)
    numbers = None
    if errors == "skip" and not is_utf8(block.data):
        lines = block.data.split(b"\n")
        lines = [line + b"\n" for line in lines[:-1]] + [lines[-1]] * bool(lines[-1])
        numbers = [block.line + index for index, line in enumerate(lines) if is_utf8(line)]
        data = b"".join(lines[number - block.line] for number in numbers)
        losses, first = Losses(), next(index for index, line in enumerate(lines) if not is_utf8(line))
        losses.add(Loss("skipped {}", "bad line"), len(lines) - len(numbers), block.locate(block.line + first))
    else:
        data, losses = mend(block, errors)
    if not keep_cr and b"\r" in data:
        data = data.replace(b"\r\n", b"\n")
    if data and not data.endswith(b"\n"):
        data += b"\n"
    documents = Documents(data, line_ends(data), 0 if keep_lf else 1, block.resumes)
    starts = numbers or range(block.line, block.line + documents.size)
    return block.parsed(documents, starts, losses)


def _parse_delimited(block: RawBlock, options: ReadOptions, *, keep_cr: bool, text_start: int | None) -> ParsedBlock:
    """Nothing before the first separator, or after the last, is not a document; nor is a final line end."""
    delimiter, errors, is_first = _delimiter_of(options, is_raw=keep_cr), options.errors, block.offset == text_start
    assert delimiter.pattern
    data, losses = (block.data, Losses()) if errors == "skip" else mend(block, errors)
    texts, starts = [], []
    line, done = block.line, 0
    spans = [match.span() for match in delimiter.pattern.finditer(data)]
    for start, end in (*spans, (len(data), len(data))):
        text, is_last = data[done:start], start == len(data)
        if delimiter is BLANK_LINE and not block.continues:
            text = _TRAILING_BLANK_LINE.sub(b"\n", text) if is_last else text + b"\n"
        if delimiter is BLANK_LINE and not block.resumes and (blank := _LEADING_BLANK_LINES.match(text)):
            text = text[blank.end() :]
        if delimiter is BLANK_LINE and not keep_cr:
            text = text.replace(b"\r\n", b"\n")
        if (is_last or delimiter is BLANK_LINE) and not block.continues:
            text = text.removesuffix(b"\n")
            text = text if keep_cr or delimiter is BLANK_LINE else text.removesuffix(b"\r")
        may_be_empty = delimiter is not BLANK_LINE and not is_last and (done > 0 or not is_first)
        if errors == "skip" and not is_utf8(text):
            losses.add(Loss("skipped {}", "bad document"), 1, block.locate(line))
        elif text or may_be_empty or (done == 0 and (block.resumes or block.continues)):
            texts.append(text)
            starts.append(line)
        line, done = line + data.count(b"\n", done, end), end
    documents = Documents.of(texts)._replace(resumes=block.resumes, continues=block.continues)
    return block.parsed(documents, starts, losses)
