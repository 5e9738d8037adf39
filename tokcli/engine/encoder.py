"""Documents to ids, and the template that a caller may put around each."""

from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from tokcli.core.errors import InputError, UsageError, flag, plural, require_range, warn
from tokcli.engine.kernels.backend import is_native, native
from tokcli.engine.kernels.blocks import Documents, unpack
from tokcli.engine.kernels.lowering import lower_for_bytes, lower_model, lower_phases, lower_steps
from tokcli.engine.kernels.rows import MAX_LENGTH, Rows, RowTemplate
from tokcli.engine.models.bpe import Bpe, Dropout
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.stages import Stages, VocabSplit, divide, with_vocab_split
from tokcli.engine.text.byte_alphabet import to_bytes, to_text

_MAX_CACHED_WORDS = 200_000


class Encoded(NamedTuple):
    """The ids of some documents, with counts of what a job may have to warn about."""

    rows: Rows
    special_tokens: int  # spelled out in the text
    dropped: int  # characters that the model had no token for

    @classmethod
    def joined(cls, parts: Sequence["Encoded"]) -> "Encoded":
        if len(parts) == 1:
            return parts[0]
        rows, *counts = zip(*parts, strict=True)
        return cls(Rows.joined(rows), *map(sum, counts))


class UnencodableError(InputError):
    """A document cannot be encoded, as when a word needs an unknown token that the model lacks."""

    def __init__(self, message: str, document: int = 0) -> None:
        super().__init__(message)
        self.document = document


def warn_of_dropped(count: int) -> None:
    warn(
        f"{plural(count, 'character')} dropped, as in HF: the vocabulary has no token for them and no unknown "
        "token; use a tokenizer that covers this text"
    )


def dropout_for(pipeline: Pipeline, probability: float | None, seed: int) -> Dropout | None:
    """None for the probability means the one that the tokenizer saved."""
    pipeline = pipeline.splitter
    if probability is None:
        probability = pipeline.model.dropout if isinstance(pipeline.model, Bpe) else 0.0
    require_range("the seed", seed, -(1 << 63), (1 << 64) - 1)
    if not 0 <= probability <= 1:
        raise UsageError(f"dropout cannot be {probability}; give a probability from 0 to 1")
    if probability and not isinstance(pipeline.model, Bpe):
        raise UsageError("dropout needs a BPE model from tokenizer.json; leave it out for this tokenizer")
    dropout = Dropout(probability, int(seed or 0))
    return dropout if dropout.threshold else None


class EncoderPlan:
    """The tables that threads share. Each thread then needs an encoder of its own."""

    def __init__(self, pipeline: Pipeline, *, for_dropout: bool = False) -> None:
        self.before_cache: list[native.Stage] | None
        self.after_cache: list[native.Stage] | None
        self.dictionary = pipeline if pipeline.base else None
        self.pipeline = pipeline = pipeline.splitter
        self._model_to_split_by = None if for_dropout else pipeline.model
        may_split = is_native() and not for_dropout
        finer = with_vocab_split(pipeline.steps, pipeline.model) if may_split else None
        self._phases = lower_phases(pipeline.steps, pipeline.model) if may_split and not finer else None
        self._cached_model: native.Model | None
        if self._phases:
            self.before_cache, self.after_cache, self._cached_model = self._phases.before_cache, [], self._phases.early
        elif finer and isinstance(split := finer.before_cache[-1], VocabSplit) and split.is_spelled:
            self.before_cache, self.after_cache = lower_steps(finer.before_cache), []
            self._cached_model = lower_for_bytes(split.model)
        else:
            compiled = finer or self.stages
            self.before_cache, self.after_cache = lower_steps(compiled.before_cache), lower_steps(compiled.after_cache)
            self._cached_model = self.model
        self.forget_words()

    @cached_property
    def model(self) -> "native.Model | None":
        return lower_model(self.pipeline.model)

    @cached_property
    def stages(self) -> Stages:
        """These are the stages that Python runs. The kernels may split words finer, which pays only there."""
        return divide(self.pipeline.steps, self._model_to_split_by)

    @property
    def is_compiled(self) -> bool:
        return self.before_cache is not None and self.after_cache is not None and self._cached_model is not None

    @property
    def has_phases(self) -> bool:
        """A superword tokenizer takes its words' ids from the cache, and then merges across them."""
        return self._phases is not None

    def forget_words(self) -> None:
        """Start an empty word cache. The old one's memory is freed with the last encoder that uses it."""
        self._cache = native.SharedCache() if self._cached_model else None

    def new_encoder(self, dropout: Dropout | None = None) -> "Encoder":
        encoder: Encoder
        if self.before_cache is None or self.after_cache is None or self._cached_model is None or self._cache is None:
            encoder = PythonEncoder(self, dropout)
        else:
            kernel = native.Encoder(self.before_cache, self.after_cache, self._cached_model, self._cache)
            if self._phases:
                kernel.set_late_merges(self._phases.late)
            encoder = NativeEncoder(self, kernel, dropout)
        return _DictionaryEncoder(encoder, Renumbering(self.dictionary)) if self.dictionary else encoder


class Encoder(ABC):
    """Turns documents into ids. It serves one thread."""

    @abstractmethod
    def encode(self, documents: Documents, first_number: int = 0) -> Encoded:
        """`first_number` counts the documents before these, which dropout is seeded by."""

    def encode_text(self, data: bytes) -> tuple[list[int], int]:
        """Return the ids of one document, and the number of dropped characters."""
        encoded = self.encode(Documents.of([data]))
        return encoded.rows.lists()[0], encoded.dropped


