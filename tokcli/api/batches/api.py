"""The three ways to make a stream of batches."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Unpack

from tokcli.api.batches import pytorch
from tokcli.api.batches.corpus import Corpus
from tokcli.api.batches.feed import WHOLE, RankShare, part_sizes
from tokcli.api.batches.kinds import BatchKind, CausalKind, PaddedKind, PairKind
from tokcli.api.batches.road import Road
from tokcli.api.batches.stream import Batches
from tokcli.api.tokenizer import Tokenizer
from tokcli.core.errors import UsageError, allowing_lossy, plural, require_choice, require_range, stop
from tokcli.core.options import SEEDS
from tokcli.corpus.options import ReadingOptions
from tokcli.dataset.files import IdFile, for_training, holding_datasets, open_id_files, other_tokenizers
from tokcli.engine.kernels.rows import MAX_LENGTH
from tokcli.engine.kernels.windows import SIDES
from tokcli.engine.pipeline.spec import MAX_ID
from tokcli.jobs.config import read_config
from tokcli.jobs.encode.settings import EncodeSettings
from tokcli.jobs.inputs import INPUT_FLAGS, tables_in
from tokcli.jobs.settings import TURNS, Inputs, listed, load_tokenizer, paths_in
from tokcli.rows.chat.layouts import template_variables
from tokcli.rows.fit import OVERFLOWS, LengthRule
from tokcli.rows.pairs import PairTask
from tokcli.storage.files import StrPath

Paths = StrPath | Sequence[StrPath]

_OF_A_MIXTURE = ("inputs", "weight", "budget", "max_tokens")
_OF_TEXT = ("shuffle", "seed", "allow_special", "literal_special", "allow_lossy", *INPUT_FLAGS)
_USES = {
    "text": "texts; use causal_batches, or padded_batches",
    "chat": "conversations; use padded_batches with chat=True",
    "pairs": "pairs; use pair_batches",
}


class BatchOptions(ReadingOptions, total=False):
    """What every kind of batch takes, besides the command line's input flags."""

    texts: Iterable[Any]  # in place of files: strings, pairs of strings, or conversations
    glob: str
    origin: str  # Of stored data, only the documents whose source matches this pattern are taken.
    weights: Sequence[float] | Mapping[Any, float]  # for each path, how often its documents come on average
    divide: Literal["files", "documents"]  # "files" has each rank and worker read only its own stretch of a text
    shuffle: int  # True shuffles all; for text, a number shuffles the files and then so many documents at a time
    seed: int
    rank: int  # with `world_size`; by default, those of torch.distributed when a loop starts
    world_size: int
    drop_last: bool  # leave out a last step that is not full
    add_special_tokens: bool
    literal_special: bool  # True settles that special tokens in the text are text, as they are by default
    allow_special: str | Sequence[str]  # the special tokens that the text may spell, or "all"
    allow_lossy: bool
    pad_id: int  # by default PAD, else EOS
    dropout: float
    jobs: int


