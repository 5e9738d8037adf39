"""Everything about a new tokenizer that is settled before any text is read."""

import re
from array import array
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from tokcli.core.errors import TokenizerError, UsageError, flag, quote
from tokcli.engine.models.base import Model, WordLevel
from tokcli.engine.models.bpe import WORD_END, Bpe, FastBpe
from tokcli.engine.models.unigram import Unigram
from tokcli.engine.models.wordpiece import WordPiece
from tokcli.engine.pipeline.added_tokens import AddedToken, FindTokens
from tokcli.engine.pipeline.definition import LISTED_TOKENS, Definition
from tokcli.engine.pipeline.moses import Moses
from tokcli.engine.pipeline.pipeline import ROLES, Pipeline
from tokcli.engine.pipeline.presets import DEFAULTS, PRESETS, Preset, sequence, split, stages, wrap_roles, wrapping
from tokcli.engine.pipeline.spec import Json
from tokcli.engine.pipeline.steps import Piece, run_steps
from tokcli.engine.text.byte_alphabet import ALPHABET, to_text, unspell
from tokcli.engine.text.pattern import Pattern
from tokcli.training.edits import renumbered, template_ids
from tokcli.training.options import TrainingOptions

DIGIT_PATTERNS = {
    "1": r"\p{N}",
    "2": r"\p{N}{1,2}",
    "3": r"\p{N}{1,3}",
    "3r": r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))",
}

# This finds an alternative of a split pattern that matches digits and nothing else.
_DIGIT_RULE = re.compile(rf"(?<![^|])({'|'.join(map(re.escape, DIGIT_PATTERNS.values()))}|\[\\p\{{N\}}\])(?![^|])")
_NORMAL_FORMS = ("NFC", "NFD", "NFKC", "NFKD", "Precompiled")
_DROP_SPACES = ("BertPreTokenizer", "Whitespace", "WhitespaceSplit")


class Recipe(NamedTuple):
    """The algorithm of a new tokenizer, and its pipeline with an empty model."""

    algorithm: str  # a key of presets.DEFAULTS
    skeleton: Pipeline  # Its model has the settings of the one to be trained, and only the special tokens.


def numbered(tokens: Iterable[str]) -> dict[str, int]:
    return {token: id_ for id_, token in enumerate(tokens)}


def make_recipe(options: TrainingOptions, like: Pipeline | None) -> Recipe:
    if like:
        options.refuse(
            ["model", "preset", "no_default_specials"], f"with {flag('--like')}, which supplies that; leave it out"
        )
        recipe = _like(like, options)
    else:
        recipe = _from_preset(options)
    _refuse_what_cannot_apply(recipe, options)
    return recipe


def _from_preset(options: TrainingOptions) -> Recipe:
    preset = PRESETS[options.preset] if options.preset else DEFAULTS[options.model or "bpe"]
    algorithm = "bpe" if preset.model == "fastbpe" else preset.model
    if options.model not in (None, algorithm):
        raise UsageError(
            f"{flag('--preset', options.preset)} is a {algorithm} recipe; leave out {flag('--model', options.model)}"
        )
    is_byte_level = "ByteLevel" in str(preset.components.get("pre_tokenizer"))
    # An unknown token is no mere default where the model cannot do without one.
    needed = [preset.roles.get("unk")] if not is_byte_level or "unk_token" in preset.model_options else []
    defaults = [token for token in preset.specials if not options.no_default_specials or token in needed]
    specials = list(dict.fromkeys((*defaults, *options.special_tokens, *options.roles.values())))
    roles: dict[str, str | None] = {role: token for role, token in preset.roles.items() if token in specials}
    roles |= options.roles
    vocab = numbered(specials)
    model = _empty_model(preset, vocab, needed[0] if needed else None, options)
    wraps = all(role in roles for role in wrap_roles(preset))
    components = preset.components | {"post_processor": wrapping(preset, roles, vocab.get) if wraps else None}
    segmenter = Moses(options.lang or "en") if preset.model == "fastbpe" else None
    definition = Definition(model, components, tuple(map(AddedToken, specials)), roles, segmenter=segmenter)
    return Recipe(algorithm, _skeleton(definition, options))


