"""The object that users hold."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

from tokcli.errors import UsageError, plural, quote, require_choice, require_range
from tokcli.formats.loading import load_pipeline, target_side, with_language
from tokcli.kernels.blocks import Documents, utf8
from tokcli.kernels.rows import MAX_LENGTH, RowTemplate, apply_template
from tokcli.models.bpe import Bpe
from tokcli.models.fastbpe import FastBpe
from tokcli.pipeline.decode_stream import DecodeStream
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.encoding import (
    SIDES,
    Encoding,
    Entry,
    Truncation,
    arrange,
    arrange_ids,
    entries,
    pad,
    to_encoding,
)
from tokcli.pipeline.pipeline import Pipeline
from tokcli.runtime.decoder import tokens_of
from tokcli.runtime.encoder import Encoder, EncoderPlan, dropout_for, warn_of_dropped
from tokcli.storage.files import StrPath

if TYPE_CHECKING:
    from tokcli.chat.encoder import ChatEncoder, ChatEncoding

Side = Literal["right", "left"]
Strategy = Literal["longest_first", "only_first", "only_second"]
_BATCH_BYTES = 1 << 24


def load(
    name: StrPath,
    *,
    preset: str | None = None,
    pattern: str | None = None,
    vocab: StrPath | None = None,
    lang: str | None = None,
) -> "Tokenizer":
    """Load a tokenizer file, a model directory, an OpenAI encoding or model, or a Hub model.

    A Hub model is `[owner/]name[/folder][@revision]`. A local path wins over any name.

    `preset` or `pattern` gives the split rule of bare files such as merges.txt and tiktoken's ranks, and `vocab`
    the vocabulary that goes with bare merges. `lang` is the language of the text, for XLM, NLLB, mBART and Whisper.
    """
    vocab_path = None if vocab is None else os.fspath(vocab)
    return Tokenizer(load_pipeline(os.fspath(name), preset=preset, pattern=pattern, vocab=vocab_path, lang=lang))


def pipeline_of(tokenizer: "Tokenizer | StrPath", lang: str | None = None, *, as_target: bool = False) -> Pipeline:
    """With `as_target`, return the pipeline for the target side of a pair, whose language `lang` then is."""
    if not isinstance(tokenizer, Tokenizer):
        return load_pipeline(os.fspath(tokenizer), lang=lang, as_target=as_target)
    if as_target:
        return target_side(tokenizer._pipeline, lang)
    return Pipeline(with_language(tokenizer._pipeline.definition, lang, "this")) if lang else tokenizer._pipeline


class Tokenizer:
    """Made by `load` or `Trainer.train`. It is immutable, so threads can share it, and it can be pickled.

    Options that several methods take:
        add_special_tokens: put the tokenizer's own template, such as [CLS] and [SEP], around the text.
        literal_special: encode text that spells a special token as ordinary text.
        max_length: cut the result to this many tokens, the template's included.
        dropout, seed: skip each BPE merge with this probability; the same seed gives the same ids.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._around = {flag: pipeline.template.around(flag) for flag in (True, False)}
        self._has_dropout = dropout_for(pipeline, None, 0) is not None
        self._plans: dict[tuple[bool, bool], EncoderPlan] = {}
        self._idle: dict[bool, list[Encoder]] = {False: [], True: []}  # each with its cache of words
        self._chat: tuple[str | None, ChatEncoder] | None = None  # for the latest template

    def encode(
        self,
        text: str,
        pair: str | None = None,
        *,
        add_special_tokens: bool = True,
        literal_special: bool = False,
        max_length: int | None = None,
        dropout: float | None = None,
        seed: int = 0,
    ) -> list[int]:
        """The ids of a text, or of a pair of texts."""
        if pair is not None or max_length is not None or dropout or self._has_dropout:
            return self.encode_batch(
                [_item(text, pair)],
                add_special_tokens=add_special_tokens,
                literal_special=literal_special,
                max_length=max_length,
                dropout=dropout,
                seed=seed,
            )[0]
        data = utf8(text)
        encoder = self._take_encoder(literal_special)
        ids, dropped = encoder.encode_text(data)
        self._idle[bool(literal_special)].append(encoder)
        if dropped:
            warn_of_dropped(dropped)
        before, after = self._around[bool(add_special_tokens)]
        return before + ids + after if before or after else ids

    def encode_batch(
        self,
        texts: Iterable[str | tuple[str, str]],
        *,
        add_special_tokens: bool = True,
        literal_special: bool = False,
        max_length: int | None = None,
        dropout: float | None = None,
        seed: int = 0,
    ) -> list[list[int]]:
        """The ids of each text or pair. For padding and masks, see `encode_batch_detailed`."""
        require_range("max_length", max_length, 1, MAX_LENGTH)
        truncation = None if max_length is None else Truncation(max_length)
        groups = _as_list(texts)
        try:  # as a rule they are single texts
            data = list(map(str.encode, groups))
        except (TypeError, UnicodeEncodeError):
            groups = _as_groups(groups)
            data = [utf8(text) for group in groups for text in group]
        if len(data) == len(groups):
            frame = RowTemplate(*self._around[bool(add_special_tokens)], max_length=max_length)
            if truncation:
                truncation.room(len(frame.before) + len(frame.after))
            return self._rows(data, frame, literal_special, dropout, seed)
        rows = iter(self._rows(data, RowTemplate([], []), literal_special, dropout, seed))
        layouts = {size: self._pipeline.template.items(size, add_special_tokens) for size in (1, 2)}
        return [arrange_ids([next(rows) for _ in group], layouts[len(group)], truncation) for group in groups]

    def encode_detailed(self, text: str, pair: str | None = None, **options: Any) -> Encoding:
        """Tokens with their offsets, word ids, type ids and masks. It takes `encode_batch_detailed`'s options."""
        return self.encode_batch_detailed([_item(text, pair)], **options)[0]

    def encode_batch_detailed(
        self,
        texts: Iterable[str | tuple[str, str]],
        *,
        add_special_tokens: bool = True,
        literal_special: bool = False,
        max_length: int | None = None,
        stride: int = 0,
        truncation: Strategy = "longest_first",
        truncation_side: Side = "right",
        padding: bool | int = False,
        pad_to_multiple_of: int = 1,
        padding_side: Side = "right",
        pad_id: int | None = None,
        dropout: float | None = None,
        seed: int = 0,
    ) -> list[Encoding]:
        """An `Encoding` for each text or pair.

        What `max_length` cuts off comes back in `overflowing`, in windows that overlap by `stride`.
        `padding` is True for the longest in the batch, or a length; `pad_id` defaults to the tokenizer's.
        """
        require_choice("padding side", padding_side, SIDES)
        require_range("max_length", max_length, 1, MAX_LENGTH)
        require_range("padding", padding, 0, MAX_LENGTH)
        if max_length is None and (stride, truncation, truncation_side) != (0, "longest_first", "right"):
            raise UsageError("stride, truncation and truncation_side need max_length; give that too")
        if pad_to_multiple_of != 1 and not padding:
            raise UsageError("pad_to_multiple_of needs padding; add padding=True")
        pipeline = self._literal_pipeline if literal_special else self._pipeline
        cut = None if max_length is None else Truncation(max_length, stride, truncation, truncation_side)
        skipping = dropout_for(pipeline, dropout, seed)
        results = []
        number = dropped = 0
        for group in _as_groups(texts):
            parts = []
            for text in group:
                utf8(text)
                if skipping:
                    skipping.begin_document(number)
                found, lost = entries(pipeline, text, skipping)
                parts.append(found)
                number, dropped = number + 1, dropped + lost
            results.append(arrange(pipeline, parts, pipeline.template.items(len(parts), add_special_tokens), cut))
        if dropped:
            warn_of_dropped(dropped)
        if padding:
            length = max((len(windows[0]) for windows in results), default=0) if padding is True else padding
            results = pad(results, length, pad_to_multiple_of, padding_side, self._pad_entry(pad_id))
        return list(map(to_encoding, results))

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]] | Mapping[str, Any],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = False,
        chat_template: str | None = None,
        with_labels: bool = True,
        **variables: Any,
    ) -> "ChatEncoding":
        """A conversation's text, ids and labels, under the model's own template or the one given as text.

        `messages` is a list of them, or a record that holds one. `variables`, such as `enable_thinking`, go to the
        template. Special tokens that a message spells stay text. With labels and no generation prompt, a
        conversation with nothing to learn from is an `InputError`.
        """
        from tokcli.chat.conversation import read_conversation
        from tokcli.chat.encoder import ChatEncoder

        chat = self._chat
        if chat is None or chat[0] != chat_template:
            chat = self._chat = chat_template, ChatEncoder(self._pipeline, chat_template)
        conversation, encoder = read_conversation(messages, {"tools": tools, **variables}), self._take_encoder(False)
        encoded = chat[1].encode(
            conversation, encoder, add_generation_prompt=add_generation_prompt, with_labels=with_labels
        )
        self._idle[False].append(encoder)
        return encoded

    def with_dictionary(self, dictionary: "Tokenizer | StrPath") -> "Tokenizer":
        """A tokenizer that finds the same tokens, and gives them the dictionary's ids.

        The dictionary is what `Trainer(dictionary_for=...)` makes, a flat token-to-id JSON file, or fairseq's dict.txt.
        """
        from tokcli.formats.dictionary import with_dictionary

        named = dictionary._pipeline if isinstance(dictionary, Tokenizer) else os.fspath(dictionary)
        return Tokenizer(with_dictionary(self._pipeline, named))

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False, cleanup: bool = False) -> str:
        """The text of the ids. Bytes that are not UTF-8 become U+FFFD; an unknown id is an error.

        `cleanup` closes the gaps that word tokenizers leave before punctuation and clitics.
        """
        text = self._pipeline.decoder.decode(self._decoder_inputs(ids, skip_special_tokens))
        if not cleanup:
            return text
        from tokcli.text.cleanup import clean_up

        return clean_up(text.encode()).decode()

    def decode_bytes(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> bytes:
        """Like `decode`, but every byte is kept."""
        return self._pipeline.decoder.decode_bytes(self._decoder_inputs(ids, skip_special_tokens))

    def decode_batch(
        self, rows: Iterable[Iterable[int]], *, skip_special_tokens: bool = False, cleanup: bool = False
    ) -> list[str]:
        return [self.decode(ids, skip_special_tokens=skip_special_tokens, cleanup=cleanup) for ids in rows]

    def decode_stream(self, *, skip_special_tokens: bool = False) -> DecodeStream:
        """A decoder for one id at a time, which never splits a character."""
        return DecodeStream(self.decode_bytes, self._pipeline.special_ids if skip_special_tokens else frozenset())

    def token_to_id(self, token: str) -> int | None:
        return self._pipeline.token_to_id(token)

    def id_to_token(self, id_: int) -> str | None:
        return self._pipeline.tokens.get(id_)

    @cached_property
    def vocab(self) -> Mapping[str, int]:
        """Every token's id, added tokens included."""
        added = {token.content: id_ for id_, token in self._pipeline.added.items()}
        return MappingProxyType(self._pipeline.model.vocab | added)

    @property
    def vocab_size(self) -> int:
        """One more than the largest id: the number of rows that an embedding needs."""
        return self._pipeline.vocab_size

    @property
    def merges(self) -> list[tuple[str, str]]:
        """BPE's merges in order of rank; empty for other models."""
        model = self._pipeline.model
        return list(model.merges) if isinstance(model, Bpe | FastBpe) else []

    @property
    def bos_id(self) -> int | None:
        return self._pipeline.role_id("bos")

    @property
    def eos_id(self) -> int | None:
        return self._pipeline.role_id("eos")

    @property
    def pad_id(self) -> int | None:
        return self._pipeline.role_id("pad")

    @property
    def unk_id(self) -> int | None:
        return self._pipeline.role_id("unk")

    @property
    def mask_id(self) -> int | None:
        return self._pipeline.role_id("mask")

    def save(self, path: StrPath) -> None:
        """Write what AutoTokenizer loads to a directory, or to a path that ends in "/"; else write one file.

        The suffixes .gguf, .model and .tiktoken choose those formats, and any other a tokenizer.json. A format that
        would change ids is refused with a `TokenizerError`.
        """
        from tokcli.formats.saving import save

        save(self._pipeline, os.fspath(path))

    def __repr__(self) -> str:
        return f"<tokcli.Tokenizer {type(self._pipeline.model).__name__}, {plural(self.vocab_size, 'token')}>"

    def __reduce__(self) -> tuple[Any, tuple[Definition]]:
        return _unpickle, (self._pipeline.definition,)

    @cached_property
    def _literal_pipeline(self) -> Pipeline:
        return Pipeline(self._pipeline.definition, literal_special=True)

    def _plan(self, literal_special: bool, for_dropout: bool) -> EncoderPlan:
        key = literal_special, for_dropout
        if key not in self._plans:
            pipeline = self._literal_pipeline if literal_special else self._pipeline
            self._plans[key] = EncoderPlan(pipeline, for_dropout=for_dropout)
        return self._plans[key]

    def _take_encoder(self, literal_special: bool) -> Encoder:
        try:
            return self._idle[bool(literal_special)].pop()
        except IndexError:
            return self._plan(literal_special, False).new_encoder()

    def _rows(
        self, texts: list[bytes], frame: RowTemplate, literal_special: bool, dropout: float | None, seed: int
    ) -> list[list[int]]:
        skipping = dropout_for(self._pipeline, dropout, seed)
        encoder = (
            self._plan(literal_special, True).new_encoder(skipping) if skipping else self._take_encoder(literal_special)
        )
        rows: list[list[int]] = []
        dropped = 0
        for documents in Documents.batches(texts, _BATCH_BYTES):
            encoded = encoder.encode(documents, len(rows))
            rows += apply_template(encoded.rows, frame)[0].lists()
            dropped += encoded.dropped
        if not skipping:
            self._idle[bool(literal_special)].append(encoder)
        if dropped:
            warn_of_dropped(dropped)
        return rows

    def _pad_entry(self, pad_id: int | None) -> Entry:
        id_ = self.pad_id if pad_id is None else pad_id
        if id_ is None or id_ not in self._pipeline.tokens:
            raise UsageError("this tokenizer has no such padding token; give pad_id, such as its eos_id")
        return Entry(id_, self._pipeline.tokens[id_], attention=0)

    def _decoder_inputs(self, ids: Iterable[int], skip_special_tokens: bool) -> list[str]:
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            raise UsageError(f"expected ids, found {quote(ids)}; give a list of numbers")
        if hasattr(ids, "tolist"):  # the elements of a tensor do not hash as numbers
            ids = ids.tolist()
        if skip_special_tokens:
            ids = [id_ for id_ in ids if id_ not in self._pipeline.special_ids]
        return tokens_of(self._pipeline, ids)


def _unpickle(definition: Definition) -> Tokenizer:
    return Tokenizer(Pipeline(definition))


def _item(text: str, pair: str | None) -> str | tuple[str, str]:
    if not isinstance(text, str):
        raise UsageError(f"expected a string, found {quote(text)}; encode_batch takes several")
    return text if pair is None else (text, pair)


def _as_list(texts: Iterable[str | tuple[str, str]]) -> list[Any]:
    if isinstance(texts, str):
        raise UsageError("a batch is a list of texts, not one text; put it in a list")
    return list(texts)


def _as_groups(texts: Iterable[str | tuple[str, str]]) -> list[tuple[str, ...]]:
    groups = [tuple(text) if isinstance(text, tuple | list) else (text,) for text in _as_list(texts)]
    if any(len(group) not in (1, 2) for group in groups):
        raise UsageError("each item of a batch is a text or a pair of texts")
    return groups
