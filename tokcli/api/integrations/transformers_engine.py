"""Our engine, built from a transformers tokenizer's backend, and kept in step with it when that is changed."""

import re
import threading
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import orjson
import tokenizers

from tokcli.api.arranged import Layouts, Padding
from tokcli.api.decoding import TextDecoder
from tokcli.core.errors import TokcliError, TokenizerError, logging_warnings
from tokcli.engine.kernels.rows import MAX_LENGTH
from tokcli.engine.kernels.windows import SIDES, Truncation
from tokcli.engine.models.bpe import Bpe
from tokcli.engine.models.unigram import Unigram
from tokcli.engine.pipeline.charsmap import Charsmap
from tokcli.engine.pipeline.decode_stream import TokenwiseStream
from tokcli.engine.pipeline.definition import Definition
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.post_processors import Template
from tokcli.engine.pipeline.spec import Spec
from tokcli.formats.tokenizer_json import read_tokenizer_json
from tokcli.rows.strings import TextEncoder

_MODEL_SETTINGS = (
    "unk_token continuing_subword_prefix end_of_word_suffix fuse_unk byte_fallback ignore_merges "
    "max_input_chars_per_word nbest_size"
)
# Copies of a tokenizer share an engine, as those in vLLM's pool and in a forked worker do.
_engines: "WeakValueDictionary[object, Engine]" = WeakValueDictionary()

# For each key of the result that a flag can ask for, this is the column's name in an encoding.
_OPTIONAL = {
    "token_type_ids": "type_ids",
    "attention_mask": "attention_mask",
    "special_tokens_mask": "special_tokens_mask",
}


class Engine:
    """Runs one state of a backend, less its post-processor. It raises TokenizerError if it cannot be exact."""

    def __init__(self, json: str, model: Any, added: dict[int, str], added_inputs: dict[int, str]) -> None:
        self._json, self._model, self._added_inputs = json, model, added_inputs
        with logging_warnings(is_shown=False):
            definition = _with_exact_scores(read_tokenizer_json(json.encode()))
        self.pipeline = pipeline = Pipeline(definition)
        self._encoder = TextEncoder(pipeline)
        if added != {id_: token.content for id_, token in pipeline.added.items()}:
            raise TokenizerError("its added tokens have ids that a tokenizer.json cannot hold")
        if not self._encoder.plan.is_compiled:
            raise TokenizerError("tokcli would run it in Python, which is slower")
        self.is_bpe = isinstance(pipeline.model, Bpe)
        # The tokens of these ids are spelled as the text that they stand for.
        self._respelled = {*added, pipeline.model.unk_id}
        self._lock = threading.Lock()

    @classmethod
    def of(cls, backend: Any) -> "Engine":
        # The truncation and padding of the latest call come before the added tokens, and are left out.
        json = '{"added_tokens":' + backend.to_str().partition('"added_tokens":')[2]
        added = {id_: token.content for id_, token in backend.get_added_tokens_decoder().items()}
        # In tokenizers, an added token goes through the decoder like any other.
        inputs = {id_: backend.id_to_token(id_) for id_ in sorted(added)}
        key = json, *inputs.values()
        return _engines.get(key) or _engines.setdefault(key, cls(json, backend.model, added, inputs))

    def encoder(self, splits_special: bool) -> TextEncoder:
        return self._splitting_encoder if splits_special else self._encoder

    def plain_tokens(self, ids: list[int]) -> list[str] | None:
        return list(map(self.pipeline.model.tokens.__getitem__, ids)) if self._respelled.isdisjoint(ids) else None

    @cached_property
    def decoder(self) -> TextDecoder | None:
        """There is none if a special token is decoded under another spelling, since tokenizers then keeps it."""
        pipeline, inputs = self.pipeline, self._added_inputs
        if any(inputs[id_] != pipeline.added[id_].content for id_ in pipeline.special_ids):
            return None
        return TextDecoder(pipeline, pipeline.model.tokens | inputs)

    @cached_property
    def inner_texts(self) -> dict[int, str] | None:
        """There are none if the text of an id depends on its neighbours."""
        is_tokenwise = self.decoder and isinstance(self.decoder.stream(False), TokenwiseStream)
        return _InnerTexts(self.pipeline) if is_tokenwise else None

    @cached_property
    def slipping_characters(self) -> re.Pattern[str] | None:
        """This finds the characters after which the offsets of tokenizers may slip, where ours do not."""
        model = self.pipeline.model
        if (
            isinstance(model, Bpe)
            and model.byte_fallback
            and (model.prefix or model.suffix or None in model.byte_ids())
        ):
            return re.compile("(?s:.)")
        charsmaps = [step for step in self.pipeline.steps if isinstance(step, Charsmap)]
        if charsmaps and self.pipeline.normalizer[0] is not charsmaps[-1]:
            deletes = r"[^ -~\n]"  # An earlier step may make a character that the map deletes.
        else:
            deletes = re.escape("".join(char for step in charsmaps for char in step.changes if not step.rewrite(char)))
            deletes = deletes and f"[{deletes}]"
        return re.compile(deletes) if deletes else None

    def encode_as_original(
        self, inputs: list[Any], post_processor: bytes | None, settings: "CallSettings"
    ) -> list[Any]:
        """Encode with tokenizers itself, in a private backend, since the user's may have changed since the call."""
        with self._lock:
            backend = self._original
            skeleton = b'{"model":{"type":"WordLevel","vocab":{},"unk_token":""},"post_processor":%s}'
            backend.post_processor = tokenizers.Tokenizer.from_buffer(
                skeleton % (post_processor or b"null")
            ).post_processor
            settings.apply_to(backend)
            options = {"add_special_tokens": settings.adds_special, "is_pretokenized": settings.is_split_into_words}
            return backend.encode_batch(inputs, **options)  # type: ignore[no-any-return]

    @cached_property
    def _original(self) -> Any:
        return with_model_of(tokenizers.Tokenizer.from_str(self._json), self._model)

    @cached_property
    def _splitting_encoder(self) -> TextEncoder:
        pipeline = Pipeline(self.pipeline.definition, literal_special=True)
        pipeline.model = self.pipeline.model  # In tokenizers, the model may still make a special token of the text.
        return TextEncoder(pipeline)