def padded_batches(
    tokenizer: Tokenizer | StrPath,
    source: Inputs | None = None,
    *,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    pack: int | None = None,
    max_length: int | None = None,
    min_length: int = 0,
    overflow: Literal["cut", "drop", "split"] | None = None,
    pad_to_multiple_of: int = 1,
    padding_side: Literal["right", "left"] = "right",
    bos: bool = False,
    eos: bool | None = None,
    chat: bool = False,
    chat_template: str | None = None,
    tools: Sequence[dict[str, Any]] | None = None,
    turns: Literal["auto", "each", "last", "all"] | None = None,
    chat_var: Mapping[str, Any] | None = None,
    **options: Unpack[BatchOptions],
) -> Batches:
    """Return a row for each document, padded to the longest of its batch: `input_ids` and `attention_mask`.

    With `chat`, the documents are conversations, there are `labels` too, and `turns` and `chat_var` are as in
    `encode`. With `max_tokens`, documents of like
    length are grouped, as many as fit in so many tokens with their padding. With `pack`, each row has whole documents
    up to that length, each with an EOS, in the arrays of `causal_batches`.
    `overflow` says what becomes of a longer document.
    """
    require_range("max_length", max_length, 1, MAX_LENGTH)
    require_range("pack", pack, max_length or 1, MAX_LENGTH)
    require_range("min_length", min_length, 0, max_length or MAX_LENGTH)
    require_choice("overflow", overflow or "cut", OVERFLOWS)
    if overflow and not (max_length or pack):
        raise UsageError("overflow needs a limit; add max_length")
    if pack and (max_tokens or pad_to_multiple_of != 1 or padding_side != "right"):
        raise UsageError("packed rows all have one length; leave out max_tokens, pad_to_multiple_of and padding_side")
    require_range("pad_to_multiple_of", pad_to_multiple_of, 1, MAX_LENGTH)
    require_choice("padding side", padding_side, SIDES)
    require_choice("turns", turns or "auto", TURNS)
    renders = any(one is not None for one in (chat_template, tools, turns, chat_var))
    if renders and not chat:
        raise UsageError("chat_template, tools, turns and chat_var are for conversations; add chat=True")
    if chat and (options.get("dropout") or options.get("errors") == "bytes"):
        raise UsageError('conversations take neither dropout nor errors="bytes"; leave it out')
    corpus = _corpus(source, 1, options, is_joined=bool(pack) and not chat, chat=chat)
    if corpus.stored and renders:
        raise UsageError(
            f"{corpus.stored[0].source.name} is encoded already; leave out chat_template, tools, turns and chat_var"
        )
    kind = PaddedKind(
        **_shared(corpus, batch_size, bos, eos, options, max_tokens),
        max_length=max_length,
        max_tokens=max_tokens,
        pack=pack,
        lengths=LengthRule.chosen(overflow, min_length, is_packed=bool(pack)),
        pad_to_multiple_of=pad_to_multiple_of,
        padding_side=padding_side,
        chat=chat,
        chat_template=chat_template,
        tools=tools,
        turns=turns,
        chat_var=template_variables(chat_var),
        drops_long_chats=bool(chat and (max_length or pack) and not overflow),
        skips=options.get("errors") == "skip",
    )
    return _batches(kind, [tokenizer], corpus, options)


def pair_batches(
    tokenizer: Tokenizer | StrPath,
    source: Inputs | None = None,
    target: Paths | None = None,
    *,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    target_tokenizer: Tokenizer | StrPath | None = None,
    target_field: str | int | None = None,
    target_lang: str | None = None,
    min_length: int = 0,
    max_length: int | None = None,
    pad_to_multiple_of: int = 1,
    bos: bool = False,
    eos: bool = True,
    decoder_start_id: int | None = None,
    **options: Unpack[BatchOptions],
) -> Batches:
    """Return batches for an encoder and a decoder: `input_ids`, `attention_mask`, `decoder_input_ids`,
    `decoder_attention_mask` and `labels`, which are the decoder's inputs one step ahead.

    Pairs come from the files `source` and `target`, or from `field` and `target_field` of `source`'s records: by
    default its first two columns. `bos` and `eos` are for the source. The target ends with EOS, and the decoder
    starts from `decoder_start_id`, else the model's own, else BOS, else PAD.
    A pair with a side outside the lengths is left out.
    With `max_tokens`, pairs of like length are grouped, as many as fit in so many tokens on each padded side.
    """
    require_range("min_length", min_length, 0, MAX_LENGTH)
    require_range("max_length", max_length, max(min_length, 1), MAX_LENGTH)
    require_range("pad_to_multiple_of", pad_to_multiple_of, 1, MAX_LENGTH)
    require_range("decoder_start_id", decoder_start_id, 0, MAX_ID)
    corpus = _corpus(source, 2, options, target=listed(target), target_field=target_field)
    kind = PairKind(
        **_shared(corpus, batch_size, bos, eos, options, max_tokens),
        max_tokens=max_tokens,
        min_length=min_length,
        max_length=max_length,
        pad_to_multiple_of=pad_to_multiple_of,
        decoder_start_id=decoder_start_id,
        target_lang=target_lang,
    )
    return _batches(kind, [tokenizer] if target_tokenizer is None else [tokenizer, target_tokenizer], corpus, options)


def causal_batches(
    tokenizer: Tokenizer | StrPath,
    source: Inputs | None = None,
    *,
    batch_size: int,
    length: int,
    bos: bool = False,
    eos: bool = True,
    **options: Unpack[BatchOptions],
) -> Batches:
    """Documents packed end to end into rows of `length`: `input_ids`, `labels`, `position_ids`, `document_ids`, and a
    false `use_cache`. With those and no attention mask, a model of transformers keeps the documents apart.

    `labels` are not shifted, and are -100 at each document's first token. `position_ids` start again at each
    document and each row. `document_ids` number a row's documents from 1, and are 0 in the last row's padding.
    """
    require_range("length", length or 0, 1, MAX_LENGTH)
    corpus = _corpus(source, 1, options, is_joined=True)
    kind = CausalKind(**_shared(corpus, batch_size, bos, eos, options), length=length)
    return _batches(kind, [tokenizer], corpus, options)