def _empty_model(preset: Preset, vocab: dict[str, int], unk: str | None, options: TrainingOptions) -> Model:
    settings: Json = {"byte_fallback": options.byte_fallback, "unk_token": unk} | preset.model_options
    if preset.model == "wordpiece":
        return WordPiece(vocab, unk_token=unk or "", prefix="##", max_word_length=100)
    if preset.model == "word":
        return WordLevel(vocab, unk)
    if preset.model == "unigram":
        return Unigram(
            list(vocab), ["0.0"] * len(vocab), unk_id=vocab[unk or ""], byte_fallback=settings["byte_fallback"]
        )
    if preset.model == "fastbpe":
        settings["suffix"] = WORD_END
    return Bpe(vocab, array("I"), **settings)


def _like(like: Pipeline, options: TrainingOptions) -> Recipe:
    old = like.definition.model
    roles = {role: like.tokens.get(id_) if (id_ := like.role_id(role)) is not None else None for role in ROLES}
    are_settled = LISTED_TOKENS in like.definition.settings and like.definition.roles  # by its config
    roles = like.definition.roles | ({} if are_settled else roles) | options.roles
    used = {*like.added, *template_ids(like.components), *([] if old.unk_id is None else [old.unk_id])}
    tokens = {like.tokens[id_]: like.added.get(id_, AddedToken(like.tokens[id_])) for id_ in sorted(used)}
    for token in (*options.special_tokens, *filter(None, roles.values())):
        tokens.setdefault(token, AddedToken(token))
    vocab = numbered(tokens)

    def new_id(id_: int) -> int:
        return vocab[like.tokens[id_]]

    model: Model
    if isinstance(old, Unigram):
        unk_id = None if old.unk_id is None else new_id(old.unk_id)
        has_bytes = old.byte_fallback or options.byte_fallback
        model = Unigram(list(vocab), ["0.0"] * len(vocab), unk_id=unk_id, byte_fallback=has_bytes)
    elif isinstance(old, Bpe):
        model = old.with_merges(vocab, array("I"))
        model.byte_fallback |= options.byte_fallback
    elif isinstance(old, FastBpe):
        model = Bpe(vocab, array("I"), unk_token=old.unk_token, suffix=WORD_END)
    else:
        model = old.with_vocab(vocab)
    definition = replace(
        like.definition,
        model=model,
        components=renumbered(like.components, new_id),
        added_tokens=tuple(tokens.values()),
        roles=roles,
        settings=like.definition.with_listed(options.special_tokens),
        departs_from_class=True,
        model_type=None,
        decoder_start_id=None,
        stop_ids=(),
    )
    algorithms = {Bpe: "bpe", Unigram: "unigram", WordPiece: "wordpiece", WordLevel: "word"}
    is_char = isinstance(old, Bpe) and not old.merge_ids and not like.is_byte_level and len(old.vocab) > len(vocab)
    if isinstance(definition.segmenter, Moses) and options.lang:
        definition = replace(definition, segmenter=replace(definition.segmenter, lang=options.lang))
    return Recipe("char" if is_char else algorithms[type(model)], _skeleton(definition, options))


def _skeleton(definition: Definition, options: TrainingOptions) -> Pipeline:
    if definition.segmenter:
        reason = f"to XLM, whose files have no place for it; use {flag('--preset', 'fastbpe')}"
        options.refuse(["normalize", "pattern", "split_digits", "digits", "byte_fallback", "specials_last"], reason)
    else:
        options.refuse(["lang"], f"here, only to {flag('--preset', 'xlm')}; leave it out")
        components = _overridden(definition.components, options, byte_fallback=definition.model.byte_fallback)
        definition = replace(definition, components=components)
    if not definition.roles.get("pad"):  # so that a batch can be padded; the attention mask tells the two apart
        definition = replace(definition, roles=definition.roles | {"pad": definition.roles.get("eos")})
    return Pipeline(definition)


def _refuse_what_cannot_apply(recipe: Recipe, options: TrainingOptions) -> None:
    model = recipe.skeleton.model
    if recipe.skeleton.is_byte_level:
        reason = (
            f"to a byte-level model, which has a token for every byte; {flag('--preset', 'llama')} is BPE on characters"
        )
        options.refuse(["byte_fallback", "character_coverage"], reason)
        for token in model.vocab:
            _refuse_if_it_spells_bytes(token)
    if recipe.algorithm in ("wordpiece", "word"):
        options.refuse(
            ["byte_fallback"],
            f"to a {recipe.algorithm} model; use {flag('--model', 'unigram')} or {flag('--preset', 'llama')}",
        )
    if isinstance(model, Bpe) and (model.prefix or model.suffix):
        options.refuse(["byte_fallback"], f"to a model that marks word ends; use {flag('--preset', 'llama')}")
    if recipe.algorithm == "word":
        options.refuse(["character_coverage"], f"to a word model; {flag('--min-frequency')} drops rare words")
    if recipe.algorithm == "char":
        options.refuse(["max_token_length", "pattern", "split_digits", "digits"], "to a char model; leave it out")
    if options.digits:
        _check_digits(recipe.skeleton, str(options.digits))


