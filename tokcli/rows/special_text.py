"""Text that spells a special token. In training data it stays text, unless the user says that the token is meant."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from itertools import groupby, islice
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from tokcli.core.errors import TokcliError, UsageError, flag, logging_warnings, quote, stop
from tokcli.corpus.blocks import Block, ParsedBlock, blocks_in
from tokcli.corpus.losses import Location
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source
from tokcli.engine.encoder import Encoded, Encoder, EncoderPlan
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.models.bpe import Dropout
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.text.byte_alphabet import to_text

if TYPE_CHECKING:
    from tokcli.engine.aligner import Aligner, AlignerPlan

# This stands before each token that a --template spells. Unicode keeps these characters for a program's own use.
MARK = "\ufdd0\ufdd1"

_SAMPLE_SIZE, _LATER_SAMPLE_SIZE = 1 << 20, 1 << 16  # bytes, of the first input and of each other
_MOST_FILES, _MOST_REMOTE_FILES = 256, 4  # that are opened for one sample, and inputs that are sampled


def special_tokens(pipeline: Pipeline) -> frozenset[str]:
    return frozenset(token.content for token in pipeline.splitter.added.values() if token.special)


def allowed_tokens(pipelines: Iterable[Pipeline], allow_special: Collection[str]) -> frozenset[str]:
    """Return the tokens that `--allow-special` names."""
    known = frozenset[str]().union(*map(special_tokens, pipelines))
    for token in sorted(set(allow_special) - {"all", *known}):
        raise UsageError(f"{quote(token)} is not a special token of this tokenizer; check {flag('--allow-special')}")
    return known if "all" in allow_special else frozenset(allow_special)


def finding_only(pipeline: Pipeline, allowed: frozenset[str]) -> Pipeline:
    """Return the pipeline in which text becomes no special token but those allowed."""
    own = special_tokens(pipeline)
    if own <= allowed and pipeline.finds_special_tokens:
        return pipeline
    return Pipeline(pipeline.definition, literal_special=True, allowed=own & allowed or None)


def text_only_tokens(pipeline: Pipeline) -> frozenset[str]:
    """Return the special tokens that this pipeline leaves as text."""
    return frozenset() if pipeline.finds_special_tokens else special_tokens(pipeline) - (pipeline.allowed or set())


def spelled_in(templates: Collection[str], pipeline: Pipeline) -> frozenset[str]:
    """Return the tokens that a `--template` spells, and that would stay text unless they were marked."""
    return frozenset(token for token in text_only_tokens(pipeline) if any(token in one for one in templates))


def with_marks(options: ReadOptions, tokens: Collection[str]) -> ReadOptions:
    """Mark where the template spells these tokens, so that they can be told from what a field spells."""
    if not (options.template and tokens):
        return options
    return replace(options, template=re.sub(_any_of(tokens), lambda match: MARK + match[0], options.template))


def without_marks(documents: Documents) -> Documents:
    return Documents.of([text.replace(MARK.encode(), b"") for text in documents.texts()])


class MarkedPlan:
    """The tables for documents in which some tokens are marked as meant."""

    def __init__(self, pipeline: Pipeline, tokens: frozenset[str], *, for_dropout: bool) -> None:
        self._pipeline, self._for_dropout = pipeline, for_dropout
        self._allowed = pipeline.allowed or frozenset()
        self.finding = EncoderPlan(finding_only(pipeline, self._allowed | tokens), for_dropout=for_dropout)
        self.unmarked = re.compile(f"(?<!{MARK})(?:{_any_of(tokens)})".encode())

    @cached_property
    def by_places(self) -> "AlignerPlan":
        from tokcli.engine.aligner import AlignerPlan

        pipeline = Pipeline(self._pipeline.definition, literal_special=True, allowed=self._allowed)
        return AlignerPlan(EncoderPlan(pipeline, for_dropout=self._for_dropout), trims=False)


class MarkedEncoder(Encoder):
    """Makes tokens of the marked spellings alone. Only a document that has an unmarked one too needs offsets."""

    def __init__(self, plan: MarkedPlan, dropout: Dropout | None) -> None:
        self._plan, self._dropout, self._finding = plan, dropout, plan.finding.new_encoder(dropout)

    def encode(self, documents: Documents, first_number: int = 0) -> Encoded:
        parts = []
        for has_unmarked, run in groupby(documents.texts(), lambda text: bool(self._plan.unmarked.search(text))):
            texts, number = list(run), first_number
            first_number += len(texts)
            if not has_unmarked:
                parts.append(self._finding.encode(without_marks(Documents.of(texts)), number))
                continue
            for at, text in enumerate(texts, number):
                parts.append(self._aligner.align(without_marks(Documents.of([text])), at, _marked_places(text)).encoded)
        return Encoded.joined(parts)

    @cached_property
    def _aligner(self) -> "Aligner":
        return self._plan.by_places.new_aligner(self._dropout)


def _marked_places(data: bytes) -> list[int]:
    """Return where the marks are, in characters of the text without them."""
    return [match.start() - len(MARK) * count for count, match in enumerate(re.finditer(MARK, to_text(data)))]


def _any_of(tokens: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def check_inputs(sources: Sequence[Source], options: ReadOptions, tokens: Collection[str]) -> None:
    """Read the start of each input, and stop if it shows that any of these tokens is meant as a token."""
    most = _MOST_REMOTE_FILES if any(source.is_remote for source in sources[:_MOST_FILES]) else _MOST_FILES
    reader, size = Reader(options.in_blocks_of(_LATER_SAMPLE_SIZE), _last_space), _SAMPLE_SIZE
    for _, run in islice(groupby(sources, attrgetter("input")), most if tokens else 0):
        sample: list[ParsedBlock] = []
        files = (source for source in islice(run, most) if source.is_repeatable)
        # What is wrong with an input is said when the job comes to it.
        with suppress(TokcliError), logging_warnings(is_shown=False):
            sample += _first(blocks_in(place for source in files for place in reader.places([source])), size)
        _judge(sample, tokens)
        size = _LATER_SAMPLE_SIZE


def checked_stream(blocks: Iterable[Block], tokens: Collection[str], *, is_live: bool) -> Iterator[Block]:
    """Check what can be read only once. Unless it `is_live`, no block goes on before the verdict."""
    sample, remaining = [], iter(blocks)
    for block in _first(remaining, _SAMPLE_SIZE):
        sample.append(block)
        yield from [block] * is_live
    _judge(sample, tokens)
    yield from () if is_live else sample
    yield from remaining


def _last_space(data: bytes, errors: str = "") -> int:
    return max(data.rfind(b"\n"), data.rfind(b" ")) + 1


def _first(blocks: Iterator[Block], size: int) -> Iterator[ParsedBlock]:
    while size > 0 and (block := next(blocks, None)):
        yield (parsed := block.parse())
        size -= len(parsed.documents.data) + parsed.documents.size


class _Document(NamedTuple):
    """A document of a sample, as far as the sample reaches."""

    text: str
    place: Location


def _judge(sample: Sequence[ParsedBlock], tokens: Collection[str]) -> None:
    data = b"".join(block.documents.data for block in sample)
    has = cache(data.__contains__)  # Tokens start alike, so a few searches rule out hundreds of them.
    if not (present := [token for token in tokens if has(token.encode()[:2]) and has(token.encode())]):
        return
    spelled, documents = re.compile(f"(?<!{MARK})(?:{_any_of(present)})"), _documents(sample)
    found = [(document, match[0]) for document in documents if (match := spelled.search(document.text))]
    alone = ((one, line) for one, _ in found for line in map(str.strip, one.text.split("\n")) if line in present)
    if first := next(alone, None):
        evidence = "stands alone on a line"
    elif len(documents) > 1 and 2 * len(found) > len(documents):
        first, evidence = found[0], f"or its like is in {len(found):,} of the first {len(documents):,} documents"
    elif len(documents) == len(found) == 1 and (token := _parting(documents[0].text, spelled)):
        first, evidence = (documents[0], token), "seems to part the text"
    else:
        return
    stop(
        f"{first[0].place}: the special token {quote(first[1])} {evidence}; add {flag('--allow-special')} "
        f"{quote(first[1])} (or all) if it is meant as the token, or {flag('--literal-special', True)} if it is text"
    )


def _documents(sample: Iterable[ParsedBlock]) -> list[_Document]:
    documents, size = list[_Document](), 0
    for block in sample:
        for at, data in enumerate(block.documents.texts()):
            text, size = to_text(data[: max(_SAMPLE_SIZE - size, 0)]), size + len(data) + 1
            if block.documents.resumes and documents:
                documents[-1] = documents[-1]._replace(text=documents[-1].text + text)
            elif text.strip():
                documents.append(_Document(text, block.locate(at)))
    return documents


def _parting(text: str, spelled: re.Pattern[str]) -> str | None:
    """A lone document is always most of the documents. There a token has to start it, end it, or come again."""
    matches = list(spelled.finditer(text := text.strip()))
    outermost = [match[0] for match in (matches[0], matches[-1]) if match.start() == 0 or match.end() == len(text)]
    token, count = Counter(match[0] for match in matches).most_common(1)[0]
    return outermost[0] if outermost else token if count > 1 else None
