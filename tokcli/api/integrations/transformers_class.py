"""A transformers tokenizer on our engine.

The stand-in keeps its backend, for saving, for changes and for whatever reads it. Only the methods that would encode
or decode with it are replaced. They pass anything unusual on to transformers, so that its errors are its own too.
"""

import copy
import inspect
import os
import sys
import tempfile
from functools import cache, wraps
from typing import Any

import transformers

from tokcli.api.integrations.transformers_batch import Batch, RowEncodings
from tokcli.api.integrations.transformers_engine import CallPlan, Current, Link, plan_call, with_model_of
from tokcli.api.tokenizer import Tokenizer
from tokcli.core.errors import TokcliError, UsageError, quote, warn

_Fast: Any = transformers.PreTrainedTokenizerFast
_IS_VERSION_4 = transformers.__version__.startswith("4.")
_ENCODE = inspect.signature(_Fast._batch_encode_plus if _IS_VERSION_4 else _Fast._encode_plus)
_DEFAULTS = {name: one.default for name, one in _ENCODE.parameters.items() if one.default is not one.empty}
_PLAIN_OPTIONS = {*_DEFAULTS, "padding", "truncation"} - {"text_pair", "is_split_into_words"}
# These lie between a call and the engine. A model's class may have its own.
_ON_THE_WAY = (
    "__call__ _call_one batch_encode_plus _batch_encode_plus _encode_plus _switch_to_input_mode "
    "_get_padding_truncation_strategies"
)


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
    vars(tokenizer)["_tokcli"] = Link()
    tokenizer._current()  # Any warning comes now, and no first call pays for the tables.
    return tokenizer


@cache
def _stand_in_class(real: Any) -> Any:
    """`StandIn` comes after the model's class, so that the model's own methods still run first."""
    bases = (StandIn,) if real is _Fast else (real, StandIn)
    members = {"__module__": real.__module__, "__doc__": real.__doc__, "_real_class": real}
    if all(getattr(real, name, None) is getattr(_Fast, name, None) for name in _ON_THE_WAY.split()):
        members["__call__"] = _repeated_call
    return type(real)(real.__name__, bases, members)


def _new_stand_in(real: Any) -> Any:
    return object.__new__(_stand_in_class(real))


