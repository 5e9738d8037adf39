"""A whole tokenizer from bare files, which hold no split rule. A preset supplies it."""

import os
import zlib
from dataclasses import replace

from tokcli.errors import TokenizerError, quote
from tokcli.formats.bare_files import Merges, read_merges, read_vocab
from tokcli.formats.config import Config, read_config
from tokcli.formats.model_json import checked_merge_ids
from tokcli.formats.text_files import naming, parse_json, read_utf8
from tokcli.models.base import Model
from tokcli.models.bpe import Bpe
from tokcli.models.fastbpe import FastBpe
from tokcli.models.wordpiece import WordPiece
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.presets import PRESETS, READABLE, Preset, wrapping
from tokcli.pipeline.spec import Json, Spec

# By transformers' class or model type, in lower case and without "Tokenizer" or "Fast".
_FAMILIES = {
    **dict.fromkeys(("gpt2", "gpt_neo", "gptj", "codegen"), "gpt2"),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), "qwen2"),
    **dict.fromkeys(("roberta", "bart", "longformer", "led"), "roberta"),
    **dict.fromkeys(("bert", "distilbert", "electra", "mobilebert", "convbert", "squeezebert"), "bert"),
    "clip": "clip",
    "xlm": "xlm",
}
# The CRC-32 of the first thousand merges.
_KNOWN_MERGES = {0x562466B7: "gpt2", 0xE3209583: "qwen2", 0xF50BADEF: "clip"}


def assemble(vocab_path: str, merges_path: str | None, preset_name: str | None) -> Definition:
    directory = os.path.dirname(merges_path or vocab_path)
    config = read_config(directory)
    merges = read_merges(merges_path) if merges_path else None
    vocab = read_vocab(vocab_path, counted=merges is not None)
    preset = PRESETS[preset_name] if preset_name else _configured(_family(directory, config, vocab, merges), config)
    if (preset.model == "wordpiece") != (merges is None):
        needs = "takes no merges" if merges else "needs a merges file too"
        raise TokenizerError(f"{vocab_path}: this kind of tokenizer {needs}; choose another --preset")

    roles = preset.roles | config.roles
    definition = Definition(_model(preset, vocab, merges, roles), preset.components, roles=preset.roles)
    if preset.model == "fastbpe":
        from tokcli.pipeline.moses import Moses

        lowercase = config.settings.get("do_lowercase_and_remove_accent", True)
        definition = replace(definition, segmenter=Moses(str(config.settings.get("moses_lang", "en")), bool(lowercase)))
    definition = config.apply(definition, preset.specials)
    with naming(vocab_path):
        post_processor = wrapping(preset, roles, Pipeline(definition).token_to_id)
    return replace(definition, components=definition.components | {"post_processor": post_processor})


def _model(preset: Preset, vocab: dict[str, int], merges: Merges | None, roles: dict[str, str | None]) -> Model:
    if merges is None:
        return WordPiece(vocab, unk_token=roles["unk"] or "[UNK]", prefix="##", max_word_length=100)
    if preset.model == "fastbpe":
        return FastBpe(vocab, merges.pairs(), roles["unk"] or "<unk>")
    lines = [" ".join(pair) for pair in merges.pairs()] if merges.have_counts else merges.lines
    return Bpe(vocab, checked_merge_ids(vocab, lines, "", merges.place), **preset.model_options)


def _family(directory: str, config: Config, vocab: dict[str, int], merges: Merges | None) -> str:
    declared = config.settings.get("tokenizer_class") or _model_type(directory)
    name = str(declared).lower().removesuffix("fast").removesuffix("tokenizer")
    if name in _FAMILIES:
        return _FAMILIES[name]
    if not declared and merges is None and {"[UNK]", "[CLS]", "[SEP]"} <= vocab.keys():
        return "bert-cased" if not config.settings and _has_capitals(vocab) else "bert"
    if not declared and merges:
        known = _KNOWN_MERGES.get(zlib.crc32("\n".join(merges.lines[:1000]).encode()))
        if known or merges.have_counts or ("<special0>" in vocab and "a</w>" in vocab):
            return "roberta" if known == "gpt2" and vocab.get("<s>") == 0 else known or "xlm"
    problem = f"the tokenizer class {quote(declared)} is unknown" if declared else "nothing says how to split text"
    raise TokenizerError(f"{directory or '.'}: {problem}; name the rule with --preset {'|'.join(READABLE)}")


def _has_capitals(vocab: dict[str, int]) -> bool:
    return any("A" <= token <= "Z" for token in vocab if len(token) == 1)


def _model_type(directory: str) -> str | None:
    path = os.path.join(directory, "config.json")
    if not os.path.isfile(path):
        return None
    with naming(path):
        return Spec(parse_json(read_utf8(path)), "").optional("model_type", str)


def _configured(family: str, config: Config) -> Preset:
    """The family's preset, with the switches of tokenizer_config.json."""
    preset, settings = PRESETS[family], config.settings
    changes: Json = {}
    if preset.model == "wordpiece":
        switches = {"lowercase": "do_lower_case", "handle_chinese_chars": "tokenize_chinese_chars"}
        chosen = {key: settings[name] for key, name in switches.items() if name in settings}
        changes["normalizer"] = (
            preset.components["normalizer"] | chosen | {"strip_accents": settings.get("strip_accents")}
        )
    elif settings.get("add_prefix_space") and family in ("gpt2", "roberta"):
        changes["pre_tokenizer"] = preset.components["pre_tokenizer"] | {"add_prefix_space": True}
    elif settings.get("add_prefix_space") and family == "qwen2":
        split, byte_level = preset.components["pre_tokenizer"]["pretokenizers"]
        stages = [split, byte_level | {"add_prefix_space": True}]
        changes["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": stages}
    if family == "gpt2" and settings.get("add_bos_token"):
        preset = replace(preset, wrap="bos")
    return replace(preset, components=preset.components | changes)
