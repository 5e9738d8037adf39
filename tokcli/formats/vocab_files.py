"""vocab.json with merges.txt, and vocab.txt: read with their companion or with a preset, and written.

Bare files hold no split rule, so one of those two supplies it.
"""

import os
import zlib
from dataclasses import replace

from tokcli.core.errors import TokenizerError, flag, quote, stop
from tokcli.engine.models.base import Model
from tokcli.engine.models.bpe import WORD_END, Bpe, FastBpe
from tokcli.engine.models.wordpiece import WordPiece
from tokcli.engine.pipeline.definition import Definition
from tokcli.engine.pipeline.moses import Moses
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.presets import PRESETS, READABLE, Preset, bytes_split_by, wrapping
from tokcli.engine.pipeline.spec import Json, Spec
from tokcli.formats.bare_files import Merges, read_merges, read_vocab, splittable_merges, vocab_json
from tokcli.formats.class_pipelines import class_components, with_bos_and_eos, with_class_template, with_components
from tokcli.formats.codes import read_codes, read_codes_with_companion
from tokcli.formats.companion import SUFFIX, companion_file, read_companion, with_companion
from tokcli.formats.directory import refuse_python_class
from tokcli.formats.hf_config import Config, read_config
from tokcli.formats.model_json import checked_merge_ids, model_json, read_model
from tokcli.formats.registry import Export, Format, cannot_hold, filler, kind_of, tokens_by_id
from tokcli.formats.text_files import directory_of, naming, read_whole
from tokcli.storage import files

_FAMILIES = ("bert", "clip", "gpt2", "mpnet", "qwen2", "roberta", "whisper", "xlm")
_PRESET_OF = {"mpnet": "bert", "whisper": "gpt2"}
# The CRC-32 of the first thousand merges.
_KNOWN_MERGES = {0x562466B7: "gpt2", 0xE3209583: "qwen2", 0xF50BADEF: "clip"}


def assemble(vocab_path: str | None, merges: Merges | None, preset_name: str | None, pattern: str | None) -> Definition:
    directory = os.path.dirname(merges.path if merges else vocab_path or "")
    config = read_config(directory)
    if not (preset_name or pattern):
        refuse_python_class(directory or ".", config, [os.path.basename(vocab_path or "")])
    vocab = read_vocab(vocab_path, specials=PRESETS["xlm"].specials if merges else ()) if vocab_path else {}
    is_counted = not str(vocab_path).lower().endswith(".json")
    family = preset_name or ("gpt2" if pattern else _family(directory, config, vocab, merges, is_counted))
    if merges and (family == "codes" or (family == "fastbpe" and not _has_every_token(vocab, merges))):
        return read_codes(merges, vocab)
    if not vocab_path:
        assert merges
        raise TokenizerError(
            f"{merges.path} is half of a tokenizer; give the merges as {flag('-t')} and the vocabulary as "
            f"{flag('--vocab')}"
        )
    preset = PRESETS[family] if preset_name else _configured(family, config)
    if pattern:
        preset = replace(
            preset, components=preset.components | {"pre_tokenizer": bytes_split_by(pattern)["pre_tokenizer"]}
        )
    if (preset.model == "wordpiece") != (merges is None):
        needs = "takes no merges" if merges else "needs a merges file too"
        raise TokenizerError(f"{vocab_path}: this kind of tokenizer {needs}; choose another {flag('--preset')}")

    if family == config.family and not preset_name:
        config = config.with_class_roles()
    roles = preset.roles | config.roles
    definition = Definition(_model(preset, vocab, merges, roles), preset.components, roles=preset.roles)
    if preset.model == "fastbpe":
        lowercase = config.settings.get("do_lowercase_and_remove_accent", True)
        definition = replace(definition, segmenter=Moses(str(config.settings.get("moses_lang", "en")), bool(lowercase)))
    definition = config.apply(definition, preset.specials)
    with naming(vocab_path):
        if family == "mpnet":
            return with_class_template(definition, family)
        if family in ("gpt2", "qwen2") and not preset_name:
            return with_bos_and_eos(definition, config, adds_bos=False)
        if family == "roberta":  # the class goes by these two roles, which as a rule are BOS and EOS too
            roles |= {role: roles[other] for role, other in (("bos", "cls"), ("eos", "sep")) if roles.get(other)}
        return with_components(definition, post_processor=wrapping(preset, roles, Pipeline(definition).token_to_id))


def _model(preset: Preset, vocab: dict[str, int], merges: Merges | None, roles: dict[str, str | None]) -> Model:
    if merges is None:
        return WordPiece(vocab, unk_token=roles["unk"] or "[UNK]", prefix="##", max_word_length=100)
    if preset.model == "fastbpe":
        return FastBpe(vocab, merges.pairs(), roles["unk"] or "<unk>")
    lines = [" ".join(pair) for pair in merges.pairs()] if merges.have_counts else merges.lines
    return Bpe(vocab, checked_merge_ids(vocab, lines, "", merges.place), **preset.model_options)


def _family(directory: str, config: Config, vocab: dict[str, int], merges: Merges | None, is_counted: bool) -> str:
    declared = config.class_name or config.model_type
    if config.family in _FAMILIES:
        return str(config.family)
    if not declared and merges is None and {"[UNK]", "[CLS]", "[SEP]"} <= vocab.keys():
        return "bert-cased" if not config.settings and _has_capitals(vocab) else "bert"
    if not declared and merges:
        known = _KNOWN_MERGES.get(zlib.crc32("\n".join(merges.lines[:1000]).encode()))
        is_codes = merges.have_counts or any(WORD_END in line for line in merges.lines)
        if not known and is_codes and (not vocab or (merges.header and is_counted)):
            return "codes"
        if known or merges.have_counts or ("<special0>" in vocab and "a</w>" in vocab):
            return "roberta" if known == "gpt2" and vocab.get("<s>") == 0 else known or "xlm"
    if not vocab:
        return "gpt2"  # whichever it is, the vocabulary has to be asked for first
    what = "the class" if config.class_name else "the model type"
    problem = (
        f"tokcli cannot run {what} {quote(declared)} from these files" if declared else "nothing says how to split text"
    )
    raise TokenizerError(f"{directory or '.'}: {problem}; name the rule with {flag('--preset')} {'|'.join(READABLE)}")


def _has_every_token(vocab: dict[str, int], merges: Merges) -> bool:
    return all({left, right, left + right} <= vocab.keys() for left, right in merges.pairs())


def _has_capitals(vocab: dict[str, int]) -> bool:
    return any("A" <= token <= "Z" for token in vocab if len(token) == 1)


def _configured(family: str, config: Config) -> Preset:
    """Return the family's preset, with the switches of tokenizer_config.json."""
    preset = PRESETS[_PRESET_OF.get(family, family)]
    if family == "mpnet":
        preset = replace(preset, specials=(), roles={}, wrap=None)
    if family in ("bert-cased", "xlm", "fastbpe"):
        return preset
    return replace(preset, components=class_components(family, config.settings, []))


def read_vocab_merges(path: str, data: bytes, **hints: str | None) -> Definition:
    return _read_bare(path, data, read_merges(path, data), **hints)


def read_vocab_txt(path: str, data: bytes, **hints: str | None) -> Definition:
    return _read_bare(path, data, None, **hints)


def read_vocab_json(path: str, data: bytes, **hints: str | None) -> Definition:
    merges = os.path.join(directory_of(path), "merges.txt")
    if not files.is_file(merges):
        raise TokenizerError(
            f"{path} has no merges.txt beside it; name the merges, and give this file as {flag('--vocab')}"
        )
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