def _refuse_if_it_spells_bytes(token: str) -> None:
    spelled = to_text(unspell(token))
    if spelled != token and (token in ALPHABET or not any("\udc80" <= char <= "\udcff" for char in spelled)):
        raise UsageError(
            f"the special token {quote(token)} is how a byte-level vocabulary spells {quote(unspell(token))}; "
            "choose another, such as one in <|...|>"
        )


def _overridden(components: Json, options: TrainingOptions, *, byte_fallback: bool) -> Json:
    normalizers = stages(components.get("normalizer"), "normalizers")
    if options.normalize:
        normalizers = [stage for stage in normalizers if stage["type"] not in _NORMAL_FORMS]
        normalizers[:0] = [] if options.normalize == "none" else [{"type": options.normalize.upper()}]
    if options.lowercase and not any(s["type"] == "Lowercase" or s.get("lowercase") for s in normalizers):
        normalizers.append({"type": "Lowercase"})

    splitters = stages(components.get("pre_tokenizer"), "pretokenizers")
    if options.pattern is not None:
        splitters = _split_by(options.pattern, splitters)
    if options.split_digits:
        splitters = _before_spelling(splitters, {"type": "Digits", "individual_digits": True})
    if options.digits:
        splitters = _with_digits(DIGIT_PATTERNS[str(options.digits)], splitters)

    decoders = stages(components.get("decoder"), "decoders")
    if byte_fallback and not any(stage["type"] == "ByteFallback" for stage in decoders):
        at = next((at for at, stage in enumerate(decoders) if stage["type"] == "Fuse"), len(decoders))
        decoders.insert(at, {"type": "ByteFallback"})

    return components | {
        "normalizer": sequence("normalizers", normalizers),
        "pre_tokenizer": sequence("pretokenizers", splitters),
        "decoder": sequence("decoders", decoders),
    }


def digit_groups(pipeline: Pipeline) -> list[str]:
    """Return the groups into which the pipeline cuts 1234567."""
    pieces = run_steps([step for step in pipeline.steps if not isinstance(step, FindTokens)], Piece("1234567", lead=1))
    return [group for piece in pieces for group in re.findall("[0-9]+", piece.text)]


def _check_digits(pipeline: Pipeline, digits: str) -> None:
    if digit_groups(pipeline) != re.findall(DIGIT_PATTERNS[digits].replace(r"\p{N}", "[0-9]"), "1234567"):
        raise UsageError(
            f"{flag('--digits')} cannot undo this tokenizer's own split of digits; give a whole {flag('--pattern')} "
            "instead"
        )


def _with_digits(pattern: str, splitters: list[Json]) -> list[Json]:
    """The pattern takes the place of a split's own rule for digits. If none has one, it becomes a further split."""
    changed, has_rule = [], False
    for stage in (stage for stage in splitters if stage["type"] != "Digits"):
        source, rules = _DIGIT_RULE.subn(lambda _: pattern, stage.get("pattern", {}).get("Regex", ""))
        changed.append(stage | {"pattern": {"Regex": source}} if rules else stage)
        has_rule |= bool(rules)
    return changed if has_rule else _before_spelling(changed, split(pattern))


def _before_spelling(splitters: list[Json], new: Json) -> list[Json]:
    at = next((at for at, stage in enumerate(splitters) if stage["type"] == "ByteLevel"), len(splitters))
    return [*splitters[:at], new, *splitters[at:]]


def _split_by(pattern: str, splitters: list[Json]) -> list[Json]:
    """The pattern takes the place of all splitting, but spaces are still dropped or marked as before."""
    try:
        Pattern.parse(pattern)
    except TokenizerError as error:
        raise UsageError(f"{flag('--pattern')}: {error}") from None
    spaces = [{"type": "WhitespaceSplit"}] * any(stage["type"] in _DROP_SPACES for stage in splitters)
    markers = [stage for stage in splitters if stage["type"] == "Metaspace"]
    spelling = [stage | {"use_regex": False} for stage in splitters if stage["type"] == "ByteLevel"]
    return [*spaces, *markers, split(pattern), *spelling]
