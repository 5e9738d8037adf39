"""Whether two tokenizers give the same ids, and the smallest text on which they do not."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from tokcli.core.background import Background
from tokcli.core.errors import quote
from tokcli.engine.encoder import Encoder, EncoderPlan, UnencodableError
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.models.unigram import Unigram
from tokcli.engine.pipeline.charsmap import Charsmap, LongestKeys, graphemes
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.text.byte_alphabet import to_bytes, to_text
from tokcli.engine.text.sample_strings import sample_strings
from tokcli.formats.gguf_splits import NAMES as CONTROL_NAMES

_Row = list[int] | None  # None where the text cannot be encoded

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_FLOAT32_STEP = 2**-23
_SAMPLE = 5000
_ENOUGH = 200  # differences to look at, of which the shortest is shown


class _Difference(NamedTuple):
    """A text to which two tokenizers give different ids."""

    text: str
    rows: tuple[_Row, _Row]


class Comparison:
    """SentencePiece and HF run one vocabulary differently in three ways, which are kept apart from real differences."""

    def __init__(self, first: Pipeline, second: Pipeline) -> None:
        if first.definition.segmenter and first.definition.segmenter == second.definition.segmenter:
            first, second = _without_segmenter(first), _without_segmenter(second)  # it would take a minute
        self._pipelines = first, second
        plans = list(map(EncoderPlan, self._pipelines))
        self._encoders = [plan.new_encoder() for plan in plans]
        self._is_compiled = all(plan.is_compiled for plan in plans)
        self._crosses_libraries = first.definition.dialect != second.definition.dialect
        dialects = [pipeline.definition.dialect for pipeline in self._pipelines]
        are_text = any(dialect and not dialect.finds_special_tokens for dialect in dialects)
        specials = {t.content for p in self._pipelines for t in p.added.values() if t.special and are_text}
        spellings = sorted(specials, key=len, reverse=True)
        self._spelled = re.compile("|".join((*map(re.escape, spellings), _BYTE_TOKEN.pattern)))
        found = [{token.content for token in pipeline.added.values()} for pipeline in self._pipelines]
        promoted = sorted((found[1] - found[0]) & CONTROL_NAMES, key=len, reverse=True)
        self._promoted = re.compile("|".join(map(re.escape, promoted))) if promoted else None
        steps = (step for pipeline in self._pipelines for step in pipeline.steps)
        self._has_charsmap = any(isinstance(step, Charsmap | LongestKeys) for step in steps)
        self.texts = self.excused = 0  # all that were compared, and those on which only the libraries differ
        self._different: list[str] = []
        self.library_examples: dict[str, str] = {}  # the shortest text, by the kind of difference

    def check_built_in(self) -> None:
        """Compare on every token's own text too. BPE models that build each token alike agree on all words."""
        first = self._pipelines[0]
        ids, second = sorted(first.tokens), self._pipelines[1]
        if not self._is_compiled and _have_same_tables(first, second):  # in Python, all would take long
            ids = ids[:: len(ids) // _SAMPLE + 1]
        own = (data.decode(errors="ignore") for data in first.token_bytes(ids).values())
        texts = [*sample_strings(token.content for token in first.added.values()), *own]
        for documents in Documents.batches(map(to_bytes, texts), 1 << (16 if self._is_compiled else 12)):
            self.check(documents)

    def check(self, documents: Documents) -> None:
        self.texts += documents.size
        if len(self._different) >= _ENOUGH:
            return
        try:
            with Background(2) as beside:
                later = beside.submit(self._encoders[1].encode, documents)
                first, second = self._encoders[0].encode(documents).rows, later.result().rows
            if first == second:
                return
            suspects = map(list.__ne__, first.lists(), second.lists())
            texts = [text for text, differs in zip(documents.texts(), suspects, strict=True) if differs]
        except UnencodableError:
            texts = list(documents.texts())
        for text in map(to_text, texts):
            if len(self._different) >= _ENOUGH:
                break
            if (kind := self._kind(text)) == "real":
                self._different.append(text)
            elif kind:
                self.excused += 1
                self.library_examples[kind] = min(self.library_examples.get(kind, text), text, key=len)

    def smallest_difference(self) -> _Difference | None:
        if not self._different:
            return None
        shortest = sorted(self._different, key=len)[:5]
        text = min((shrunk(text, lambda text: self._kind(text) == "real") for text in shortest), key=len)
        return _Difference(text, self._rows(text))

    def library_differences(self) -> Iterator[tuple[str, str]]:
        for kind, text in self.library_examples.items():
            yield kind, shrunk(text, lambda text, kind=kind: self._kind(text) == kind)  # type: ignore[misc]

    def _rows(self, text: str) -> tuple[_Row, _Row]:
        first, second = (encode_or_none(encoder, text) for encoder in self._encoders)
        return first, second

    def _kind(self, text: str) -> str | None:
        """A difference is the libraries' only if the text agrees once what they disagree about is taken out."""
        first, second = self._rows(text)
        if first == second:
            return None
        if self._promoted and len(parts := self._promoted.split(text)) > 1:
            is_real = any(self._kind(part) == "real" for part in parts)
            return "real" if is_real else "ordinary tokens that llama.cpp takes for control tokens by their names"
        if not self._crosses_libraries:
            return "real"
        if self._is_tie(first, second):
            return "ties between splits, whose scores SentencePiece sums in 32 bits"
        if len(parts := self._spelled.split(text)) > 1:
            is_real = any(self._kind(part) == "real" for part in parts)
            return "real" if is_real else "special tokens that the text spells, which only HF finds"
        bare = "".join(text[start] for start, _ in graphemes(text))
        if self._has_charsmap and bare != text and self._kind(bare) != "real":
            return "combining characters, which the two normalize differently"
        return "real"

    def _is_tie(self, *rows: _Row) -> bool:
        model = self._pipelines[0].model
        first, second = rows
        if not isinstance(model, Unigram) or first is None or second is None or max((*first, *second)) >= model.size:
            return False
        spelled = ["".join(model.entries[id_] for id_ in row) for row in (first, second)]
        totals = [sum(model.scores[id_] for id_ in row) for row in (first, second)]
        rounding = _FLOAT32_STEP * min(abs(totals[0]), 1e5) * max(len(first), len(second))
        return spelled[0] == spelled[1] and abs(totals[0] - totals[1]) <= rounding


def vocabulary_difference(first: Pipeline, second: Pipeline) -> str | None:
    """An id that the first leaves out may be filled in the second."""
    for id_ in sorted(first.tokens) if first.tokens != second.tokens else ():
        token, other = first.tokens[id_], second.tokens.get(id_)
        if token != other:
            moved = second.token_to_id(token)
            return f"{quote(token)} has the id {id_}, and would " + ("be lost" if moved is None else f"get {moved}")
    if second.vocab_size > first.vocab_size:
        return f"there would be a new token {quote(second.tokens.get(second.vocab_size - 1))}"
    return None


def _have_same_tables(first: Pipeline, second: Pipeline) -> bool:
    tables = [(pipeline.components, getattr(pipeline.model, "merges", None)) for pipeline in (first, second)]
    return tables[0] == tables[1]


def _without_segmenter(pipeline: Pipeline) -> Pipeline:
    definition = pipeline.definition
    splitter = definition.components.get("pre_tokenizer") or {"type": "WhitespaceSplit"}
    return Pipeline(replace(definition, segmenter=None, components=definition.components | {"pre_tokenizer": splitter}))


def encode_or_none(encoder: Encoder, text: str) -> _Row:
    try:
        return encoder.encode_text(to_bytes(text))[0]
    except UnencodableError:
        return None


def shrunk(text: str, holds: Callable[[str], bool]) -> str:
    """Take out ever smaller stretches, as long as what is left still shows it."""
    size = len(text)
    while size := size // 2 if size > 1 else 0:
        at = 0
        while at < len(text):
            shorter = text[:at] + text[at + size :]
            text, at = (shorter, at) if holds(shorter) else (text, at + size)
    return text


def spelled_row(pipeline: Pipeline, row: Iterable[int] | None) -> str:
    return (
        "an error"
        if row is None
        else " ".join(f"{id_} {quote(pipeline.tokens.get(id_), 24)}" for id_ in row) or "nothing"
    )
