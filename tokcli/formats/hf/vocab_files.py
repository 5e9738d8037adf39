"""vocab.json with merges.txt, and vocab.txt: read with their companion or with a preset, and written."""

import os
from dataclasses import replace

from tokcli.errors import TokenizerError, quote, stop
from tokcli.formats.codes.merges import read_codes_with_companion
from tokcli.formats.companion import SUFFIX, companion_file, read_companion, with_companion
from tokcli.formats.export import Export, Format, cannot_hold, filler, kind_of, tokens_by_id
from tokcli.formats.hf.assemble import assemble
from tokcli.formats.hf.bare_files import Merges, read_merges, read_vocab, splittable_merges, vocab_json
from tokcli.formats.hf.model_json import model_json, read_model
from tokcli.formats.text_files import directory_of, naming, read_whole
from tokcli.models.bpe import Bpe
from tokcli.models.fastbpe import FastBpe
from tokcli.models.wordpiece import WordPiece
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.spec import Json, Spec
from tokcli.storage import files


def read_vocab_merges(path: str, data: bytes, **hints: str | None) -> Definition:
    return _read_bare(path, data, read_merges(path, data), **hints)


def read_vocab_txt(path: str, data: bytes, **hints: str | None) -> Definition:
    return _read_bare(path, data, None, **hints)


def read_vocab_json(path: str, data: bytes, **hints: str | None) -> Definition:
    merges = os.path.join(directory_of(path), "merges.txt")
    if not files.is_file(merges):
        raise TokenizerError(f"{path} has no merges.txt beside it; name the merges, and give this file as --vocab")
    return read_vocab_merges(merges, read_whole(merges), **hints | {"vocab": path})


def _read_bare(
    path: str, data: bytes, merges: Merges | None, preset: str | None, pattern: str | None, vocab: str | None
) -> Definition:
    if not (preset or pattern) and (companion := read_companion(path, data)):
        with naming(path + SUFFIX):
            return _read_with_companion(path, merges, vocab, companion)
    definition = assemble(vocab or _vocab_beside(path) if merges else path, merges, preset, pattern)
    return replace(definition, departs_from_class=bool(preset or pattern))


def _vocab_beside(merges: str) -> str | None:
    directory, base = os.path.split(merges)
    names = (base.replace("codes", "vocab"), base.replace("merges.txt", "vocab.json"), "vocab.json", "encoder.json")
    paths = (os.path.join(directory, name) for name in names if name != base)
    return next(filter(files.is_file, paths), None)


def write_vocab_merges(pipeline: Pipeline, name: str) -> Export:
    model = pipeline.model
    if not isinstance(model, Bpe | FastBpe):
        cannot_hold("merges.txt", f"a {kind_of(model)} model, only BPE")
    lines, losses = splittable_merges(model.merges, "merges.txt")
    merges = "".join(f"{line}\n" for line in ("#version: 0.2", *lines)).encode()
    vocab = model.vocab | {token.content: id_ for id_, token in pipeline.added.items()}
    more: Json = (
        {"model": _settings(pipeline)} if isinstance(model, Bpe) else {"unk_token": model.unk_token, "vocab": vocab}
    )
    contents = {name: merges, "vocab.json": vocab_json(vocab)}
    return Export(contents | companion_file(name, merges, pipeline, **more), losses)


def write_vocab_txt(pipeline: Pipeline, name: str) -> Export:
    if not isinstance(pipeline.model, WordPiece):
        cannot_hold("vocab.txt", f"a {kind_of(pipeline.model)} model, only WordPiece")
    tokens = tokens_by_id(pipeline)
    unfit = {id_ for id_, token in enumerate(tokens) if token and ("\n" in token or token != token.rstrip(" \t\r"))}
    losses = [
        f"vocab.txt cannot hold a line end or a final space, as in {quote(tokens[id_])}" for id_ in sorted(unfit)[:1]
    ]
    lines = (filler(id_) if not token or id_ in unfit else token for id_, token in enumerate(tokens))
    content = "".join(f"{line}\n" for line in lines).encode()
    added = [{"id": id_, **token._asdict()} for id_, token in sorted(pipeline.added.items()) if id_ not in unfit]
    return Export(
        {name: content} | companion_file(name, content, pipeline, model=_settings(pipeline), added_tokens=added), losses
    )


def _read_with_companion(path: str, merges: Merges | None, vocab_path: str | None, spec: Spec) -> Definition:
    if merges and "vocab" in spec.value:
        return read_codes_with_companion(merges, spec)
    vocab = read_vocab(vocab_path or (os.path.join(os.path.dirname(path), "vocab.json") if merges else path))
    if merges:
        _require_same_ids(vocab, spec)
    tables = {"vocab": vocab, "merges": merges.lines} if merges else {"vocab": vocab}
    return with_companion(read_model(Spec(spec.get("model", dict) | tables, "model")), spec)


def _require_same_ids(vocab: dict[str, int], spec: Spec) -> None:
    """The companion's checksum is of the merges, and says nothing of the vocabulary beside them."""
    taken = set(vocab.values())
    for token in spec.children("added_tokens"):
        content, id_ = token.get("content", str), token.get("id", int)
        if vocab.get(content) != id_ and (content in vocab or id_ in taken):
            stop(
                f"it gives {quote(content)} the id {id_}, and the vocabulary beside it does not, so the two may be "
                "of different tokenizers; write both again, or remove this file",
                TokenizerError,
            )
            return


def _settings(pipeline: Pipeline) -> Json:
    return {key: value for key, value in model_json(pipeline.model).items() if key not in ("vocab", "merges")}


_BARE = ("path", "data", "preset", "pattern", "vocab")
VOCAB_JSON = Format(read_vocab_json, takes=_BARE)
VOCAB_MERGES = Format(
    read_vocab_merges, write_vocab_merges, _BARE, holds_model=lambda one: isinstance(one.definition.model, Bpe)
)
VOCAB_TXT = Format(
    read_vocab_txt, write_vocab_txt, _BARE, holds_model=lambda one: isinstance(one.definition.model, WordPiece)
)
