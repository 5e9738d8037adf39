"""tiktoken's rank files: a token in base64 and its rank on each line. The pattern and special tokens are elsewhere."""

import binascii
import hashlib
from dataclasses import replace
from typing import NamedTuple

from tokcli.errors import TokenizerError, UsageError, plural, quote, warn
from tokcli.formats.companion import SUFFIX, companion_file, read_companion, with_companion
from tokcli.formats.export import Export, cannot_hold, kind_of, template_note
from tokcli.formats.ranked import recover_merges
from tokcli.formats.text_files import naming
from tokcli.models.bpe import Bpe
from tokcli.pipeline.added_tokens import AddedToken, with_ids
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.pre_tokenizers import GPT2_PATTERN
from tokcli.pipeline.presets import (
    GPT4_PATTERN,
    GPT4O_PATTERN,
    LLAMA3_PATTERN,
    PRESETS,
    QWEN2_PATTERN,
    byte_level,
    bytes_split_by,
    split,
    stages,
)
from tokcli.pipeline.spec import MAX_ID, Json, refuse
from tokcli.text.byte_alphabet import ALPHABET, unspell
from tokcli.text.pattern import Pattern
from tokcli.text.pattern_syntax import Parser

_END = "<|endoftext|>"
_WHOLE_PATTERNS = (GPT2_PATTERN, GPT4_PATTERN, GPT4O_PATTERN, LLAMA3_PATTERN, QWEN2_PATTERN)  # they leave no gaps
_ANYTHING = r"[\s\S]+"
_LLAMA3_SPECIALS = (
    *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
    *("finetune_right_pad_id", "step_id", "start_header_id", "end_header_id", "eom_id", "eot_id"),
    *("python_tag", "image", *(f"reserved_special_token_{number}" for number in range(2, 246))),
)


class _Known(NamedTuple):
    name: str
    pattern: str
    specials: dict[int, str]
    roles: dict[str, str | None] = PRESETS["gpt2"].roles


# By the SHA-256 of the file.
_KNOWN = {
    "306cd27f03c1a714eca7108e03d66b7dc042abe8c258b44c199a7ed9838dd930": _Known("r50k", GPT2_PATTERN, {50256: _END}),
    "94b5ca7dff4d00767bc256fdd1b27e5b17361d7b8a5f968547f9f23eb70d2069": _Known("p50k", GPT2_PATTERN, {50256: _END}),
    "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7": _Known(
        "cl100k",
        GPT4_PATTERN,
        {
            **dict(enumerate((_END, "<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"), 100257)),
            100276: "<|endofprompt|>",
        },
    ),
    "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d": _Known(
        "o200k", GPT4O_PATTERN, {199999: _END, 200018: "<|endofprompt|>"}
    ),
    # Qwen's generations share these three, and differ in those that follow.
    "b2b1b8dfb5cc5f024bafc373121c6aba3f66f9a5a0269e243470a1de16a33186": _Known(
        "Qwen", QWEN2_PATTERN, dict(enumerate(PRESETS["qwen2"].specials, 151643)), {"bos": None, "eos": _END}
    ),
    "82e9d31979e92ab929cd544440f129d9ecd797b69e327f80f17e1c50d5551b55": _Known(
        "Llama 3",
        LLAMA3_PATTERN,
        {id_: f"<|{name}|>" for id_, name in enumerate(_LLAMA3_SPECIALS, 128000)},
        {"bos": "<|begin_of_text|>", "eos": "<|end_of_text|>", "pad": "<|finetune_right_pad_id|>"},
    ),
}


def read_tiktoken(path: str, data: bytes, preset: str | None, pattern: str | None) -> Definition:
    with naming(path):
        vocab = _ranks(data)
        if missing := [byte for byte, char in enumerate(ALPHABET) if char not in vocab]:
            refuse(f"the byte {missing[0]:#04x} has no rank", "tiktoken needs all 256", "download the file again")
        merge_ids, unmade = recover_merges(vocab, vocab)
    model = Bpe(vocab, merge_ids, ignore_merges=bool(unmade))  # tiktoken looks a whole word up first
    chosen = _chosen_pattern(preset, pattern)
    if companion := read_companion(path, data):
        with naming(path + SUFFIX):
            definition = with_companion(model, companion, ["post_processor"])
            own = chosen or Parser(companion.get("pat_str", str), fancy=True).respell()
            return replace(definition, components=_components(own) | definition.components)
    known = _KNOWN.get(hashlib.sha256(data).hexdigest()) or _KNOWN.get(hashlib.sha256(_lines(vocab)).hexdigest())
    if not known:
        if not chosen:
            raise TokenizerError(
                f"{path}: these ranks are not a well-known set, and nothing says how to split text; "
                "give --pattern REGEX or --preset gpt2|gpt4|gpt4o|qwen2"
            )
        return Definition(model, _components(chosen))
    if chosen and chosen != known.pattern:
        warn(f"{path} is {known.name}, which was trained with another pattern; leave out --preset and --pattern")
    added = {id_: AddedToken(token) for id_, token in known.specials.items()}
    return Definition(with_ids(model, added), _components(chosen or known.pattern), tuple(added.values()), known.roles)


