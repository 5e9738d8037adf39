"""The three ways to make a stream of batches."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Unpack, cast

from tokcli.api.batches import stream as pytorch
from tokcli.api.batches.corpus import Corpus
from tokcli.api.batches.feed import RankShare, part_sizes
from tokcli.api.batches.kinds import BatchKind, CausalKind, PaddedKind, PairKind
from tokcli.api.batches.stored import StoredDataset
from tokcli.api.batches.stream import Batches
from tokcli.api.tokenizer import Tokenizer, load
from tokcli.core.errors import UsageError, allowing_lossy, plural, require_choice, require_range
from tokcli.core.limits import LIMITS
from tokcli.corpus.options import ReadingOptions, read_options
from tokcli.dataset.files import holds_dataset
from tokcli.engine.kernels.rows import MAX_LENGTH
from tokcli.engine.kernels.windows import SIDES
from tokcli.engine.pipeline.spec import MAX_ID
from tokcli.jobs.inputs import weight_of
from tokcli.jobs.settings import listed
from tokcli.rows.fit import OVERFLOWS, LengthRule
from tokcli.storage.files import StrPath
from tokcli.storage.urls import is_url

Paths = StrPath | Sequence[StrPath]

_DEFAULT_SHUFFLE = 10_000


class BatchOptions(ReadingOptions, total=False):
    """What every kind of batch takes, besides the command line's input flags."""

    texts: Iterable[Any]  # in place of files: strings, pairs of strings, or conversations
    glob: str
    weights: Sequence[float] | Mapping[Any, float]  # for each path, how often its documents come on average
    divide: Literal[
        "files", "documents"
    ]  # whether ranks and workers read parts of the files, or take documents in turn
    shuffle: int  # how many documents are shuffled at a time; files are shuffled too. True is 10,000
    seed: int
    rank: int  # with `world_size`; by default, those of torch.distributed if it is running
    world_size: int
    drop_last: bool  # leave out a last batch that is not full
    add_special_tokens: bool
    literal_special: bool  # True settles that special tokens in the text are text, as they are by default
    allow_special: str | Sequence[str]  # the special tokens that the text may spell, or "all"
    allow_lossy: bool
    pad_id: int  # by default PAD, else EOS
    dropout: float
    jobs: int