class _InnerTexts(dict[int, str]):
    """The text that each id adds after other text. It is empty for an added token and for part of a character."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def __missing__(self, id_: int) -> str:
        token = None if id_ in self._pipeline.added else self._pipeline.model.tokens.get(id_)
        if token is None:
            return ""
        text = self._pipeline.decoder.spell(token, False, False).decode(errors="replace")
        return self.setdefault(id_, "" if "\ufffd" in text else text)


class CallSettings(NamedTuple):
    """The truncation, the padding and the other settings that one call runs with."""

    truncation: Truncation | None
    padding: Padding | None
    splits_special: bool
    adds_special: bool
    is_split_into_words: bool

    def apply_to(self, backend: Any) -> None:
        """Like transformers, set only what differs, since a backend that another thread is using cannot be changed."""
        if backend.encode_special_tokens != self.splits_special:
            backend.encode_special_tokens = self.splits_special
        cut, fill = self.truncation, self.padding
        truncation = cut and {
            "max_length": cut.max_length,
            "stride": cut.stride,
            "strategy": cut.strategy,
            "direction": cut.side,
        }
        if backend.truncation != truncation:
            backend.enable_truncation(**truncation) if truncation else backend.no_truncation()
        padding = fill and {
            "direction": fill.side,
            "pad_id": fill.id,
            "pad_type_id": fill.type_id,
            "pad_token": fill.token,
            "length": fill.length,
            "pad_to_multiple_of": fill.multiple if fill.multiple > 1 else None,
        }
        if backend.padding != padding:
            backend.enable_padding(**padding) if padding else backend.no_padding()


class Current(NamedTuple):
    """The engine and the layouts that match a backend as it is now."""

    engine: Engine
    layouts: Layouts
    post_processor: bytes | None
    around: list[tuple[list[int], list[int]]]  # These ids surround one text, without special tokens and with them.

    def ids(self, text: str, adds_special: bool, splits_special: bool) -> list[int] | None:
        """Return None where there is an error to word, or a loss to tell of."""
        pool = self.engine.encoder(splits_special).encoders
        try:
            ids, dropped = (encoder := pool.take()).encode_text(text.encode())
        except (UnicodeEncodeError, TokcliError):
            return None
        pool.give_back(encoder)
        before, after = self.around[adds_special]
        return None if dropped else before + ids + after


class Link:
    """Ties a backend to its engine. It is an attribute of the backend, which no pickle or copy of that holds."""

    def __init__(self) -> None:
        self.current: Current | None = None
        self.refusal: str | None = None  # This says why there is no engine.
        self.touches = 0  # This counts the times that the backend has been handed out.
        self.checked: object = None  # The backend has not changed while this still holds.
        self.latest_call: tuple[object, Any] = None, None  # This is what a plan depended on, and that plan.
        self._built: tuple[object, Engine | None] = None, None
        self._layouts: dict[bytes | None, Layouts] = {}

    def refresh(self, backend: Any) -> None:
        """Build the engine again if the backend has changed. If that cannot be done, `current` becomes None."""
        try:
            self.current = self._refreshed(backend)
        except Exception as error:  # tokenizers raises a bare Exception for a component that is written in Python.
            self.current, self.refusal = None, str(error)

    def _refreshed(self, backend: Any) -> Current | None:
        post_processor = _state_of(backend.post_processor)
        if post_processor not in self._layouts:
            spec = post_processor and Spec(orjson.loads(post_processor), "post_processor")
            self._layouts[post_processor] = Layouts(Template.read(spec) if spec else Template())
        layouts, model = self._layouts[post_processor], backend.model
        if getattr(model, "dropout", None) or getattr(model, "alpha", None):
            raise TokenizerError("its model draws random numbers")
        # A model is too large to compare. Its size, some of its tokens and the way it splits them stand for it.
        size = backend.get_vocab_size(with_added_tokens=False)
        sample = [model.id_to_token(id_) or "" for id_ in range(size - 1, -1, -max(size // 16, 1))]
        state = (
            list(map(_state_of, (backend.normalizer, backend.pre_tokenizer, backend.decoder))),
            [token.__getstate__() for token in backend.get_added_tokens_decoder().values()],
            (type(model), size, sample, [getattr(model, name, None) for name in _MODEL_SETTINGS.split()]),
            isinstance(model, tokenizers.models.BPE) and [token.id for token in model.tokenize("".join(sample))],
            layouts.template.trims,
        )
        known, engine = self._built
        if state != known:
            try:
                engine = Engine.of(backend)
            except TokenizerError as error:
                engine, self.refusal = None, str(error)
            self._built = state, engine
        around = [layouts.template.around(adds_special) for adds_special in (False, True)]
        return Current(engine, layouts, post_processor, around) if engine else None


def link_of(backend: Any) -> Link | None:
    """There is none for what another package has put in a backend's place."""
    if type(backend) is not tokenizers.Tokenizer:
        return None
    return vars(backend).get("_tokcli") or vars(backend).setdefault("_tokcli", Link())  # type: ignore[no-any-return]