def write_tiktoken(pipeline: Pipeline, name: str) -> Export:
    model = pipeline.model
    if not (isinstance(model, Bpe) and pipeline.is_byte_level) or model.prefix or model.suffix:
        cannot_hold("tiktoken", f"this {kind_of(model)} model, only byte-level BPE with no word markers")
    made = {*model.merge_ids, *map(model.vocab.get, ALPHABET)}
    vocab = {token: id_ for token, id_ in model.vocab.items() if id_ not in pipeline.added or id_ in made}
    missing = [char for char in ALPHABET if char not in vocab]
    vocab |= {char: id_ for id_, char in enumerate(missing, pipeline.vocab_size)}
    patterns = _patterns(pipeline.components["pre_tokenizer"])
    losses = [f"tiktoken needs a token for every byte, and {len(missing)} would have to be added"] * bool(missing)
    losses += ["tiktoken has no normalizer"] * bool(pipeline.components["normalizer"])
    losses += ["tiktoken splits by one pattern, and nothing else"] * (len(patterns) > 1)
    content, added = _lines(vocab), sorted(pipeline.added.items())
    companion = companion_file(
        name,
        content,
        pipeline,
        pat_str=next(filter(None, reversed(patterns)), _ANYTHING),
        special_tokens={token.content: id_ for id_, token in added},
        added_tokens=[
            {"id": id_, **AddedToken(token.content, special=token.special)._asdict()} for id_, token in added
        ],
        normalizer=None,
        pre_tokenizer=None,
    )
    return Export({name: content} | companion, losses, template_note(pipeline, "tiktoken"))


def _ranks(data: bytes) -> dict[str, int]:
    vocab: dict[str, int] = {}
    lines = data.splitlines()
    for number, line in enumerate(lines, 1):
        try:
            if fields := line.split():
                token, rank = fields
                spelled = binascii.a2b_base64(token, strict_mode=True).decode("latin-1").translate(ALPHABET)
                if spelled in vocab or not (rank.isdigit() and int(rank) <= MAX_ID):
                    raise ValueError
                vocab[spelled] = int(rank)
        except ValueError:
            refuse(
                f"line {number}", f"{quote(line.decode(errors='replace'))} is not a new token in base64 and its rank"
            )
    if (repeats := len(vocab) - len(set(vocab.values()))) > 0:
        raise TokenizerError(f"it repeats {plural(repeats, 'rank')}; mend the file or download it again")
    return vocab


def _lines(vocab: dict[str, int]) -> bytes:
    tokens = sorted(vocab, key=vocab.__getitem__)
    return b"".join(
        [b"%b %d\n" % (binascii.b2a_base64(unspell(token), newline=False), vocab[token]) for token in tokens]
    )


def _chosen_pattern(preset: str | None, pattern: str | None) -> str | None:
    """In Oniguruma's syntax. One that goes with ranks is written in tiktoken's."""
    if pattern is not None:
        try:
            Pattern.parse(respelled := Parser(pattern, fancy=True).respell())
        except TokenizerError as error:
            raise UsageError(f"--pattern: {error}") from None
        return respelled
    patterns = _patterns(PRESETS[preset].components.get("pre_tokenizer")) if preset else []
    if preset and not (len(patterns) == 1 and patterns[0]):
        raise UsageError(f"--preset {preset} is not for byte-level ranks; choose gpt2, gpt4, gpt4o or qwen2")
    return patterns[0] if patterns else None


def _patterns(pre_tokenizer: Json | None) -> list[str | None]:
    """One for each stage that acts before the bytes are spelled; None where it is no plain pattern."""
    patterns: list[str | None] = []
    for stage in stages(pre_tokenizer, "pretokenizers"):
        if stage["type"] == "ByteLevel":
            patterns += [None] * stage["add_prefix_space"] + [GPT2_PATTERN] * stage["use_regex"]
        else:
            patterns.append(stage["pattern"].get("Regex") if stage["type"] == "Split" else None)
    return patterns


def _components(pattern: str) -> Json:
    if pattern in _WHOLE_PATTERNS:
        return bytes_split_by(None if pattern == GPT2_PATTERN else pattern)
    from tokcli.text.hard_strings import SENTENCES

    for text in SENTENCES:
        matched = {at for start, end in Pattern.parse(pattern).spans(text) for at in range(start, end)}
        if missed := next((char for at, char in enumerate(text) if at not in matched), None):
            warn(f"as in tiktoken, text that the pattern misses is dropped, such as {quote(missed)}; widen the pattern")
            break
    splits = [split(pattern, "Removed", invert=True), byte_level(use_regex=False)]
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": splits}, "decoder": byte_level()}
