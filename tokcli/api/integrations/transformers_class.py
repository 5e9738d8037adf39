"""A transformers tokenizer on our engine.

The tokenizer keeps its backend, for saving, for changes and for whatever reads it. Only the methods that would encode
or decode with it are replaced: in a subclass for a stand-in, and in the library's base class under the switch. They
pass anything unusual on to transformers, so that its errors are its own too.
"""

import copy
import inspect
import os
import sys
import tempfile
from functools import cache, wraps
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

import transformers

from tokcli.api.integrations import switch
from tokcli.api.integrations.transformers_batch import Batch, RowEncodings
from tokcli.api.integrations.transformers_engine import CallPlan, CallSettings, Link, link_of, plan_call, with_model_of
from tokcli.api.tokenizer import Tokenizer
from tokcli.core.errors import TokcliError, UsageError, quote, warn
from tokcli.engine.encoder import warn_of_dropped

if not transformers.__version__.startswith(("4.57.", "5.")):
    raise UsageError(f"tokcli stands in for transformers 4.57 and 5, not {transformers.__version__}; install either")

_Fast: Any = transformers.PreTrainedTokenizerFast
_IS_VERSION_4 = transformers.__version__.startswith("4.")
_ENCODE = inspect.signature(_Fast._batch_encode_plus if _IS_VERSION_4 else _Fast._encode_plus)
_DEFAULTS = {name: one.default for name, one in _ENCODE.parameters.items() if one.default is not one.empty}
_PLAIN_OPTIONS = {*_DEFAULTS, "padding", "truncation"} - {"text_pair", "is_split_into_words"}
# These lie between a call and the engine. A model's class may have its own.
_ON_THE_WAY = (
    "_call_one encode_plus batch_encode_plus _encode_plus _batch_encode_plus _get_padding_truncation_strategies "
    "_convert_encoding set_truncation_and_padding"
)
_way_of = attrgetter(*(name for name in _ON_THE_WAY.split() if hasattr(_Fast, name)))
_SWITCH_MODE = getattr(_Fast, "_switch_to_input_mode", None)
# The engine does the work of these two, so a class that has its own cannot use it.
_work_of = attrgetter("_convert_encoding", "set_truncation_and_padding")
# These methods of the library neither change what the engine is built from, nor hand it out.
_READER_NAMES = (
    "__len__ vocab_size added_tokens_decoder num_special_tokens_to_add _convert_token_to_id_with_added_voc "
    "_convert_id_to_token convert_ids_to_tokens convert_tokens_to_string _decode _encode_plus _batch_encode_plus "
    "set_truncation_and_padding _encode_without_added_tokens"
)
_READERS = {f"{_Fast.__name__}.{name}" for name in _READER_NAMES.split()}
# These tokenizers are known to tell the link when they hand their backend out. Shallow copies share a backend.
_owners: WeakValueDictionary[int, Any] = WeakValueDictionary()


def stand_in_for(tokenizer: Any, options: dict[str, Any]) -> Any:
    if isinstance(tokenizer, str | os.PathLike):
        return _adopt(transformers.AutoTokenizer.from_pretrained(tokenizer, **options))
    if isinstance(tokenizer, Tokenizer):
        with tempfile.TemporaryDirectory() as directory:
            tokenizer.save(directory)
            loaded = transformers.AutoTokenizer.from_pretrained(directory, **options)
        loaded.name_or_path = ""
        return _adopt(loaded)
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise UsageError(f"expected a tokenizer or its name, found {quote(tokenizer)}; give what AutoTokenizer loads")
    if options:
        raise UsageError(f"{min(options)} is for loading a tokenizer by its name; set it on this one instead")
    if isinstance(tokenizer, StandIn):
        return tokenizer
    if not _can_adopt(tokenizer):
        return _adopt(tokenizer)
    try:
        twin = copy.deepcopy(tokenizer)
    except Exception as error:  # tokenizers raises a bare Exception for a component that is written in Python.
        warn(f"{type(tokenizer).__name__} stays on its original backend: {error}")
        return tokenizer
    with_model_of(twin._tokenizer, tokenizer._tokenizer.model)
    return _adopt(twin)


