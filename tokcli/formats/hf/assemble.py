"""A whole tokenizer from bare files, which hold no split rule. A preset supplies it."""

import os
import zlib
from dataclasses import replace

from tokcli.errors import TokenizerError, quote
from tokcli.formats.hf.bare_files import Merges, read_vocab
from tokcli.formats.hf.config import Config, read_config
from tokcli.formats.hf.model_json import checked_merge_ids
from tokcli.formats.text_files import naming, parse_json, read_utf8
from tokcli.models.base import Model
from tokcli.models.bpe import Bpe
from tokcli.models.fastbpe import WORD_END, FastBpe
from tokcli.models.wordpiece import WordPiece
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.presets import PRESETS, READABLE, Preset, bytes_split_by, template_around, wrapping
from tokcli.pipeline.spec import Json, Spec
from tokcli.storage import files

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


def assemble(vocab_path: str | None, merges: Merges | None, preset_name: str | None, pattern: str | None) -> Definition:
    directory = os.path.dirname(merges.path if merges else vocab_path or "")
    config = read_config(directory)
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


def _family(directory: str, config: Config, vocab: dict[str, int], merges: Merges | None, is_counted: bool) -> str:
    declared = config.settings.get("tokenizer_class") or _model_type(directory)
    name = str(declared).lower().removesuffix("fast").removesuffix("tokenizer")
    if name in _FAMILIES:
        return _FAMILIES[name]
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
    problem = f"the tokenizer class {quote(declared)} is unknown" if declared else "nothing says how to split text"
    raise TokenizerError(f"{directory or '.'}: {problem}; name the rule with --preset {'|'.join(READABLE)}")


def _has_every_token(vocab: dict[str, int], merges: Merges) -> bool:
    return all({left, right, left + right} <= vocab.keys() for left, right in merges.pairs())


def _has_capitals(vocab: dict[str, int]) -> bool:
    return any("A" <= token <= "Z" for token in vocab if len(token) == 1)


def _model_type(directory: str) -> str | None:
    path = os.path.join(directory, "config.json")
    if not files.is_file(path):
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


def with_config(definition: Definition, directory: str, name: str) -> Definition:
    """A model directory is run as transformers runs it, where that takes no more than its config."""
    config = read_config(directory)
    if not config.settings or not name.endswith(".model"):
        return definition
    declared = config.settings.get("tokenizer_class")
    if not str(declared).startswith(("Llama", "Gemma", "PreTrained", "None")):
        problem = f"its class {quote(declared)} may give other ids than {name} does"
        raise TokenizerError(f"{directory}: {problem}; name that file to have SentencePiece's")
    pipeline = Pipeline(config.apply(replace(definition, dialect=None)))
    wanted = {role: config.settings.get(f"add_{role}_token", role == "bos") for role in ("bos", "eos")}
    ids = [pipeline.role_id(role) if wanted[role] else None for role in wanted]
    template = template_around(*({} if id_ is None else {pipeline.tokens[id_]: id_} for id_ in ids))
    return replace(pipeline.definition, components=definition.components | {"post_processor": template})
