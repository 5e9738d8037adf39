"""tiktoken's rank files: a token in base64 and its rank on each line. The pattern and special tokens are elsewhere.

Mistral's tekken.json holds ranks too, with their pattern, after a block of special tokens.
"""

import binascii
import os
from dataclasses import replace

from tokcli.core.errors import TokenizerError, UsageError, flag, plural, quote, warn
from tokcli.engine.models.bpe import Bpe
from tokcli.engine.pipeline.added_tokens import AddedToken, with_ids
from tokcli.engine.pipeline.definition import Definition
from tokcli.engine.pipeline.dialect import Dialect
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.pre_tokenizers import GPT2_PATTERN
from tokcli.engine.pipeline.presets import (
    GPT4_PATTERN,
    GPT4O_PATTERN,
    KIMI_PATTERN,
    LLAMA3_PATTERN,
    PRESETS,
    QWEN2_PATTERN,
    TEKKEN_PATTERN,
    byte_level,
    bytes_split_by,
    split,
    stages,
)
from tokcli.engine.pipeline.spec import MAX_ID, Json, Spec, checked_id, refuse
from tokcli.engine.pipeline.steps import GAP, Split
from tokcli.engine.text.byte_alphabet import ALPHABET, unspell
from tokcli.engine.text.pattern import Pattern
from tokcli.engine.text.pattern_syntax import Parser
from tokcli.engine.text.sample_strings import SENTENCES
from tokcli.formats.cached_models import CachedBpe, ModelCache
from tokcli.formats.class_pipelines import with_bos_and_eos
from tokcli.formats.companion import SUFFIX, companion_file, read_companion, with_companion
from tokcli.formats.directory import class_refusal
from tokcli.formats.hf_config import Config
from tokcli.formats.openai import BY_HASH, KnownRanks
from tokcli.formats.ranked import plain_rank_file, recover_merges
from tokcli.formats.registry import (
    Export,
    Format,
    cannot_hold,
    is_bpe_of_bytes,
    kind_of,
    normalizer_of_bytes,
    template_note,
)
from tokcli.formats.text_files import naming, parse_json
from tokcli.storage.checksums import sha256_of

# These patterns leave no gaps.
_WHOLE_PATTERNS = (GPT2_PATTERN, GPT4_PATTERN, GPT4O_PATTERN, LLAMA3_PATTERN, QWEN2_PATTERN)
_ANYTHING = r"[\s\S]+"
_EMPTY = b"="  # how Whisper's file spells a token of no bytes
_CLASS_PATTERNS = {"generic": LLAMA3_PATTERN, "glm4": LLAMA3_PATTERN, "kimi": KIMI_PATTERN, "qwen": QWEN2_PATTERN}
_KIMI_RESERVED, _QWEN_EXTRAS = 256, 205
_MOST_RESERVED = 1 << 16

# Tekken files up to version 7 may leave their special tokens to mistral-common, which has these.
_EARLY_SPECIALS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
_EARLY_VERSIONS = ("v1", "v2", "v3", "v7")
_TEKKEN_ROLES = {"unk": "<unk>", "bos": "<s>", "eos": "</s>", "pad": "<pad>"}


