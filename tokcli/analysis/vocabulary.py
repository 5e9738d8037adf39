"""A vocabulary as text: listing it, searching it, and what it is made of."""

from collections import Counter
from collections.abc import Iterable
from functools import cache, cached_property

from tokcli.models.base import byte_token
from tokcli.models.bpe import Bpe
from tokcli.models.fastbpe import FastBpe
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.spec import Json
from tokcli.text import unicode
from tokcli.text.byte_alphabet import to_bytes, to_text, unspell
from tokcli.text.charset import CharSet
from tokcli.text.readable import readable

LONGEST_COUNTED = 16
_SCRIPTS = (
    *("Latin", "Han", "Cyrillic", "Arabic", "Hangul", "Hiragana", "Katakana", "Devanagari", "Greek", "Hebrew"),
    *("Thai", "Bengali", "Tamil", "Telugu", "Kannada", "Malayalam", "Gujarati", "Gurmukhi", "Oriya", "Sinhala"),
    *("Myanmar", "Khmer", "Lao", "Tibetan", "Georgian", "Armenian", "Ethiopic"),
)


class Vocabulary:
    """A tokenizer's tokens and merges, in the form that `inspect` lists and searches."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline

    @cached_property
    def texts(self) -> dict[int, bytes]:
        """This is what each token stands for in the middle of a text."""
        pipeline = self.pipeline
        if pipeline.components["decoder"]:
            texts = pipeline.token_bytes()
        else:
            texts = {id_: (unspell if pipeline.is_byte_level else to_bytes)(t) for id_, t in pipeline.tokens.items()}
        return texts | {id_: token.content.encode() for id_, token in pipeline.added.items()}

    @cached_property
    def byte_ids(self) -> frozenset[int]:
        """These are the ids of the byte-fallback tokens."""
        model = self.pipeline.model
        ids = (model.vocab.get(byte_token(byte)) for byte in range(256) if model.byte_fallback)
        return frozenset(id_ for id_ in ids if id_ is not None)

    def entry(self, id_: int) -> Json:
        pipeline = self.pipeline
        kind = "special" if id_ in pipeline.special_ids else "added" if id_ in pipeline.added else "normal"
        kind = "byte" if id_ in self.byte_ids else kind
        return {"id": id_, "text": readable(self.texts[id_]), "token": pipeline.tokens[id_], "kind": kind}

    def entries(self, ids: Iterable[int] | None = None) -> list[Json]:
        return list(map(self.entry, sorted(self.pipeline.tokens) if ids is None else ids))

    def merges(self) -> list[Json]:
        model, vocab = self.pipeline.model, self.pipeline.model.vocab
        merges = model.merges if isinstance(model, Bpe | FastBpe) else []
        ids = model.merge_ids[2::3] if isinstance(model, Bpe) else [vocab.get("".join(pair)) for pair in merges]
        return [
            {"rank": rank, "left": self.text_of(left), "right": self.text_of(right), "id": id_}
            for rank, ((left, right), id_) in enumerate(zip(merges, ids, strict=True))
        ]

    def text_of(self, token: str) -> str:
        id_ = self.pipeline.model.vocab.get(token)
        return readable(token if id_ is None else self.texts[id_])

    def find(self, text: str) -> list[int]:
        """Return the tokens that hold the text, or are spelled as it in the file; the closest come first."""
        wanted, tokens = to_bytes(text), self.pipeline.tokens
        found = (id_ for id_, data in self.texts.items() if wanted in data or tokens[id_] == text)
        return sorted(found, key=lambda id_: (wanted not in self.texts[id_], len(self.texts[id_]), id_))

    def make_up(self) -> tuple[dict[str, int], dict[int, int]]:
        """Return how many tokens there are of each script, and of each length in characters less outer spaces."""
        scripts, lengths = Counter[str](), Counter[int]()
        for id_, data in self.texts.items():
            if id_ in self.pipeline.added:
                scripts["special and added"] += 1
                continue
            text = to_text(data)
            text = text.strip(" ") or text
            scripts["bytes" if id_ in self.byte_ids else _script(text)] += 1
            lengths[min(len(text), LONGEST_COUNTED)] += 1
        return dict(sorted(scripts.items(), key=lambda item: (-item[1], item[0]))), dict(sorted(lengths.items()))


# A token counts as the first of these that it holds; among scripts, as that of its first letter.
_PRECEDENCE = {
    "bytes": 0,
    **dict.fromkeys((*_SCRIPTS, "other scripts"), 1),
    "digits": 2,
    "symbols": 3,
    "white space": 4,
}

SCRIPT_NAMES = (*_PRECEDENCE, "special and added")


def _script(text: str) -> str:
    if text.isascii() and text.isalpha():
        return "Latin"
    return min(map(_kind, text), key=_PRECEDENCE.__getitem__, default="white space")


@cache
def _kind(char: str) -> str:
    if "\udc80" <= char <= "\udcff":
        return "bytes"
    if char in _class("L") or char in _class("M"):
        return next(
            (name for name in _SCRIPTS if char in _class(name)), "other scripts" if char in _class("L") else "symbols"
        )
    return "digits" if char in _class("N") else "white space" if char in unicode.chars("white_space") else "symbols"


def _class(name: str) -> CharSet:
    return unicode.pattern_class(name) or CharSet()
