"""The object that users hold."""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial, wraps
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar

from tokcli.api.arranged import Arranged, Layouts, Padding
from tokcli.api.decoding import TextDecoder, as_list
from tokcli.core.errors import (
    InputError,
    UsageError,
    allowing_lossy,
    flag,
    plural,
    quote,
    require_choice,
    require_range,
)
from tokcli.engine.decoder import clean_up
from tokcli.engine.encoder import dropout_for, row_template, warn_of_dropped
from tokcli.engine.kernels.rows import MAX_LENGTH, Rows, RowTemplate, as_arrays
from tokcli.engine.kernels.windows import SIDES, Truncation
from tokcli.engine.models.bpe import Bpe, FastBpe
from tokcli.engine.pipeline.decode_stream import DecodeStream, StoppingStream
from tokcli.engine.pipeline.definition import Definition
from tokcli.engine.pipeline.encoding import Encoding, encodings_of
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.post_processors import Inserted
from tokcli.formats.loading import load_pipeline
from tokcli.rows.chunks import Chunk, Chunker
from tokcli.rows.strings import Examples, TextEncoder
from tokcli.storage.files import StrPath

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from tokcli.formats.saving import ModelFiles
    from tokcli.rows.chat.encoder import ChatEncoder, ChatEncoding
    from tokcli.rows.chat.rollout import Rollout

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Side = Literal["right", "left"]
Strategy = Literal["longest_first", "only_first", "only_second"]
Text = str | Sequence[str]  # It is a list of words with `is_split_into_words`.
Message = Mapping[str, Any]
Messages = Sequence[Message] | Mapping[str, Any]  # It is a list of them, or a record.
Tools = Sequence[Mapping[str, Any]] | None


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