def padded_batches(
    tokenizer: Tokenizer | StrPath,
    source: Paths | None = None,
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
    **options: Unpack[BatchOptions],
) -> Batches:
    """Return a row for each document, padded to the longest of its batch: `input_ids` and `attention_mask`.

    With `chat`, the documents are conversations, and there are `labels` too. With `max_tokens`, documents of like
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
    if not chat and (chat_template is not None or tools is not None):
        raise UsageError("chat_template and tools are for conversations; add chat=True")
    if chat and (options.get("dropout") or options.get("errors") == "bytes"):
        raise UsageError('conversations take neither dropout nor errors="bytes"; leave it out')
    corpus = _corpus(source, None, 1, options, is_joined=bool(pack) and not chat, whole_records=chat)
    if corpus.stored and (chat_template is not None or tools is not None):
        raise UsageError(f"{corpus.paths[0]} is encoded already; leave out chat_template and tools")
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
        skips=options.get("errors") == "skip",
    )
    return _batches(kind, [tokenizer], corpus, options)


def pair_batches(
    tokenizer: Tokenizer | StrPath,
    source: Paths | None = None,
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
    if source is not None and target is None and target_field is None and not _is_stored(source, options):
        if "field" in options:
            raise UsageError("a pair has two sides; give target_field too, or a target file")
        options, target_field = options | {"field": "1"}, 2
    corpus = _corpus(source, target, 2, options, target_field=None if target_field is None else str(target_field))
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
    source: Paths | None = None,
    *,
    batch_size: int,
    length: int,
    bos: bool = False,
    eos: bool = True,
    **options: Unpack[BatchOptions],
) -> Batches:
    """Documents packed end to end into rows of `length`: `input_ids`, `attention_mask`, `labels`, `position_ids`
    and `document_ids`.

    `labels` are not shifted, and are -100 at each document's first token. `position_ids` start again at each
    document and each row. `document_ids` number a row's documents from 1, and are 0 in the last row's padding.
    """
    require_range("length", length or 0, 1, MAX_LENGTH)
    corpus = _corpus(source, None, 1, options, is_joined=True)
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
        "template": None,
        "pad_id": None,
        "dropout": None,
    }
    chosen = {name: options.get(name, default) for name, default in defaults.items()}
    chosen["allow_special"] = listed(options.get("allow_special"))
    return {"batch_size": batch_size, "bos": bos, "eos": eos, "is_stored": corpus.stored is not None, **chosen}


def _corpus(
    source: Paths | None,
    target: Paths | None,
    each: int,
    options: BatchOptions,
    *,
    is_joined: bool = False,
    **more: Any,
) -> Corpus:
    for name in options.keys() - BatchOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {name!r}")
    reading = {name: value for name, value in options.items() if name in ReadingOptions.__annotations__}
    items, glob = options.get("texts"), options.get("glob")
    if (source is None) == (items is None) or isinstance(items, str):
        raise UsageError("give either the paths of files, or texts= with an iterable of texts")
    if items is not None and (target is not None or glob or reading.keys() - {"errors"} or more.get("target_field")):
        raise UsageError("texts are taken as they are; leave out the options for reading files")
    is_unit_implied = is_joined and items is None and not (reading.get("unit") or reading.get("separator"))
    # The stops for training come with the first loop, since an old position that is restored before it goes on.
    chosen = replace(
        read_options(cast(ReadingOptions, reading)), block_size=LIMITS.counted_block, for_training=False, **more
    )
    paths, stored = _paths(source), None
    if target is None and not chosen.target_field and _is_stored(source, options):
        if needless := sorted(options.keys() & {"dropout", "literal_special"} | reading.keys() - {"errors"}):
            raise UsageError(f"{paths[0]} is encoded already; leave out {needless[0]}")
        with allowing_lossy(bool(options.get("allow_lossy"))):
            stored = StoredDataset.open(paths, "pairs" if each == 2 else "chat" if chosen.whole_records else "text")
    elif is_unit_implied:
        chosen = replace(chosen, unit="file")
    weights, divide = _weights(options.get("weights"), paths), options.get("divide")
    require_choice("divide", divide or "files", ("files", "documents"))
    if weights and divide == "documents":
        raise UsageError('sources with weights are always divided by their files; leave out divide="documents"')
    corpus = Corpus(paths, _paths(target), [glob] if glob else [], chosen, items, each, stored, weights)
    corpus = replace(corpus, is_unit_implied=is_unit_implied and not stored)
    # Files on a disk are divided by documents unless that is asked for, since programs rely on those batches.
    if divide == "documents" or not (divide or weights or stored or any(map(is_url, paths))):
        return corpus
    if items is None and corpus.is_repeatable:
        return replace(corpus, divides_files=True)
    if divide or weights:
        raise UsageError("weights and divide need files whose sizes are known; save the texts to files")
    return corpus


def _weights(given: Sequence[float] | Mapping[Any, float] | None, paths: list[str]) -> tuple[float, ...]:
    if given is None:
        return ()
    if isinstance(given, Mapping):
        by_path = {os.path.normpath(path): weight for path, weight in given.items()}
        for path in by_path.keys() - set(map(os.path.normpath, paths)):
            raise UsageError(f"weights names {path}, which is not one of the paths; list it among them too")
        given = [by_path.get(os.path.normpath(path), 1) for path in paths]
    if not isinstance(given, Iterable) or isinstance(given, str) or len(given := list(given)) != len(paths):
        raise UsageError(f"weights needs a number for each of the {plural(len(paths), 'path')}; give a list or a dict")
    return tuple(map(weight_of, given))


def _is_stored(source: Paths | None, options: BatchOptions) -> bool:
    """Tell whether the paths are of a dataset that `encode` wrote. One that is said to be text is read as text."""
    if source is None or options.keys() & {"input_format", "field", "glob"}:
        return False
    found = {holds_dataset(path): path for path in _paths(source)}
    if len(found) > 1:
        raise UsageError(f"{found[True]} is encoded already, and {found[False]} is not; give only one kind")
    return True in found


def _paths(paths: Paths | None) -> list[str]:
    if paths is None:
        return []
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not (isinstance(given, Sequence) and given and all(isinstance(path, str | os.PathLike) for path in given)):
        raise UsageError("expected a path or a list of paths; give texts that are in memory as texts=")
    return [os.fspath(path) for path in given]


def _batches(kind: BatchKind, names: list[Tokenizer | StrPath], corpus: Corpus, options: BatchOptions) -> Batches:
    tokenizers = [name if isinstance(name, Tokenizer) else load(name) for name in names]
    if corpus.options.errors == "bytes" and not all(tokenizer._pipeline.carries_bytes for tokenizer in tokenizers):
        raise UsageError('errors="bytes" needs a tokenizer with a token for every byte; use "replace" or "skip"')
    if (options.get("rank") is None) != (options.get("world_size") is None):
        raise UsageError("rank and world_size go together; give both")
    rank, world_size = (options["rank"], options["world_size"]) if options.get("rank") is not None else pytorch.rank()
    shuffle, seed = options.get("shuffle") or 0, options.get("seed") or 0
    require_range("world_size", world_size, 1, 1 << 24)
    require_range("rank", rank, 0, world_size - 1)
    require_range("shuffle", shuffle, 0, 1 << 32)
    require_range("the seed", seed, -(1 << 63), (1 << 64) - 1)
    require_range("jobs", options.get("jobs"), 1, 1 << 16)
    is_divided = shuffle or world_size > 1 or corpus.weights
    if isinstance(kind, CausalKind) and corpus.is_unit_implied and is_divided and not kind.dropout:
        sizes = part_sizes(corpus.sources(), corpus.options, kind.length, world_size, is_weighted=bool(corpus.weights))
        corpus = replace(corpus, part_sizes=sizes)
    return Batches(
        kind,
        corpus,
        tokenizers,
        shuffle=_DEFAULT_SHUFFLE if shuffle is True else int(shuffle),
        seed=int(seed),
        share=RankShare(int(rank), int(world_size)),
        jobs=options.get("jobs"),
        is_share_assumed=options.get("rank") is None,
        is_lossy=bool(options.get("allow_lossy")),
    )