class StandIn(_Fast):  # type: ignore[misc]
    """The methods that take over from those of a fast transformers tokenizer."""

    _real_class: Any
    _tokcli: Link

    @classmethod
    def from_pretrained(cls, *arguments: Any, **options: Any) -> Any:
        return _adopt(cls._real_class.from_pretrained(*arguments, **options))

    @property
    def _tokenizer(self) -> Any:
        """Whoever gets the backend may change it."""
        link, backend = vars(self)["_tokcli"], vars(self)["_tokenizer"]
        link.may_be_stale = True
        if settings := link.unapplied:
            link.unapplied = None
            settings.apply_to(backend)
        return backend

    @_tokenizer.setter
    def _tokenizer(self, backend: Any) -> None:
        self.__dict__.update(_tokenizer=backend, _tokcli=Link())

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        self.__dict__["_tokenizer"] = self._tokenizer
        return _new_stand_in, (self._real_class,), *super().__reduce_ex__(2)[2:]

    def _convert_token_to_id_with_added_voc(self, token: str) -> Any:
        """Each padded call comes here for the padding id, and that must not count as a change of the backend."""
        id_ = vars(self)["_tokenizer"].token_to_id(token)
        return self.unk_token_id if id_ is None else id_

    if _IS_VERSION_4:

        def _batch_encode_plus(self, batch_text_or_text_pairs: Any, *arguments: Any, **options: Any) -> Any:
            if not arguments and options.keys() <= _DEFAULTS.keys():
                encoded = self._encode_on_engine(batch_text_or_text_pairs, options, is_single=False)
                if encoded is not None:
                    return encoded
            return super()._batch_encode_plus(batch_text_or_text_pairs, *arguments, **options)

    else:

        def _encode_plus(self, text: Any, text_pair: Any = None, *arguments: Any, **options: Any) -> Any:
            if not arguments and not options.get("sanitize_control_tokens"):
                is_batch = isinstance(text, list | tuple)
                if is_batch and options.get("is_split_into_words"):
                    is_batch = bool(text) and isinstance(text[0], list | tuple)
                encoded = self._encode_on_engine(_inputs(text, text_pair, is_batch), options, is_single=not is_batch)
                if encoded is not None:
                    return encoded
            return super()._encode_plus(text, text_pair, *arguments, **options)

    def _decode(
        self,
        token_ids: Any,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: Any = None,
        **options: Any,
    ) -> Any:
        current, text = self._current(), None
        cleans = clean_up_tokenization_spaces
        cleans = self.clean_up_tokenization_spaces if cleans is None else cleans
        if current and current.engine.decoder and type(token_ids) is list and type(skip_special_tokens) is bool:
            # Version 5 has a rule and a message of its own for cleaning up after BPE.
            is_usual = not options and (_IS_VERSION_4 or not (cleans and current.engine.is_bpe))
            text = current.engine.decoder.in_kernels([token_ids], skip_special_tokens)[0] if is_usual else None
        if text is None:
            return super()._decode(token_ids, skip_special_tokens, clean_up_tokenization_spaces, **options)
        return self.clean_up_tokenization(text) if cleans else text

    def _current(self) -> Current | None:
        link = self._tokcli
        if link.may_be_stale:
            link.refresh(vars(self)["_tokenizer"], type(self).__name__)
            # The two references are the tokenizer's and the argument. With more, somebody has kept the backend.
            link.may_be_stale = sys.getrefcount(vars(self)["_tokenizer"]) > 2
        return link.current

    def _encode_on_engine(self, inputs: Any, options: dict[str, Any], *, is_single: bool) -> Any:
        """Return the `BatchEncoding`, or None if the call is left to transformers."""
        current = self._current()
        plan = current and plan_call(self, _DEFAULTS | options, current)
        return self._run(plan, inputs, is_single) if plan else None

    def _run(self, plan: CallPlan, inputs: Any, is_single: bool) -> Any:
        if not (isinstance(inputs, list | tuple) and inputs):
            return None
        try:
            batch = Batch.encode(plan, list(inputs))
        except TokcliError:
            return None
        if self._tokcli.may_be_stale:
            plan.settings.apply_to(self._tokenizer)
        else:
            self._tokcli.unapplied = plan.settings
        if plan.warns_of_length:
            self._eventual_warn_about_too_long_sequence(range(batch.arranged.longest), None, True)
        return batch.as_batch_encoding(is_single=is_single)


@wraps(_Fast.__call__)
def _repeated_call(self: Any, text: Any = None, *arguments: Any, **options: Any) -> Any:
    # transformers takes as long to read a call's options as the engine takes to encode a small batch. So a batch of
    # texts whose options are those of the call before goes straight to that call's plan.
    link = self._tokcli
    state: tuple[Any, ...] | None = None
    if type(text) is list and not arguments:
        tokens, names = self._special_tokens_map, self.model_input_names
        state = options, self.padding_side, self.truncation_side, self.model_max_length, tokens.get("pad_token")
        state += self.split_special_tokens, self._pad_token_type_id, tuple(names)
        latest = link.latest_call
        is_same = latest and not link.may_be_stale and latest[1].current is link.current and latest[0] == state
        if is_same and (encoded := self._run(latest[1], text, False)) is not None:
            return encoded
    encoded = _Fast.__call__(self, text, *arguments, **options)
    is_ours = state and isinstance(getattr(encoded, "encodings", None), RowEncodings)
    if is_ours and options.keys() <= _PLAIN_OPTIONS:
        link.latest_call = state, encoded.encodings.batch.plan
    return encoded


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
