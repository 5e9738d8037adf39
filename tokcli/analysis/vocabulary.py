"""A vocabulary as text: listing it, searching it, what it is made of, and the steps by which it cuts a text."""

import codecs
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import pairwise

from tokcli.engine.encoder import Encoder, warn_of_dropped
from tokcli.engine.kernels.rows import IGNORED
from tokcli.engine.models.base import byte_token
from tokcli.engine.models.bpe import Bpe, FastBpe
from tokcli.engine.models.unigram import Unigram
from tokcli.engine.pipeline.added_tokens import FindTokens
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.spec import Json
from tokcli.engine.pipeline.steps import Piece, run_steps
from tokcli.engine.text import unicode
from tokcli.engine.text.byte_alphabet import readable, to_bytes, to_text, unspell
from tokcli.engine.text.unicode import CharSet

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


def tokenized(vocabulary: Vocabulary, encoder: Encoder, text: str, *, add_special: bool) -> Json:
    before, after = vocabulary.pipeline.template.around(add_special)
    ids, dropped = encoder.encode_text(text.encode())
    if dropped:
        warn_of_dropped(dropped)
    ids = [*before, *ids, *after]
    return {"text": text, "ids": ids, "segments": list(_segments(vocabulary, ids, None))}


def conversation(vocabulary: Vocabulary, text: str, ids: list[int], labels: list[int]) -> Json:
    return {"text": text, "ids": ids, "labels": labels, "segments": list(_segments(vocabulary, ids, labels))}


def _segments(vocabulary: Vocabulary, ids: list[int], labels: Sequence[int] | None) -> Iterator[Json]:
    """Return a segment for each token, but keep tokens together that share a character."""
    pipeline, decoder = vocabulary.pipeline, codecs.getincrementaldecoder("utf-8")("surrogateescape")
    texts, ends = [vocabulary.texts.get(id_, b"?") for id_ in ids], [0]
    for at, data in enumerate(texts, 1):
        decoder.decode(data)
        if not decoder.getstate()[0] or at == len(texts):
            ends.append(at)
    for start, end in pairwise(ends):
        first = ids[start]
        kind = "unknown" if first == pipeline.model.unk_id else "special" if first in pipeline.special_ids else "normal"
        segment = {"text": readable(b"".join(texts[start:end])), "ids": ids[start:end], "kind": kind}
        yield segment if labels is None else segment | {"learned": labels[start] != IGNORED}


def explanation(vocabulary: Vocabulary, text: str) -> Json:
    """Return the pieces after each stage that changes them, and what the model does with each word."""
    pipeline = vocabulary.pipeline.splitter
    steps, stages = pipeline.steps, [{"stage": "input", "pieces": [readable(text)]}]
    count, first = len(pipeline.normalizer), next(iter(steps), None)
    start = int(isinstance(first, FindTokens))  # the normalizer comes after the search for raw tokens
    pieces = [Piece(text, lead=1)]
    for name, end in (("added tokens", start), ("normalizer", start + count), ("pre-tokenizer", len(steps))):
        pieces = run_steps(steps[:end], Piece(text, lead=1))
        is_spelled = pipeline.is_byte_level and end == len(steps)
        shown = [
            readable(unspell(piece.text) if is_spelled and piece.token_id is None else piece.text) for piece in pieces
        ]
        if shown != stages[-1]["pieces"]:
            stages.append({"stage": name, "pieces": shown})
    words = dict.fromkeys(piece.text for piece in pieces if piece.token_id is None)
    return {"stages": stages, "words": [_word(vocabulary, word) for word in words]}


def _word(vocabulary: Vocabulary, word: str) -> Json:
    pipeline, model = vocabulary.pipeline, vocabulary.pipeline.model
    ids = [id_ for id_, _, _ in model.tokenize(word)]
    described: Json = {
        "word": readable(unspell(word) if pipeline.is_byte_level else word),
        "tokens": vocabulary.entries(ids),
    }
    if isinstance(model, Bpe | FastBpe):
        described["merges"] = [
            {
                "rank": rank,
                "left": vocabulary.text_of(left),
                "right": vocabulary.text_of(right),
                "result": vocabulary.text_of(result),
            }
            for rank, left, right, result in model.merges_applied(word)
        ]
    if isinstance(model, Unigram):
        described["scores"] = [model.unk_score if id_ == model.unk_id else model.scores[id_] for id_ in ids]
    return described