def read_tiktoken(
    path: str,
    data: bytes,
    preset: str | None,
    pattern: str | None,
    config: Config | None = None,
    known: KnownRanks | None = None,
) -> Definition:
    """`config` is that of the model directory, if one was named, and `known` the encoding, if it was named."""
    cache = ModelCache("tiktoken", data)
    with naming(path):
        model = cache.find() or plain_rank_file(data) or model_of_ranks(_ranks(data))
    if isinstance(model, CachedBpe):
        digest = model.note
    else:
        model = cache.keep(model, digest := _known_hash(data, model))
    chosen = _chosen_pattern(preset, pattern)
    if not known and (companion := read_companion(path, data)):
        with naming(path + SUFFIX):
            definition = with_companion(model, companion, ["post_processor"])
            own = chosen or Parser(companion.get("pat_str", str), fancy=True).respell()
            return replace(definition, components=components_for(own) | definition.components)
    known = known or BY_HASH.get(digest)
    if known and chosen and chosen != known.pattern:
        warn(
            f"{path} is {known.name}, which was trained with another pattern; leave out {flag('--preset')} and "
            f"{flag('--pattern')}"
        )
    family = config and config.family
    rule = chosen or (known.pattern if known and family != "kimi" else _CLASS_PATTERNS.get(family or ""))
    if config and config.class_name and not family and not chosen and known:
        raise class_refusal(os.path.dirname(path), config, os.path.basename(path))
    if not rule:
        reason = f"the class {quote(config.class_name)} is unknown" if config and config.class_name else None
        raise TokenizerError(
            f"{path}: these ranks are not a well-known set, and {reason or 'nothing says how to split text'}; give "
            f"{flag('--pattern')} REGEX or {flag('--preset')} gpt2|gpt4|gpt4o|qwen2"
            + ", or name their directory"
            * (not config)
        )
    added = {id_: AddedToken(token) for id_, token in known.specials.items()} if known else {}
    components = components_for(rule, is_known_whole=family == "kimi" and not chosen)
    if family == "qwen":  # the first Qwen's own code has these, and its config does not
        names = (*PRESETS["qwen2"].specials, *(f"<|extra_{number}|>" for number in range(_QWEN_EXTRAS)))
        added = dict(enumerate(map(AddedToken, names), model.size))
        components |= {"normalizer": {"type": "NFC"}}
    elif config and config.numbered:
        with naming(os.path.dirname(path) or "."):
            added = _listed_tokens(config, model)
    tokens, roles = tuple(token for _, token in sorted(added.items())), known.roles if known else {}
    definition = Definition(with_ids(model, added), components, tokens, roles, departs_from_class=True)
    return with_bos_and_eos(config.apply(definition), config, adds_bos=False) if config else definition


def model_of_ranks(vocab: dict[str, int]) -> Bpe:
    if missing := [byte for byte, char in enumerate(ALPHABET) if char not in vocab]:
        refuse(f"the byte {missing[0]:#04x} has no rank", "tiktoken needs all 256", "download the file again")
    merge_ids, unmade = recover_merges(vocab, {t: vocab[t] for t in vocab if t} if "" in vocab else vocab)
    return Bpe(vocab, merge_ids, ignore_merges=bool(unmade))  # tiktoken looks a whole word up first


def _listed_tokens(config: Config, model: Bpe) -> dict[int, AddedToken]:
    """As in transformers and in Kimi's own code, an id that the config skips gets a reserved token."""
    listed = {id_: token for id_, token in config.numbered if id_ is not None}
    for id_, token in listed.items():
        if model.tokens.get(id_, token.content) != token.content:
            problem = f"the config gives the id {id_} of {quote(model.tokens[id_])} to {quote(token.content)}"
            raise TokenizerError(f"{problem}; check that the config belongs to these ranks")
    first = max(model.tokens) + 1
    if max(listed) - first > len(listed) + _MOST_RESERVED:
        raise TokenizerError(f"the config's id {max(listed):,} is far beyond the ranks; check that it belongs to them")
    end = max(max(listed) + 1, first + _KIMI_RESERVED * (config.family == "kimi"))
    return {id_: AddedToken(f"<|reserved_token_{id_}|>") for id_ in range(first, end)} | listed


def _known_hash(data: bytes, model: Bpe) -> str:
    """Return the hash that well-known ranks go by. A file in another spelling is written out again to find it."""
    digest = sha256_of(data)
    return digest if digest in BY_HASH else sha256_of(_lines(model.vocab))


def _write_tiktoken(pipeline: Pipeline, name: str) -> Export:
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
    if len(patterns) == 1 and patterns[0] and _keeps_gaps(pipeline) and _missed_by(patterns[0]):
        losses.append("tiktoken drops the text between its pattern's matches, and this tokenizer encodes that too")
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


def _keeps_gaps(pipeline: Pipeline) -> bool:
    return any(isinstance(step, Split) and GAP in step.kept for step in pipeline.steps)


def _missed_by(pattern: str) -> str | None:
    """Return a character of ordinary text that no match of the pattern covers, if there is one."""
    if pattern in _WHOLE_PATTERNS:
        return None
    for text in SENTENCES:
        matched = {at for start, end in Pattern.parse(pattern).spans(text) for at in range(start, end)}
        if missed := next((char for at, char in enumerate(text) if at not in matched), None):
            return missed
    return None


def _ranks(data: bytes) -> dict[str, int]:
    vocab: dict[str, int] = {}
    lines = data.splitlines()
    for number, line in enumerate(lines, 1):
        try:
            if fields := line.split():
                token, rank = fields
                token = b"" if token == _EMPTY else token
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
        [b"%b %d\n" % (binascii.b2a_base64(unspell(token), newline=False) or _EMPTY, vocab[token]) for token in tokens]
    )


