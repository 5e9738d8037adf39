"""fairseq's dict.txt: a symbol and its count on each line, after four symbols that the file leaves out."""

import re

from tokcli.core.errors import TokenizerError, quote
from tokcli.engine.models.base import WordLevel
from tokcli.engine.models.bpe import WORD_END
from tokcli.engine.pipeline.added_tokens import AddedToken
from tokcli.engine.pipeline.definition import Definition
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.presets import template_around
from tokcli.engine.pipeline.spec import refuse
from tokcli.formats.companion import SUFFIX, companion_file, read_companion, with_companion
from tokcli.formats.registry import Export, Format, filler, kind_of, tokens_by_id
from tokcli.formats.text_files import naming, split_lines

SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")
ROLES: dict[str, str | None] = dict(zip(("bos", "pad", "eos", "unk"), SPECIALS, strict=True))

_LINE = re.compile(r"(.+?)[ \t]+[0-9]+( #fairseq:overwrite)?[ \t]*", re.DOTALL)


def read_fairseq(data: bytes) -> dict[str, int]:
    vocab = {symbol: id_ for id_, symbol in enumerate(SPECIALS)}
    lines = split_lines(data)
    while lines and not lines[-1].strip():
        lines.pop()
    if not lines:
        raise TokenizerError("the file is empty; download it again")
    for number, line in enumerate(lines, 1):
        match = _LINE.fullmatch(line) or refuse(f"line {number}", f"{quote(line)} is not a symbol and a count")
        if match[1] in vocab and not match[2]:
            refuse(f"line {number}", f"{quote(match[1])} is listed twice", "remove it, or add #fairseq:overwrite")
        vocab[match[1]] = number + len(SPECIALS) - 1
    return vocab


def _fairseq_definition(path: str, data: bytes) -> Definition:
    """Encode as fairseq does a line that is tokenized already: split at white space, and append </s>."""
    components = {"pre_tokenizer": {"type": "WhitespaceSplit"}, "post_processor": template_around({}, {"</s>": 2})}
    with naming(path):
        model = WordLevel(read_fairseq(data), "<unk>")
    if companion := read_companion(path, data):
        with naming(path + SUFFIX):
            return with_companion(model, companion)
    return Definition(model, components, tuple(map(AddedToken, SPECIALS)), ROLES)


def _write_fairseq(pipeline: Pipeline, name: str) -> Export:
    """Counts fall with the ids, so that fairseq keeps the order if it sorts them."""
    tokens = tokens_by_id(pipeline)
    losses = []
    if not isinstance(pipeline.model, WordLevel):
        losses.append(f"dict.txt holds only the tokens of this {kind_of(pipeline.model)} model, not how to find them")
    if tuple(tokens[: len(SPECIALS)]) != SPECIALS:
        losses.append(f"fairseq's ids 0 to 3 are {' '.join(SPECIALS)}, so ids would move")
    symbols = [token for token in tokens if token not in SPECIALS]
    if any(token.endswith(WORD_END) for token in symbols):
        symbols = [token.removesuffix(WORD_END) if token.endswith(WORD_END) else f"{token}@@" for token in symbols]
    unfit = [symbol for symbol in symbols if symbol.split() != [symbol]]
    losses += [f"dict.txt cannot hold white space, as in {quote(symbol)}" for symbol in unfit[:1]]
    symbols = [
        symbol if symbol.split() == [symbol] else filler(id_) for id_, symbol in enumerate(symbols, len(SPECIALS))
    ]
    symbols = list(dict.fromkeys(symbols))
    content = "".join(f"{symbol} {len(symbols) - at}\n" for at, symbol in enumerate(symbols)).encode()
    return Export({name: content} | ({} if losses else companion_file(name, content, pipeline)), losses)


FAIRSEQ = Format(_fairseq_definition, _write_fairseq, ("path", "data"))