def _can_adopt(tokenizer: Any) -> bool:
    """A class with a `__call__` of its own, as LayoutLM has for its boxes, never reaches the replaced methods."""
    return isinstance(tokenizer, _Fast) and (
        type(tokenizer).__call__ is _Fast.__call__ or "boxes" not in inspect.signature(tokenizer).parameters
    )


def _adopt(tokenizer: Any) -> Any:
    if not _can_adopt(tokenizer):
        warn(f"{type(tokenizer).__name__} stays on its original backend: it encodes by code of its own")
        return tokenizer
    tokenizer.__class__ = _stand_in_class(tokenizer.__class__)
    _running_link(tokenizer)  # Any warning comes now, and no first call pays for the tables.
    return tokenizer


@cache
def _stand_in_class(real: Any) -> Any:
    """`StandIn` comes after the model's class, so that the model's own methods still run first."""
    bases = (StandIn,) if real is _Fast else (real, StandIn)
    members = {"__module__": real.__module__, "__doc__": real.__doc__, "_real_class": real}
    return type(real)(real.__name__, bases, members)


def _new_stand_in(real: Any) -> Any:
    return object.__new__(_stand_in_class(real))


class _Methods:
    """What takes over from the methods of a fast tokenizer."""

    @property
    def _tokenizer(self) -> Any:
        """Whoever gets the backend may change it. Looking for a change takes 2 ms for each 1,000 added tokens."""
        backend = vars(self).get("_tokenizer")
        if sys._getframe(1).f_code.co_qualname not in _READERS and (link := link_of(backend)):
            link.touches += 1
            _owners[id(self)] = self
        if backend is None and _IS_VERSION_4:
            raise AttributeError("_tokenizer")
        return backend

    @_tokenizer.setter
    def _tokenizer(self, backend: Any) -> None:
        vars(self)["_tokenizer"] = backend
        if link := link_of(backend):
            link.touches += 1

    @_tokenizer.deleter
    def _tokenizer(self) -> None:
        del vars(self)["_tokenizer"]

    backend_tokenizer = property(_tokenizer.fget)  # type: ignore[attr-defined]

    @wraps(_Fast.__call__)
    def __call__(self: Any, text: Any = None, *arguments: Any, **options: Any) -> Any:
        # transformers takes as long to read a call's options as the engine takes to encode a small batch. So a call
        # whose options are those of the call before goes straight to that call's plan.
        is_plain = type(text) in (list, str) and not arguments and options.keys() <= _PLAIN_OPTIONS
        link = _running_link(self) if is_plain and _has_plain_way(self) else None
        if not link:
            return _library("__call__")(self, text, *arguments, **options)
        state: tuple[Any, ...] = type(self), link.current, options, self.padding_side, self.truncation_side
        state += self.model_max_length, self._special_tokens_map.get("pad_token"), self._pad_token_type_id
        state += self.split_special_tokens, tuple(self.model_input_names)
        (known, plan), is_single = link.latest_call, type(text) is str
        if known == state and (encoded := _run(self, plan, [text] if is_single else text, is_single)):
            return encoded
        encoded = _library("__call__")(self, text, **options)
        switches_mode = getattr(type(self), "_switch_to_input_mode", None) is not _SWITCH_MODE
        if isinstance(getattr(encoded, "encodings", None), RowEncodings) and not switches_mode:
            link.latest_call = state, encoded.encodings.batch.plan
        return encoded

    @wraps(_Fast.encode)
    def encode(self, text: Any, *arguments: Any, **options: Any) -> Any:
        is_plain = not arguments and options.keys() <= {"add_special_tokens"}
        ids = _ids_alone(self, text, options.get("add_special_tokens", True)) if is_plain else None
        return _library("encode")(self, text, *arguments, **options) if ids is None else ids

    @wraps(_Fast.tokenize)
    def tokenize(self, text: Any, *arguments: Any, **options: Any) -> Any:
        ids = None if arguments or options else _ids_alone(self, text, False)
        tokens = None if ids is None else vars(self)["_tokenizer"]._tokcli.current.engine.plain_tokens(ids)
        return _library("tokenize")(self, text, *arguments, **options) if tokens is None else tokens

    @wraps(_Fast.convert_ids_to_tokens)
    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        """The library's method would ask for the backend once for each id."""
        if type(ids) is list and not skip_special_tokens and _is_watched(self):
            return list(map(vars(self)["_tokenizer"].id_to_token, map(int, ids)))
        return _library("convert_ids_to_tokens")(self, ids, skip_special_tokens)

    if _IS_VERSION_4:

        @wraps(_Fast._batch_encode_plus)
        def _batch_encode_plus(self, batch_text_or_text_pairs: Any, *arguments: Any, **options: Any) -> Any:
            if not arguments and options.keys() <= _DEFAULTS.keys():
                encoded = _encode(self, batch_text_or_text_pairs, options, is_single=False)
                if encoded is not None:
                    return encoded
            return _library("_batch_encode_plus")(self, batch_text_or_text_pairs, *arguments, **options)

    @wraps(_Fast._encode_plus)
    def _encode_plus(self, text: Any, text_pair: Any = None, *arguments: Any, **options: Any) -> Any:
        encoded = None
        if _IS_VERSION_4 and not arguments and _running_link(self):
            # The library's method goes this way too, but then makes every encoding, to wrap the result anew.
            options = _DEFAULTS | options
            encoded = self._batch_encode_plus([(text, text_pair)] if text_pair else [text], **options)
            if options["return_tensors"] is None and not options["return_overflowing_tokens"]:
                encoded.update({key: rows[0] for key, rows in encoded.items() if rows and isinstance(rows[0], list)})
        elif not arguments and not options.get("sanitize_control_tokens"):
            is_batch = isinstance(text, list | tuple)
            if is_batch and options.get("is_split_into_words"):
                is_batch = bool(text) and isinstance(text[0], list | tuple)
            encoded = _encode(self, _inputs(text, text_pair, is_batch), options, is_single=not is_batch)
        return _library("_encode_plus")(self, text, text_pair, *arguments, **options) if encoded is None else encoded

    @wraps(_Fast._decode)
    def _decode(
        self: Any,
        token_ids: Any,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: Any = None,
        **options: Any,
    ) -> Any:
        link, text = _running_link(self), None
        engine = link and link.current and link.current.engine
        cleans = clean_up_tokenization_spaces
        cleans = self.clean_up_tokenization_spaces if cleans is None else cleans
        if engine and engine.decoder and type(token_ids) is list and type(skip_special_tokens) is bool:
            # Version 5 has a rule and a message of its own for cleaning up after BPE.
            is_usual = not options and (_IS_VERSION_4 or not (cleans and engine.is_bpe))
            text = engine.decoder.in_kernels([token_ids], skip_special_tokens)[0] if is_usual else None
        if text is None:
            return _library("_decode")(self, token_ids, skip_special_tokens, clean_up_tokenization_spaces, **options)
        return self.clean_up_tokenization(text) if cleans else text