def _shared(
    corpus: Corpus,
    batch_size: int | None,
    bos: bool,
    eos: bool | None,
    options: BatchOptions,
    max_tokens: int | None = None,
) -> dict[str, Any]:
    if batch_size is None and max_tokens is None:
        raise UsageError("a batch needs a size; give batch_size")
    if max_tokens and options.get("drop_last"):
        raise UsageError("batches under max_tokens differ in size anyway; leave out drop_last")
    require_range("batch_size", batch_size, 1, MAX_LENGTH)
    require_range("max_tokens", max_tokens, 1, 1 << 40)
    require_range("pad_id", options.get("pad_id"), 0, MAX_ID)
    defaults = {
        "drop_last": False,
        "add_special_tokens": True,
        "literal_special": None,
        "pad_id": None,
        "dropout": None,
    }
    chosen = {name: options.get(name, default) for name, default in defaults.items()}
    chosen["allow_special"] = listed(options.get("allow_special"))
    templates = (table.get("template", corpus.settings.template) for table in tables_in(corpus.settings.inputs))
    chosen["templates"] = frozenset(filter(None, templates))
    return {"batch_size": batch_size, "bos": bos, "eos": eos, "is_stored": bool(corpus.stored), **chosen}


def _corpus(source: Inputs | None, each: int, options: Any, *, is_joined: bool = False, **flags: Any) -> Corpus:
    """The `options` gain those of a config file."""
    for name in options.keys() - BatchOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {name!r}")
    items, divide, given = options.get("texts"), options.get("divide"), options.keys() - {"errors"}
    require_choice("divide", divide or "files", ("files", "documents"))
    if (source is None) == (items is None) or isinstance(items, str):
        raise UsageError("give either the paths of files, or texts= with an iterable of texts")
    if items is not None and (given & {*INPUT_FLAGS} or flags.get("target") or flags.get("target_field")):
        raise UsageError("texts are taken as they are; leave out the options for reading files")
    if items is not None and (divide == "files" or "weights" in given):
        raise UsageError("weights and divide need files whose sizes are known; save the texts to files")
    with allowing_lossy(bool(options.get("allow_lossy"))):
        mixture = _mixture(source, options) if items is None else {}
        reading = {name: value for name, value in options.items() if name in INPUT_FLAGS}
        settings = EncodeSettings(**mixture, **reading, **flags)
        corpus = Corpus(settings, items, each, divide=divide)
        if stored := _stored(corpus):
            for name in sorted(given & {"dropout", "literal_special", *INPUT_FLAGS}):
                raise UsageError(f"{stored[0].source.name} is encoded already; leave out {name}")
            return replace(corpus, stored=stored, origin=options.get("origin"))
    if "origin" in given:
        raise UsageError("origin chooses among the documents of a stored dataset; for text, name its files")
    if each == 2 and items is None and not settings.has_pairs:
        if settings.field is not None:
            raise UsageError("a pair has two sides; give target_field too, or a target file")
        corpus = replace(corpus, settings=replace(settings, field=1, target_field=2))
    return replace(corpus, is_unit_implied=is_joined and items is None and not (settings.unit or settings.separator))


