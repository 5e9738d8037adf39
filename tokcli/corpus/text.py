"""Plain text: a document for each line, or one for the whole file."""

from collections import Counter

from tokcli.corpus.batch import Batch
from tokcli.corpus.charsets import bad_byte, count_bad_bytes, first_bad_byte
from tokcli.corpus.framing import Block
from tokcli.kernels.blocks import Documents, is_utf8, line_ends, pack

_VERBS = {"replace": "replaced", "skip": "skipped", "bytes": "passed through"}


def mend(block: Block, errors: str) -> tuple[bytes, Counter[tuple[str, str]]]:
    """The block's bytes under an error policy. Here `skip` drops bytes, not documents."""
    data = block.data
    at = None if is_utf8(data) else first_bad_byte(data)
    if at is None:
        return data, Counter()
    if errors == "strict":
        raise bad_byte(block.name, block.line + data.count(b"\n", 0, at), block.offset + at, data[at])
    repairs = Counter({(_VERBS[errors], "bad byte"): count_bad_bytes(data)})
    if errors != "bytes":
        data = data.decode(errors="replace" if errors == "replace" else "ignore").encode()
    return data, repairs


def parse_document(block: Block, errors: str) -> Batch:
    data, repairs = mend(block, errors)
    documents = Documents(data, pack([len(data)]), 0, block.resumes, block.continues)
    return Batch(documents, block.name, [block.line], len(block.data), repairs)


def parse_lines(block: Block, errors: str, *, keep_cr: bool, keep_lf: bool) -> Batch:
    """Training keeps one LF on each line, as HF's trainer does."""
    numbers = None
    if errors == "skip" and not is_utf8(block.data):
        lines = [line + b"\n" for line in block.data.removesuffix(b"\n").split(b"\n")]
        numbers = [block.line + index for index, line in enumerate(lines) if is_utf8(line)]
        data = b"".join(lines[number - block.line] for number in numbers)
        repairs = Counter({("skipped", "bad line"): len(lines) - len(numbers)})
    else:
        data, repairs = mend(block, errors)
    if not keep_cr and b"\r" in data:
        data = data.replace(b"\r\n", b"\n")
    if data and not data.endswith(b"\n"):
        data += b"\n"
    documents = Documents(data, line_ends(data), 0 if keep_lf else 1)
    return Batch(
        documents,
        block.name,
        numbers or range(block.line, block.line + documents.size),
        len(block.data),
        repairs,
    )