def _chosen_pattern(preset: str | None, pattern: str | None) -> str | None:
    """Return the pattern that the user chose, in Oniguruma's syntax.

    One that goes with ranks is written in tiktoken's.
    """
    if pattern is not None:
        try:
            Pattern.parse(respelled := Parser(pattern, fancy=True).respell())
        except TokenizerError as error:
            raise UsageError(f"{flag('--pattern')}: {error}") from None
        return respelled
    patterns = _patterns(PRESETS[preset].components.get("pre_tokenizer")) if preset else []
    if preset and not (len(patterns) == 1 and patterns[0]):
        raise UsageError(f"{flag('--preset', preset)} is not for byte-level ranks; choose gpt2, gpt4, gpt4o or qwen2")
    return patterns[0] if patterns else None


def _patterns(pre_tokenizer: Json | None) -> list[str | None]:
    """Return the pattern of each stage before the bytes are spelled, or None for a stage that has none."""
    patterns: list[str | None] = []
    for stage in stages(pre_tokenizer, "pretokenizers"):
        if stage["type"] == "ByteLevel":
            patterns += [None] * stage["add_prefix_space"] + [GPT2_PATTERN] * stage["use_regex"]
        else:
            patterns.append(stage["pattern"].get("Regex") if stage["type"] == "Split" else None)
    return patterns


def components_for(pattern: str, *, is_known_whole: bool = False) -> Json:
    if pattern in _WHOLE_PATTERNS or is_known_whole:
        return bytes_split_by(None if pattern == GPT2_PATTERN else pattern)
    if missed := _missed_by(pattern):
        warn(f"as in tiktoken, text that the pattern misses is dropped, such as {quote(missed)}; widen the pattern")
    splits = [split(pattern, "Removed", invert=True), byte_level(use_regex=False)]
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": splits}, "decoder": byte_level()}


def _read_tekken(data: bytes) -> Definition:
    """As in mistral-common, text that spells a special token stays text, and no BOS is added."""
    spec = Spec(parse_json(data), "")
    config, entries = spec.child("config"), spec.get("vocab", list)
    first, size = (
        checked_id(config.get(key, int), config.path_of(key))
        for key in ("default_num_special_tokens", "default_vocab_size")
    )
    if not first < size <= first + len(entries):
        refuse(config.path_of("default_vocab_size"), f"{size:,} does not fit a list of {len(entries):,} ranks")
    ranks: dict[str, int] = {}
    for rank, entry in enumerate(entries[: size - first]):
        try:
            token = binascii.a2b_base64(entry["token_bytes"], strict_mode=True).decode("latin-1").translate(ALPHABET)
            if entry["rank"] != rank or ranks.setdefault(token, first + rank) != first + rank:
                raise ValueError
        except (KeyError, TypeError, ValueError):
            refuse(f"vocab[{rank}]", f"{quote(entry)} is not a new token in base64 with this rank")
    specials = _special_tokens(spec, config, first)
    if clash := next((token for token in specials if token in ranks), None):
        raise TokenizerError(
            f"{quote(clash)} is both special and ordinary, which tokcli cannot run; use mistral-common"
        )
    model = model_of_ranks(ranks)
    pattern = Parser(config.get("pattern", str), fancy=True).respell()
    return Definition(
        model.with_vocab({token: id_ for id_, token in enumerate(specials)} | ranks),
        components_for(pattern, is_known_whole=pattern == TEKKEN_PATTERN),
        tuple(map(AddedToken, specials)),
        {role: token if token in specials else None for role, token in _TEKKEN_ROLES.items()},
        dialect=Dialect(False, keeps_split=True),
    )


def _special_tokens(spec: Spec, config: Spec, count: int) -> list[str]:
    if spec.value.get("special_tokens") is None and config.get("version", str) in _EARLY_VERSIONS:
        tokens = _EARLY_SPECIALS.split()
    else:
        tokens = [entry.get("token_str", str) for entry in spec.children("special_tokens")]
    tokens += [f"<SPECIAL_{id_}>" for id_ in range(len(tokens), count)]
    if not len(set(tokens)) == len(tokens) == count:
        refuse("special_tokens", f"these are not {count:,} different tokens or fewer")
    return tokens


TIKTOKEN = Format(
    read_tiktoken,
    _write_tiktoken,
    ("path", "data", "preset", "pattern"),
    holds_model=is_bpe_of_bytes,
    obstacle=normalizer_of_bytes,
)
TEKKEN = Format(_read_tekken)