def _last_of(method: Callable[Arguments, list[Result]], doc: str) -> Callable[Arguments, Result]:
    @wraps(method, assigned=("__module__", "__annotations__"))
    def encode_chat(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        return method(*arguments, **keywords)[-1]

    encode_chat.__doc__ = doc
    return encode_chat


class Tokenizer:
    """Made by `load` or `Trainer.train`. It is immutable, so threads can share it, and it can be pickled.

    Options that several methods take:
        add_special_tokens: put the post-processor's tokens, such as [CLS] and [SEP], around the text.
        literal_special: encode text that spells a special token as ordinary text.
        max_length: cut the result to this many tokens, the post-processor's included.
        bos, eos: give each result one BOS or EOS, whether or not the post-processor adds it.
        dropout, seed: skip each BPE merge with this probability; the same seed gives the same ids.
        jobs: the threads for a large batch. The default is one for each core, and one in a DataLoader's worker.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._around = {adds: pipeline.template.around(adds) for adds in (True, False)}
        self._has_dropout = dropout_for(pipeline, None, 0) is not None
        self._encoder = TextEncoder(pipeline)
        self._layouts = Layouts(pipeline.template)
        self._chat: tuple[object, ChatEncoder] | None = None  # for the latest template
        self._id_map: bytes | None = None  # if a Trainer made it by extending or pruning another
        self._training_record: dict[str, Any] | None = None  # if a Trainer made it
        self._model: ModelFiles | None = None  # if a Trainer made it with weights

    def encode(
        self,
        text: str,
        pair: str | None = None,
        *,
        add_special_tokens: bool = True,
        literal_special: bool = False,
        max_length: int | None = None,
        bos: bool = False,
        eos: bool = False,
        dropout: float | None = None,
        seed: int = 0,
    ) -> list[int]:
        """Return the ids of a text, or of a pair of texts."""
        if pair is not None or max_length is not None or bos or eos or dropout or self._has_dropout:
            options = add_special_tokens, literal_special, max_length, bos, eos, dropout, seed
            (rows,) = self._rows(Examples.of([_item(text, pair)]), *options, 1)
            return rows.lists()[0]
        ids = (self._literal_encoder if literal_special else self._encoder).encode_text(text)
        before, after = self._around[bool(add_special_tokens)]
        return before + ids + after if before or after else ids

    def encode_batch(
        self,
        texts: Iterable[str | tuple[str, str]],
        *,
        add_special_tokens: bool = True,
        literal_special: bool = False,
        max_length: int | None = None,
        bos: bool = False,
        eos: bool = False,
        dropout: float | None = None,
        seed: int = 0,
        jobs: int | None = None,
    ) -> list[list[int]]:
        """Return the ids of each text or pair. For padding and masks, see `encode_batch_detailed`."""
        examples, lists = Examples.of(texts), []
        for rows in self._rows(
            examples, add_special_tokens, literal_special, max_length, bos, eos, dropout, seed, jobs
        ):
            lists += rows.lists()
        return lists

    def encode_batch_flat(
        self,
        texts: Iterable[str | tuple[str, str]],
        *,
        add_special_tokens: bool = True,
        literal_special: bool = False,
        max_length: int | None = None,
        bos: bool = False,
        eos: bool = False,
        dropout: float | None = None,
        seed: int = 0,
        jobs: int | None = None,
    ) -> "tuple[NDArray[np.uint32], NDArray[np.uint64]]":
        """Return the ids of all the texts end to end, and the offsets of their rows.

        Text `i` has `ids[offsets[i]:offsets[i + 1]]`.
        """
        examples = Examples.of(texts)
        blocks = self._rows(examples, add_special_tokens, literal_special, max_length, bos, eos, dropout, seed, jobs)
        return as_arrays(blocks, examples.characters // 2)

    def encode_detailed(self, text: Text, pair: Text | None = None, **options: Any) -> Encoding:
        """Tokens with their offsets, word ids, type ids and masks. It takes `encode_batch_detailed`'s options."""
        if not (options.get("is_split_into_words") or isinstance(text, str)):
            raise UsageError(
                f"expected a string, found {quote(text)}; for a list of words, add is_split_into_words=True"
            )
        return self.encode_batch_detailed([text if pair is None else (text, pair)], **options)[0]

    def encode_batch_detailed(
        self,
        texts: Iterable[Text | tuple[Text, Text]],
        *,
        add_special_tokens: bool = True,
        literal_special: bool = False,
        is_split_into_words: bool = False,
        max_length: int | None = None,
        stride: int = 0,
        truncation: Strategy = "longest_first",
        truncation_side: Side = "right",
        padding: bool | int = False,
        pad_to_multiple_of: int = 1,
        padding_side: Side = "right",
        pad_id: int | None = None,
        bos: bool = False,
        eos: bool = False,
        dropout: float | None = None,
        seed: int = 0,
        jobs: int | None = None,
    ) -> list[Encoding]:
        """Return an `Encoding` for each text or pair.

        What `max_length` cuts off comes back in `overflowing`, in windows that overlap by `stride`.
        `padding` is True for the longest in the batch, or a length; `pad_id` defaults to the tokenizer's.
        With `is_split_into_words`, each text is a list of words. Word ids then count those, and offsets count
        within each word.
        """
        require_choice("padding side", padding_side, SIDES)
        require_range("max_length", max_length, 1, MAX_LENGTH)
        require_range("padding", padding, 0, MAX_LENGTH)
        if max_length is None and (stride, truncation, truncation_side) != (0, "longest_first", "right"):
            raise UsageError("stride, truncation and truncation_side need max_length; give that too")
        if pad_to_multiple_of != 1 and not padding:
            raise UsageError("pad_to_multiple_of needs padding; add padding=True")
        cut = None if max_length is None else Truncation(max_length, stride, truncation, truncation_side)
        filling = self._padding(padding, pad_to_multiple_of, padding_side, pad_id) if padding else None
        examples, encoder = Examples.of(texts, is_split_into_words), self._encoder_for(literal_special)
        aligned = encoder.align(examples, dropout_for(self._pipeline, dropout, seed), jobs)
        if aligned.encoded.dropped:
            warn_of_dropped(aligned.encoded.dropped)
        layout = self._layouts.get(add_special_tokens, bool(examples.sizes), *self._bos_and_eos(bos, eos))
        batch = Arranged(self._pipeline, aligned.encoded.rows, lambda: aligned, examples.sizes, layout, cut, filling)
        return encodings_of(batch, range(batch.size))

    def count(
        self, text: str, pair: str | None = None, *, add_special_tokens: bool = True, literal_special: bool = False
    ) -> int:
        """Return the number of ids that `encode` gives."""
        options = add_special_tokens, literal_special, None, False, False, None, 0, 1
        return sum(rows.total for rows in self._rows(Examples.of([_item(text, pair)]), *options))

    def truncate(
        self,
        text: str,
        max_tokens: int,
        *,
        side: Side = "right",
        add_special_tokens: bool = True,
        literal_special: bool = False,
    ) -> str:
        """Return the text, cut on this side so that it encodes to at most `max_tokens`, special ones included."""
        require_choice("side", side, SIDES)
        chunker = self._chunker(text, max_tokens, 0, add_special_tokens, literal_special)
        return chunker.head(text) if side == "right" else chunker.tail(text)

    def chunks(
        self,
        text: str,
        max_tokens: int,
        *,
        overlap: int = 0,
        add_special_tokens: bool = True,
        literal_special: bool = False,
    ) -> list[Chunk]:
        """Slices that together hold all of the text, and each encode to at most `max_tokens`, special ones included.

        A chunk ends at a paragraph, a sentence, a line or a word, where one is near. It starts with up to `overlap`
        tokens of the chunk before it.
        """
        return list(self._chunker(text, max_tokens, overlap, add_special_tokens, literal_special).chunks(text))

    def encode_chat_rows(
        self,
        messages: Messages,
        *,
        tools: Tools = None,
        add_generation_prompt: bool = False,
        chat_template: str | None = None,
        with_labels: bool = True,
        continue_final_message: bool = False,
        turns: Literal["auto", "each", "last", "all"] | None = None,
        max_length: int | None = None,
        eos: bool = True,
        allow_special: str | Iterable[str] = (),
        allow_lossy: bool = False,
        **variables: Any,
    ) -> "list[ChatEncoding]":
        """Return the text, ids and labels of each row, under the model's own template or the one given as text.

        `messages` is a list of them, or a record in any layout that `encode --chat` reads. Each answer is labelled as a
        model writes it after its generation prompt, so a template that rewrites history gives several rows; `turns` is
        as in `encode`. `variables`, such as `enable_thinking`, go to the template. Special tokens that a message spells
        stay text, but for those in `allow_special`, which may be "all". `continue_final_message` ends the text inside
        the last message. Otherwise, with labels and no generation prompt, a conversation with nothing to learn from is
        an `InputError`.
        """
        from tokcli.rows.chat.encoder import ChatOptions

        require_range("max_length", max_length, 1, MAX_LENGTH)
        require_choice("turns", turns or "auto", ("auto", "each", "last", "all"))
        if add_generation_prompt and continue_final_message:
            raise UsageError(
                "add_generation_prompt starts a new message, and continue_final_message does not; give one"
            )
        chat = self._chat_for(chat_template, allow_special)
        options = ChatOptions(bool(add_generation_prompt), bool(with_labels), bool(continue_final_message), bool(eos))
        with allowing_lossy(bool(allow_lossy)):
            example = chat.read(messages, {"tools": tools, **variables})
            return chat.encodings(example, options._replace(turns=turns), max_length)

    encode_chat = _last_of(encode_chat_rows, "Return the last of `encode_chat_rows`. Most conversations have only one.")

    def count_chat(self, messages: Messages, *, add_generation_prompt: bool = True, **options: Any) -> int:
        """Return the number of tokens in a request. It takes `tools`, `chat_template` and the template's variables."""
        return len(
            self.encode_chat(messages, add_generation_prompt=add_generation_prompt, with_labels=False, **options)
        )

    def fit_chat(self, messages: Sequence[Message], max_tokens: int, **options: Any) -> list[Message]:
        """Return the messages less their oldest whole turns, so that `count_chat` gives at most `max_tokens`.

        A turn is a user's message with all that follows it. A system message before the first turn stays.
        """
        from tokcli.rows.chat.layouts import turn_starts

        require_range("max_tokens", max_tokens, 1, MAX_LENGTH)
        starts = turn_starts(messages := list(messages))

        def kept(turns: int) -> list[Message]:
            return messages[: starts[0]] + messages[starts[-turns] :]

        def count(turns: int) -> int:
            return self.count_chat(kept(turns), **options)

        if not (turns := bisect_right(range(1, len(starts) + 1), max_tokens, key=count)):
            raise InputError(
                f"the latest turn alone needs {count(1):,} tokens; shorten it, or allow over {max_tokens:,}"
            )
        return kept(turns)

    def rollout(
        self, messages: Messages, *, tools: Tools = None, chat_template: str | None = None, **variables: Any
    ) -> "Rollout":
        """Start a conversation whose ids only grow, for multi-turn RL. They end in a generation prompt."""
        from tokcli.rows.chat.rollout import Rollout

        chat = self._chat_for(chat_template, variables.pop("allow_special", ()))
        return Rollout(chat, chat.read(messages, {"tools": tools, **variables}))

    def parse_response(
        self, ids: Iterable[int], *, tools: Tools = None, chat_template: str | None = None, **variables: Any
    ) -> dict[str, Any]:
        """Return the message that a model wrote: its `content`, and any `reasoning_content` and `tool_calls`.

        Output that breaks the template's format comes back whole as `content`, with the reason as `malformed`.
        """
        from tokcli.rows.chat.layouts import variables_of
        from tokcli.rows.chat.rollout import Responses, as_ids

        responses = Responses(self._chat_for(chat_template, ()), variables_of({"tools": tools, **variables}))
        return responses.parse(as_ids(ids), None)

    def with_dictionary(self, dictionary: "Tokenizer | StrPath") -> "Tokenizer":
        """Return a tokenizer that finds the same tokens, and gives them the dictionary's ids.

        The dictionary is what `Trainer(dictionary_for=...)` makes, a flat token-to-id JSON file, or fairseq's dict.txt.
        """
        from tokcli.formats.dictionary import with_dictionary

        named = dictionary._pipeline if isinstance(dictionary, Tokenizer) else os.fspath(dictionary)
        return Tokenizer(with_dictionary(self._pipeline, named))

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False, cleanup: bool = False) -> str:
        """Return the text of the ids. Bytes that are not UTF-8 become U+FFFD; an unknown id is an error.

        `cleanup` closes the gaps that word tokenizers leave before punctuation and clitics.
        """
        text: str = self._decoder.decode([ids], skip_special_tokens)[0]
        return _cleaned(text) if cleanup else text

    def decode_bytes(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> bytes:
        """Decode as `decode` does, but keep every byte."""
        data: bytes = self._decoder.decode([ids], skip_special_tokens, as_bytes=True)[0]
        return data

    def decode_batch(
        self, rows: Iterable[Iterable[int]], *, skip_special_tokens: bool = False, cleanup: bool = False
    ) -> list[str]:
        """Return the text of each row, of a list or of a 2-D array or tensor."""
        texts = self._decoder.decode(as_list(rows), skip_special_tokens)
        return list(map(_cleaned, texts)) if cleanup else texts

    def decode_stream(
        self, *, skip_special_tokens: bool = False, stop: str | Iterable[str] = (), prompt_ids: Iterable[int] = ()
    ) -> DecodeStream:
        """Return a decoder for one id at a time, which never splits a character.

        Its text goes on from that of `prompt_ids`, and ends before the first of the `stop` strings, with `stopped` set.
        """
        stream = self._decoder.stream(bool(skip_special_tokens))
        skipped = self._pipeline.special_ids if skip_special_tokens else ()
        stream.follow([id_ for id_ in as_list(prompt_ids) if id_ not in skipped])
        return StoppingStream(stream, stops) if (stops := [stop] if isinstance(stop, str) else list(stop)) else stream

    def token_to_id(self, token: str) -> int | None:
        return self._pipeline.token_to_id(token)

    def id_to_token(self, id_: int) -> str | None:
        return self._pipeline.tokens.get(id_)

    @cached_property
    def vocab(self) -> Mapping[str, int]:
        """This is every token's id, added tokens included."""
        added = {token.content: id_ for id_, token in self._pipeline.added.items()}
        return MappingProxyType(self._pipeline.model.vocab | added)

    @property
    def vocab_size(self) -> int:
        """This is one more than the largest id: the number of rows that an embedding needs."""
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
        would change ids is refused with a `TokenizerError`. A tokenizer that a Trainer has extended or pruned
        writes its id map too, and its model if `with_weights` was set. A directory records what a Trainer made it from.
        """
        from tokcli.formats.companion import id_map_path
        from tokcli.formats.saving import save

        name = os.fspath(path)
        maps = {id_map_path(name): self._id_map} if self._id_map else None
        save(self._pipeline, name, maps, self._training_record, self._model)

    def __repr__(self) -> str:
        return f"<tokcli.Tokenizer {type(self._pipeline.model).__name__}, {plural(self.vocab_size, 'token')}>"

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name in ("_id_map", "_training_record", "_model") if (value := getattr(self, name))}
        return _unpickle, (self._pipeline.definition,), state or None

    @cached_property
    def _literal_pipeline(self) -> Pipeline:
        return Pipeline(self._pipeline.definition, literal_special=True)

    @cached_property
    def _literal_encoder(self) -> TextEncoder:
        return TextEncoder(self._literal_pipeline)

    @cached_property
    def _decoder(self) -> TextDecoder:
        return TextDecoder(self._pipeline)

    def _chat_for(self, template: str | None, allow_special: str | Iterable[str]) -> "ChatEncoder":
        from tokcli.rows.chat.encoder import ChatEncoder

        key = template, (allow_special,) if isinstance(allow_special, str) else tuple(allow_special)
        if (chat := self._chat) is None or chat[0] != key:
            chat = self._chat = key, ChatEncoder(self._encoder, *key)
        return chat[1]

    def _encoder_for(self, literal_special: bool) -> TextEncoder:
        return self._literal_encoder if literal_special else self._encoder

    def _rows(
        self,
        examples: Examples,
        add_special: bool,
        literal_special: bool,
        max_length: int | None,
        bos: bool,
        eos: bool,
        dropout: float | None,
        seed: int,
        jobs: int | None,
    ) -> Iterator[Rows]:
        """Return the finished rows of the texts, in one block or several."""
        require_range("max_length", max_length, 1, MAX_LENGTH)
        truncation = None if max_length is None else Truncation(max_length)
        encoder, skipping = self._encoder_for(literal_special), dropout_for(self._pipeline, dropout, seed)
        if not examples.sizes:
            template = RowTemplate(*self._around[bool(add_special)])
            if bos or eos:
                template = row_template(self._pipeline, add_special=add_special, bos=bos, eos=eos, max_length=None)
            if truncation:
                truncation.room(len(template.head) + len(template.tail))
            return encoder.rows(examples, template._replace(max_length=max_length), skipping, jobs)
        encoded = encoder.encode(examples, skipping, jobs)
        if encoded.dropped:
            warn_of_dropped(encoded.dropped)
        layout = self._layouts.get(add_special, True, *self._bos_and_eos(bos, eos))
        align = partial(encoder.align, examples)
        return iter([Arranged(self._pipeline, encoded.rows, align, examples.sizes, layout, truncation, None).rows()])

    def _bos_and_eos(self, bos: bool, eos: bool) -> tuple[Inserted | None, Inserted | None]:
        def token(role: str) -> Inserted:
            id_ = self._pipeline.required_role(role, flag(f"--{role}", True))
            return Inserted(id_, self._pipeline.tokens[id_], 0)

        return token("bos") if bos else None, token("eos") if eos else None

    def _padding(self, padding: bool | int, multiple: int, side: str, pad_id: int | None) -> Padding:
        id_ = self.pad_id if pad_id is None else pad_id
        if id_ is None or id_ not in self._pipeline.tokens:
            raise UsageError("this tokenizer has no such padding token; give pad_id, such as its eos_id")
        if not 1 <= multiple <= MAX_LENGTH:
            raise UsageError(f"cannot pad to a multiple of {multiple}; give 1 or more, up to {MAX_LENGTH:,}")
        return Padding(None if padding is True else int(padding), multiple, side, int(id_), self._pipeline.tokens[id_])

    def _chunker(self, text: str, max_tokens: int, overlap: int, add_special: bool, literal_special: bool) -> Chunker:
        _item(text, None)
        inserted = sum(map(len, self._around[bool(add_special)]))
        return Chunker(self._encoder_for(literal_special), max_tokens, inserted, overlap)


def _unpickle(definition: Definition) -> Tokenizer:
    return Tokenizer(Pipeline(definition))


def _item(text: str, pair: str | None) -> str | tuple[str, str]:
    if not isinstance(text, str):
        raise UsageError(f"expected a string, found {quote(text)}; encode_batch takes several")
    return text if pair is None else (text, pair)


def _cleaned(text: str) -> str:
    return clean_up(text.encode()).decode()