def _mixture(source: Any, options: Any) -> dict[str, Any]:
    """Return the settings that say which inputs there are, and how much of each is taken."""
    if isinstance(source, str | os.PathLike) and str(source).endswith(".toml") and "input_format" not in options:
        values = read_config(os.fspath(source), "encode", EncodeSettings, options.keys())
        if not values.get("inputs"):
            raise UsageError(f'{source} names no input; add [[source]], and below it path = "..."')
        if values.get("val_fraction"):
            stop(f"{source} holds out documents, which these batches would train on; give what it encodes", UsageError)
        options.update({name: value for name, value in values.items() if name in _OF_TEXT})
        mixture = {name: value for name, value in values.items() if name in _OF_A_MIXTURE}
    elif isinstance(source, Mapping) and "path" not in source:
        amounts = ((path, "budget" if isinstance(value, str) else "weight", value) for path, value in source.items())
        mixture = {"inputs": [{"path": path, key: value} for path, key, value in amounts]}
    else:
        mixture = {"inputs": source}
    is_listed = isinstance(inputs := mixture["inputs"], str | os.PathLike | Mapping | Sequence)
    if not (is_listed and inputs and all(isinstance(one, str | os.PathLike | Mapping) for one in listed(inputs))):
        raise UsageError("expected a path or a list of paths; give texts that are in memory as texts=")
    if (weights := options.get("weights")) is None:
        return mixture
    paths = list(map(os.path.normpath, paths_in(inputs)))
    if isinstance(weights, Mapping):
        by_path = {os.path.normpath(path): weight for path, weight in weights.items()}
        for path in by_path.keys() - paths:
            raise UsageError(f"weights names {path}, which is not one of the paths; list it among them too")
        weights = [by_path.get(path, 1) for path in paths]
    if not isinstance(weights, Iterable) or isinstance(weights, str) or len(weights := list(weights)) != len(paths):
        raise UsageError(f"weights needs a number for each of the {plural(len(paths), 'path')}; give a list or a dict")
    return mixture | {
        "inputs": [{**table, "weight": one} for table, one in zip(tables_in(inputs), weights, strict=True)]
    }


def _stored(corpus: Corpus) -> list[IdFile]:
    """Open the paths if they are encoded, and not said to be text. Held-out shards are read only if they are named."""
    settings, paths = corpus.settings, paths_in(corpus.settings.inputs)
    if settings.has_pairs or settings.input_format or settings.field is not None or settings.glob:
        return []
    found = dict(zip(holding_datasets(paths), paths, strict=True))
    if len(found) > 1:
        raise UsageError(f"{found[True]} is encoded already, and {found[False]} is not; give only one kind")
    files = open_id_files(paths, None) if True in found else []
    for file in files:
        is_chat = "chat" in file.settings and file.format.holds_columns  # the other formats have no labels
        if corpus.holds != (held := "pairs" if "target" in file.settings else "chat" if is_chat else "text"):
            raise UsageError(f"{file.listing.path if file.listing else file.source.name} is a dataset of {_USES[held]}")
    return for_training(files, paths)


def _batches(kind: BatchKind, names: list[Tokenizer | StrPath], corpus: Corpus, options: BatchOptions) -> Batches:
    tokenizers = [name if isinstance(name, Tokenizer) else Tokenizer(load_tokenizer(name)) for name in names]
    if corpus.options.errors == "bytes" and not all(tokenizer._pipeline.carries_bytes for tokenizer in tokenizers):
        raise UsageError('errors="bytes" needs a tokenizer with a token for every byte; use "replace" or "skip"')
    if (options.get("rank") is None) != (options.get("world_size") is None):
        raise UsageError("rank and world_size go together; give both")
    shuffle, seed, is_lossy = options.get("shuffle") or 0, options.get("seed") or 0, bool(options.get("allow_lossy"))
    require_range("world_size", options.get("world_size"), 1, 1 << 24)
    require_range("rank", options.get("rank"), 0, (options.get("world_size") or 1) - 1)
    require_range("shuffle", shuffle, 0, 1 << 32)
    require_range("the seed", seed, *SEEDS)
    require_range("jobs", options.get("jobs"), 1, 1 << 16)
    rank = None if options.get("rank") is None else RankShare(int(options["rank"]), int(options["world_size"]))
    road = Road(kind, corpus, tokenizers, shuffle is True or int(shuffle), int(seed), options.get("jobs"))
    task = road.task(0)
    with allowing_lossy(is_lossy):
        targets = (
            other_tokenizers(corpus.stored, task.target.pipeline, of_targets=True) if isinstance(task, PairTask) else ()
        )
        for problem in (*other_tokenizers(corpus.stored, task.pipeline), *targets):
            stop(f"{problem}; give that one", UsageError)
        corpus = corpus.weighted(task)
    is_parted = shuffle or corpus.weights or corpus.divides_files
    if isinstance(kind, CausalKind) and corpus.is_unit_implied and is_parted and not kind.dropout:
        ranks = (rank or pytorch.rank() or WHOLE)[1] if corpus.divides_files else 1
        sizes = part_sizes(corpus.sources(), corpus.options, kind.length, ranks, is_weighted=bool(corpus.weights))
        corpus = replace(corpus, part_sizes=sizes)
    with allowing_lossy(is_lossy):
        (road := replace(road, corpus=corpus)).open()
    return Batches(road, rank, is_lossy=is_lossy)