class StandIn(_Methods, _Fast):  # type: ignore[misc]
    """A tokenizer that runs on the engine whether or not the switch is on."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A class from `_stand_in_class` cannot be found by its name. One that derives from it is another's."""
        real = vars(type(self)).get("_real_class")
        return *((_new_stand_in, (real,)) if real else (object.__new__, (type(self),))), self.__getstate__()


def _is_watched(tokenizer: Any) -> bool:
    return getattr(type(tokenizer), "_tokenizer", None) is _Methods._tokenizer


def _running_link(tokenizer: Any) -> Link | None:
    """Return the link of a tokenizer that can run on the engine, in step with its backend."""
    members = vars(tokenizer)
    link = link_of(members.get("_tokenizer")) if _is_watched(tokenizer) else None
    if link and link.checked != (now := (link.touches, switch.turns)):
        _owners[id(tokenizer)] = tokenizer
        owners = [owner for reference in _owners.valuerefs() if _is_watched(owner := reference())]
        count = sum(vars(owner).get("_tokenizer") is members["_tokenizer"] for owner in owners)
        # One reference is the argument. Any that is not an owner's belongs to somebody who has kept the backend.
        is_kept, was_refused = sys.getrefcount(members["_tokenizer"]) > count + 1, link.refusal
        had_engine = link.current is not None
        link.refresh(members["_tokenizer"])
        link.checked = None if is_kept else now
        if link.refusal and not was_refused:
            tell = warn if isinstance(tokenizer, StandIn) else switch.report
            tell(f"{type(tokenizer).__name__} stays on its original backend: {link.refusal}")
        elif link.current and not had_engine:
            switch.report(f"{type(tokenizer).__name__} runs on tokcli's engine", is_routine=True)
    return link if link and link.current else None


