"""A whole tokenizer from bare files, which hold no split rule. A preset supplies it."""

import os
import zlib
from dataclasses import replace

from tokcli.errors import TokenizerError, quote
from tokcli.formats.directory import refuse_python_class
from tokcli.formats.hf.bare_files import Merges, read_vocab
from tokcli.formats.hf.classes.overrides import with_bos_and_eos, with_class_template, with_components
from tokcli.formats.hf.classes.pipelines import class_components
from tokcli.formats.hf.config import Config, read_config
from tokcli.formats.hf.model_json import checked_merge_ids
from tokcli.formats.text_files import naming
from tokcli.models.base import Model
from tokcli.models.bpe import Bpe
from tokcli.models.fastbpe import WORD_END, FastBpe
from tokcli.models.wordpiece import WordPiece
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.presets import PRESETS, READABLE, Preset, bytes_split_by, wrapping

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
        from tokcli.formats.codes.merges import read_codes

        return read_codes(merges, vocab)
    if not vocab_path:
        assert merges
        raise TokenizerError(
            f"{merges.path} is half of a tokenizer; give the merges as -t and the vocabulary as --vocab"
        )
    preset = PRESETS[family] if preset_name else _configured(family, config)
    if pattern:
        preset = replace(
            preset, components=preset.components | {"pre_tokenizer": bytes_split_by(pattern)["pre_tokenizer"]}
        )
    if (preset.model == "wordpiece") != (merges is None):
        needs = "takes no merges" if merges else "needs a merges file too"
        raise TokenizerError(f"{vocab_path}: this kind of tokenizer {needs}; choose another --preset")

    if family == config.family and not preset_name:
        config = config.with_class_roles()
    roles = preset.roles | config.roles
    definition = Definition(_model(preset, vocab, merges, roles), preset.components, roles=preset.roles)
    if preset.model == "fastbpe":
        from tokcli.pipeline.moses import Moses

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
    raise TokenizerError(f"{directory or '.'}: {problem}; name the rule with --preset {'|'.join(READABLE)}")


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
