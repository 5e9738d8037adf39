"""A line of tokens for each row. White space, control characters and backslashes in them are escaped."""

import re

from tokcli.core.errors import UsageError, flag, quote
from tokcli.dataset.formats.base import BadLineError, LineFormat, Parse
from tokcli.engine.kernels.rows import Rows
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.text.byte_alphabet import to_text

_SHORT = {"\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"}
_UNSAFE = "[\\\\\x00-\x20\x7f-\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff]"


class Tokens(LineFormat):
    """Each id is spelled as its token."""

    is_read_in_python = True
    is_for_training = False

    def text_of(self, pipeline: Pipeline, id_: int) -> bytes | None:
        return re.sub(_UNSAFE, _escape, pipeline.tokens[id_]).encode() if id_ in pipeline.tokens else None

    def parser(self, pipeline: Pipeline | None) -> Parse:
        if not pipeline:
            raise UsageError(f"the format tokens has no ids; name its tokenizer with {flag('-t')}")
        ids = {self.text_of(pipeline, id_): id_ for id_ in sorted(pipeline.tokens)}

        def parse(data: bytes) -> Rows:
            rows: list[list[int]] = []
            try:
                for line in data.split(b"\n")[:-1]:
                    rows.append([ids[token] for token in line.split()])
            except KeyError as error:
                problem = f"the token {quote(to_text(error.args[0]))} is not in the vocabulary"
                raise BadLineError(len(rows), f"{problem}; decode with the tokenizer that made it") from None
            return Rows.of(rows)

        return parse


def _escape(match: re.Match[str]) -> str:
    point = ord(match[0])
    return _SHORT.get(match[0]) or (f"\\x{point:02x}" if point < 0x100 else f"\\u{point:04x}")


FORMAT = Tokens()
