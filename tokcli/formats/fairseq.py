"""fairseq's dict.txt: a symbol and its count on each line, after four symbols that the file leaves out."""

import re

from tokcli.errors import TokenizerError, quote
from tokcli.formats.text_files import split_lines
from tokcli.pipeline.spec import refuse

SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")
ROLES: dict[str, str | None] = dict(zip(("bos", "pad", "eos", "unk"), SPECIALS, strict=True))

_LINE = re.compile(r"(.+?)[ \t]+[0-9]+( #fairseq:overwrite)?[ \t]*", re.DOTALL)


def read_fairseq(data: bytes) -> dict[str, int]:
    vocab = {symbol: id_ for id_, symbol in enumerate(SPECIALS)}
    lines = split_lines(data)
    if not lines:
        raise TokenizerError("the file is empty; download it again")
    for number, line in enumerate(lines, 1):
        match = _LINE.fullmatch(line) or refuse(f"line {number}", f"{quote(line)} is not a symbol and a count")
        if match[1] in vocab and not match[2]:
            refuse(f"line {number}", f"{quote(match[1])} is listed twice", "remove it, or add #fairseq:overwrite")
        vocab[match[1]] = number + len(SPECIALS) - 1
    return vocab