def with_model_of(backend: Any, model: Any) -> Any:
    """A copy of a backend has been through JSON, which changes the last bit of Unigram's scores, and so some ties."""
    if isinstance(model, tokenizers.models.Unigram):
        backend.model = model
    return backend


def _with_exact_scores(definition: Definition) -> Definition:
    """Read Unigram's scores as the backend holds them, and not as it would read them again."""
    model = definition.model
    if not isinstance(model, Unigram):
        return definition
    derived = model.vocab, list(map(float, model.decimals))
    exact = Unigram(model.entries, None, unk_id=model.unk_id, byte_fallback=model.byte_fallback, derived=derived)
    return replace(definition, model=exact)


def _state_of(component: Any) -> bytes | None:
    return None if component is None else bytes(component.__getstate__())


class CallPlan(NamedTuple):
    """What one call has to compute and return."""

    current: Current
    settings: CallSettings
    keys: list[str]
    columns: list[str]  # There is one for each key.
    has_offsets: bool
    has_lengths: bool
    has_overflow: bool
    tensor_kind: Any
    warns_of_length: bool


def plan_call(tokenizer: Any, options: dict[str, Any], current: Current) -> CallPlan | None:
    """`options` are those of `_encode_plus`, with its defaults. None leaves an odd value to transformers."""
    if not (settings := _settings(tokenizer, options, current)):
        return None
    wanted = {key: options[f"return_{key}"] for key in _OPTIONAL}
    for key in ("token_type_ids", "attention_mask"):
        wanted[key] = key in tokenizer.model_input_names if wanted[key] is None else wanted[key]
    keys = [key for key in _OPTIONAL if wanted[key]]
    return CallPlan(
        current,
        settings,
        ["input_ids", *keys],
        ["ids", *(_OPTIONAL[key] for key in keys)],
        has_offsets=bool(options["return_offsets_mapping"]),
        has_lengths=bool(options["return_length"]),
        has_overflow=bool(options["return_overflowing_tokens"]),
        tensor_kind=options["return_tensors"],
        warns_of_length=options["max_length"] is None and bool(options["verbose"]),
    )


def _settings(tokenizer: Any, options: dict[str, Any], current: Current) -> CallSettings | None:
    max_length, stride, multiple = options["max_length"], options["stride"], options["pad_to_multiple_of"]
    splits = (
        tokenizer.split_special_tokens if options["split_special_tokens"] is None else options["split_special_tokens"]
    )
    flags = splits, options["add_special_tokens"], options["is_split_into_words"]
    cutting, filling = options["truncation_strategy"].value, options["padding_strategy"].value
    side = options["padding_side"] or tokenizer.padding_side
    sizes = [size for size in (max_length, None if stride == 0 else stride, multiple) if size is not None]
    if (
        any(type(flag) is not bool for flag in flags)
        or not all(type(size) is int and 0 < size <= MAX_LENGTH for size in sizes)
        or not (side in SIDES and tokenizer.truncation_side in SIDES and type(stride) is int)
    ):
        return None
    truncation = padding = None
    if cutting != "do_not_truncate":
        # tokenizers checks the stride against the room for a single text, whatever the call holds.
        if max_length is None or stride >= max_length - (len(current.layouts.get(True, False).items[0]) - 1):
            return None
        truncation = Truncation(max_length, stride, cutting, tokenizer.truncation_side)
    if filling != "do_not_pad":
        length, token = max_length if filling == "max_length" else None, tokenizer.pad_token
        padding = Padding(length, multiple or 1, side, tokenizer.pad_token_id, token, tokenizer.pad_token_type_id)
    return CallSettings(truncation, padding, *flags)