def _has_plain_way(tokenizer: Any) -> bool:
    return bool(_way_of(type(tokenizer)) == _way_of(StandIn if isinstance(tokenizer, StandIn) else _Fast))


def _ids_alone(tokenizer: Any, text: Any, adds_special: Any) -> list[int] | None:
    """Encode one text with no batch around it, which would cost ten times as much as a few words do."""
    splits = tokenizer.split_special_tokens
    is_plain = type(text) is str and type(adds_special) is type(splits) is bool and _has_plain_way(tokenizer)
    link = _running_link(tokenizer) if is_plain else None
    ids = link.current.ids(text, adds_special, splits) if link and link.current else None
    if ids is not None:
        CallSettings(None, None, splits, adds_special, False).apply_to(vars(tokenizer)["_tokenizer"])
        tokenizer._eventual_warn_about_too_long_sequence(ids, None, True)
    return ids


def _encode(tokenizer: Any, inputs: Any, options: dict[str, Any], *, is_single: bool) -> Any:
    """Return the `BatchEncoding`, or None if the call is left to transformers."""
    link = _running_link(tokenizer) if _work_of(type(tokenizer)) == _work_of(_Fast) else None
    plan = link and link.current and plan_call(tokenizer, _DEFAULTS | options, link.current)
    return _run(tokenizer, plan, inputs, is_single) if plan else None


def _run(tokenizer: Any, plan: CallPlan, inputs: Any, is_single: bool) -> Any:
    if not (isinstance(inputs, list | tuple) and inputs):
        return None
    try:
        batch = Batch.encode(plan, list(inputs))
    except TokcliError:
        return None
    plan.settings.apply_to(vars(tokenizer)["_tokenizer"])  # transformers leaves them there, and saves them.
    if batch.dropped and isinstance(tokenizer, StandIn):
        warn_of_dropped(batch.dropped)
    if plan.warns_of_length:
        tokenizer._eventual_warn_about_too_long_sequence(range(batch.arranged.longest), None, True)
    return batch.as_batch_encoding(is_single=is_single)


def _inputs(text: Any, text_pair: Any, is_batch: bool) -> Any:
    """Pair the texts up as version 5 does, or return None where it would refuse them."""
    if not is_batch:
        if not isinstance(text_pair, str | list | tuple | None):
            return None
        return [(text, text_pair)] if text_pair else [text]
    if text_pair is None:
        return text
    is_matched = isinstance(text_pair, list | tuple) and len(text) == len(text_pair)
    return list(zip(text, text_pair, strict=True)) if is_matched else None


_library = switch.Replacement(_Fast, vars(_Methods)).original
