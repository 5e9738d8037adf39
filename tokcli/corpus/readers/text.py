"""Plain text: a document for each line, each paragraph, each stretch between separators, or the whole file."""

import re

from tokcli.corpus.blocks import ParsedBlock, RawBlock
from tokcli.corpus.framing import BLANK_LINE, LINE_END, NO_DELIMITER, Delimiter
from tokcli.corpus.losses import Loss, Losses
from tokcli.corpus.options import ReadOptions
from tokcli.kernels.blocks import Documents, is_utf8, line_ends, pack
from tokcli.storage.text import bad_byte, count_bad_bytes, first_bad_byte
from tokcli.text.byte_alphabet import to_bytes

_VERBS = {"replace": "replaced", "skip": "skipped", "bytes": "passed through"}
_LEADING_BLANK_LINES = re.compile(rb"(?:[ \t\r]{0,1000}(?:\n|\Z))*+")
_TRAILING_BLANK_LINE = re.compile(rb"\n[ \t\r]{0,1000}\Z")


def delimiter_of(options: ReadOptions, *, is_raw: bool) -> Delimiter:
    if options.separator is None:
        return {"file": NO_DELIMITER, "line": LINE_END, "paragraph": BLANK_LINE}[options.unit]
    data = to_bytes(options.separator)
    pattern = re.escape(data) if is_raw else rb"\r?\n".join(map(re.escape, data.split(b"\n")))
    return Delimiter(re.compile(pattern), len(data) + data.count(b"\n"))


def mend(block: RawBlock, errors: str, noun: str = "line") -> tuple[bytes, Losses]:
    """Apply an error policy to the block's bytes. Here `skip` drops bytes, not documents."""
    data, losses = block.data, Losses()
    at = None if is_utf8(data) else first_bad_byte(data)
    if at is None:
        return data, losses
    line = block.line + (data.count(b"\n", 0, at) if noun == "line" else 0)
    if errors == "strict":
        raise bad_byte(block.name, block.lines_before() + line, block.offset + at, data[at])
    losses.add(Loss(_VERBS[errors] + " {}", "bad byte"), count_bad_bytes(data), block.locate(line)._replace(noun=noun))
    if errors != "bytes":
        data = data.decode(errors="replace" if errors == "replace" else "ignore").encode()
    return data, losses


def parse_document(block: RawBlock, errors: str) -> ParsedBlock:
    data, losses = mend(block, errors)
    return block.parsed(Documents(data, pack([len(data)]), 0, block.resumes, block.continues), [block.line], losses)


def parse_lines(block: RawBlock, errors: str, *, keep_cr: bool, keep_lf: bool) -> ParsedBlock:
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


def parse_delimited(block: RawBlock, options: ReadOptions, *, keep_cr: bool, text_start: int | None) -> ParsedBlock:
    """Nothing before the first separator, or after the last, is not a document; nor is a final line end."""
    delimiter, errors, is_first = delimiter_of(options, is_raw=keep_cr), options.errors, block.offset == text_start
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