class PythonEncoder(Encoder):
    """The definition. It still hands words to a compiled model where there is one."""

    def __init__(self, plan: EncoderPlan, dropout: Dropout | None) -> None:
        self._pipeline = plan.pipeline
        self._stages = plan.stages
        self._dropout = dropout and dropout.copy()
        self._cache: dict[str, tuple[list[int], int]] = {}
        self._word_encoder = (
            native.Encoder([], [], plan.model, native.SharedCache()) if plan.model and not dropout else None
        )

    def encode(self, documents: Documents, first_number: int = 0) -> Encoded:
        ids, ends = array("I"), array("I")
        special_tokens = dropped = 0
        for data in documents.texts():
            if self._dropout and not documents.resumes:
                self._dropout.begin_document(first_number + len(ends))
            try:
                for word in self._stages.words(to_text(data), resumes=documents.resumes):
                    if word.token_id is not None:
                        ids.append(word.token_id)
                        special_tokens += word.token_id in self._pipeline.special_ids
                        continue
                    word_ids, lost = self._cache.get(word.text) or self._encode_word(word.text)
                    ids.fromlist(word_ids)
                    dropped += lost
            except InputError as error:
                raise UnencodableError(str(error), len(ends)) from None
            ends.append(len(ids))
        return Encoded(Rows(ids.tobytes(), ends.tobytes()), special_tokens, dropped)

    def _encode_word(self, word: str) -> tuple[list[int], int]:
        results = [self._run_model(piece) for piece in self._stages.refine(word)]
        result = [id_ for ids, _ in results for id_ in ids], sum(dropped for _, dropped in results)
        if len(self._cache) >= _MAX_CACHED_WORDS:
            self._cache.clear()
        if not self._dropout and len(word) < 100:
            self._cache[word] = result
        return result

    def _run_model(self, word: str) -> tuple[list[int], int]:
        model = self._pipeline.model
        if self._word_encoder:
            try:
                return self._word_encoder.encode_text(to_bytes(word))
            except native.UnencodableError:
                pass  # the Python model says what is wrong
        tokens = model.tokenize(word, self._dropout) if isinstance(model, Bpe) else model.tokenize(word)
        return [token[0] for token in tokens], model.count_dropped(word)


class NativeEncoder(Encoder):
    """The encoder that runs in the kernels."""

    def __init__(self, plan: EncoderPlan, encoder: "native.Encoder", dropout: Dropout | None) -> None:
        self._plan = plan
        self._encoder = encoder
        self._dropout = dropout
        if dropout:
            encoder.set_dropout(dropout.threshold, dropout.seed)

    def encode(self, documents: Documents, first_number: int = 0) -> Encoded:
        try:
            ids, ends, special_tokens, dropped = self._encoder.encode(*documents[:4], first_number)
        except native.UnencodableError:
            return PythonEncoder(self._plan, self._dropout).encode(documents)  # it says which word, and where
        except OverflowError as error:
            raise UnencodableError(f"cannot encode {error}; split it into smaller documents") from None
        return Encoded(Rows(ids, ends), special_tokens, dropped)

    def encode_text(self, data: bytes) -> tuple[list[int], int]:
        try:
            return self._encoder.encode_text(data)
        except (native.UnencodableError, OverflowError):
            return super().encode_text(data)


class _DictionaryEncoder(Encoder):
    """Wraps an encoder, and changes its ids to a dictionary's."""

    def __init__(self, encoder: Encoder, renumbering: "Renumbering") -> None:
        self._encoder, self._renumbering = encoder, renumbering

    def encode(self, documents: Documents, first_number: int = 0) -> Encoded:
        return self._renumbering.apply(self._encoder.encode(documents, first_number))


class Renumbering:
    """Changes a base tokenizer's ids to a dictionary's. It equals `Pipeline.renumbered` on each id."""

    def __init__(self, dictionary: Pipeline) -> None:
        import numpy as np

        self._dictionary = dictionary
        self._unknown = dictionary.vocab_size if dictionary.model.unk_id is None else dictionary.model.unk_id
        self._table = np.full(dictionary.splitter.vocab_size, self._unknown, np.uint32)
        renumbering = dictionary.definition.renumbering
        self._table[list(renumbering)] = list(renumbering.values())

    def apply(self, encoded: Encoded) -> Encoded:
        import numpy as np

        base_ids = np.frombuffer(encoded.rows.ids, np.uint32)
        ids = self._table[base_ids]
        unknown = (ids == self._unknown).nonzero()[0]
        try:
            if len(unknown):
                self._dictionary.renumbered(int(base_ids[unknown[0]]))  # it refuses if there is no unknown token
        except InputError as error:
            raise UnencodableError(str(error), bisect_right(unpack(encoded.rows.ends), unknown[0])) from None
        return encoded._replace(rows=Rows(ids.tobytes(), encoded.rows.ends))


def row_template(
    pipeline: Pipeline, *, add_special: bool, bos: bool, eos: bool, max_length: int | None, pad_id: int | None = None
) -> RowTemplate:
    """With `bos` or `eos`, each document has one: the post-processor's, the text's own, or a new one."""
    require_range(flag("--max-length"), max_length, 1, MAX_LENGTH)
    before, after = pipeline.template.around(add_special)
    bos_id = pipeline.required_role("bos", flag("--bos", True)) if bos else None
    eos_id = pipeline.required_role("eos", flag("--eos", True)) if eos else None
    before = before[before[:1] == [bos_id] :]
    after = after[: len(after) - (after[-1:] == [eos_id])]
    bos_id, eos_id = None if bos_id in before else bos_id, None if eos_id in after else eos_id
    template = RowTemplate(before, after, bos_id, eos_id, pad_id, max_length)
    inserted = len(template.head) + len(template.tail)
    if max_length is not None and max_length < max(inserted, 1):
        raise UsageError(f"{flag('--max-length', max_length)} leaves no room for text; give {inserted + 1} or more")
    return template
