"""Everything about a new tokenizer that is settled before any text is read."""

from array import array
from dataclasses import dataclass, replace

from tokcli.errors import UsageError, quote
from tokcli.models.base import Model
from tokcli.models.bpe import Bpe
from tokcli.models.fastbpe import WORD_END, FastBpe
from tokcli.models.unigram import Unigram
from tokcli.models.word_level import WordLevel
from tokcli.models.wordpiece import WordPiece
from tokcli.pipeline.added_tokens import AddedToken
from tokcli.pipeline.definition import LISTED_TOKENS, Definition
from tokcli.pipeline.moses import Moses
from tokcli.pipeline.pipeline import ROLES, Pipeline
from tokcli.pipeline.presets import DEFAULTS, PRESETS, Preset, wrap_roles, wrapping
from tokcli.pipeline.spec import Json
from tokcli.text.byte_alphabet import ALPHABET, to_text, unspell
from tokcli.training.adapt.renumber import renumbered, template_ids
from tokcli.training.options import TrainingOptions
from tokcli.training.overrides import check_digits, overridden


@dataclass(frozen=True)
class Recipe:
    """The algorithm of a new tokenizer, and its pipeline with an empty model."""

    algorithm: str  # a key of presets.DEFAULTS
    # Its model has the settings of the one to be trained, and only the special tokens.
    skeleton: Pipeline

    @property
    def is_byte_level(self) -> bool:
        return self.skeleton.is_byte_level


def make_recipe(options: TrainingOptions, like: Pipeline | None) -> Recipe:
    if like:
        options.refuse(["model", "preset", "no_default_specials"], "with --like, which supplies that; leave it out")
        recipe = _like(like, options)
    else:
        recipe = _from_preset(_preset(options), options)
    _refuse_what_cannot_apply(recipe, options)
    return recipe


def _preset(options: TrainingOptions) -> Preset:
    preset = PRESETS[options.preset] if options.preset else DEFAULTS[options.model or "bpe"]
    algorithm = "bpe" if preset.model == "fastbpe" else preset.model
    if options.model not in (None, algorithm):
        raise UsageError(f"--preset {options.preset} is a {algorithm} recipe; leave out --model {options.model}")
    return preset


def _from_preset(preset: Preset, options: TrainingOptions) -> Recipe:
    is_byte_level = "ByteLevel" in str(preset.components.get("pre_tokenizer"))
    # An unknown token is no mere default where the model cannot do without one.
    needed = [preset.roles.get("unk")] if not is_byte_level or "unk_token" in preset.model_options else []
    defaults = [token for token in preset.specials if not options.no_default_specials or token in needed]
    specials = list(dict.fromkeys((*defaults, *options.special_tokens, *options.roles.values())))
    roles: dict[str, str | None] = {role: token for role, token in preset.roles.items() if token in specials}
    roles |= options.roles
    vocab = {token: id_ for id_, token in enumerate(specials)}
    model = _empty_model(preset, vocab, needed[0] if needed else None, options)
    wraps = all(role in roles for role in wrap_roles(preset))
    components = preset.components | {"post_processor": wrapping(preset, roles, vocab.get) if wraps else None}
    segmenter = Moses(options.lang or "en") if preset.model == "fastbpe" else None
    definition = Definition(model, components, tuple(map(AddedToken, specials)), roles, segmenter=segmenter)
    return Recipe("bpe" if segmenter else preset.model, _skeleton(definition, options))


def _empty_model(preset: Preset, vocab: dict[str, int], unk: str | None, options: TrainingOptions) -> Model:
    settings: Json = {"byte_fallback": options.byte_fallback, "unk_token": unk} | preset.model_options
    if preset.model == "wordpiece":
        return WordPiece(vocab, unk_token=unk or "", prefix="##", max_word_length=100)
    if preset.model == "word":
        return WordLevel(vocab, unk)
    if preset.model == "unigram":
        return Unigram(
            list(vocab),
            ["0.0"] * len(vocab),
            unk_id=vocab[unk or ""],
            byte_fallback=settings["byte_fallback"],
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
    vocab = {token: id_ for id_, token in enumerate(tokens)}

    def new_id(id_: int) -> int:
        return vocab[like.tokens[id_]]

    model: Model
    if isinstance(old, Unigram):
        unk_id = None if old.unk_id is None else new_id(old.unk_id)
        model = Unigram(
            list(vocab),
            ["0.0"] * len(vocab),
            unk_id=unk_id,
            byte_fallback=old.byte_fallback or options.byte_fallback,
        )
    elif isinstance(old, Bpe):
        model = old.with_merges(vocab, array("I"))
        model.byte_fallback |= options.byte_fallback
    elif isinstance(old, FastBpe):
        model = Bpe(vocab, array("I"), unk_token=old.unk_token, suffix=WORD_END)
    else:
        model = old.with_vocab(vocab)
    components = renumbered(like.components, new_id)
    definition = replace(
        like.definition,
        model=model,
        components=components,
        added_tokens=tuple(tokens.values()),
        roles=roles,
        settings=like.definition.with_listed(options.special_tokens),
        departs_from_class=True,
        model_type=None,
        decoder_start_id=None,
    )
    algorithms = {Bpe: "bpe", Unigram: "unigram", WordPiece: "wordpiece", WordLevel: "word"}
    is_char = isinstance(old, Bpe) and not old.merge_ids and not like.is_byte_level and len(old.vocab) > len(vocab)
    if isinstance(definition.segmenter, Moses) and options.lang:
        definition = replace(definition, segmenter=replace(definition.segmenter, lang=options.lang))
    return Recipe("char" if is_char else algorithms[type(model)], _skeleton(definition, options))


def _skeleton(definition: Definition, options: TrainingOptions) -> Pipeline:
    if definition.segmenter:
        reason = "to XLM, whose files have no place for it; use --preset fastbpe"
        options.refuse(["normalize", "pattern", "split_digits", "digits", "byte_fallback", "specials_last"], reason)
    else:
        options.refuse(["lang"], "here, only to --preset xlm; leave it out")
    if not definition.roles.get("pad"):  # so that a batch can be padded; the attention mask tells the two apart
        definition = replace(definition, roles=definition.roles | {"pad": definition.roles.get("eos")})
    if not definition.segmenter:
        definition = replace(
            definition,
            components=overridden(definition.components, options, byte_fallback=definition.model.byte_fallback),
        )
    return Pipeline(definition)


def _refuse_what_cannot_apply(recipe: Recipe, options: TrainingOptions) -> None:
    model = recipe.skeleton.model
    if recipe.is_byte_level:
        reason = "to a byte-level model, which has a token for every byte; --preset llama is BPE on characters"
        options.refuse(["byte_fallback", "character_coverage"], reason)
        for token in model.vocab:
            _refuse_if_it_spells_bytes(token)
    if recipe.algorithm in ("wordpiece", "word"):
        options.refuse(["byte_fallback"], f"to a {recipe.algorithm} model; use --model unigram or --preset llama")
    if isinstance(model, Bpe) and (model.prefix or model.suffix):
        options.refuse(["byte_fallback"], "to a model that marks word ends; use --preset llama")
    if recipe.algorithm == "word":
        options.refuse(["character_coverage"], "to a word model; --min-frequency drops rare words")
    if recipe.algorithm == "char":
        options.refuse(["max_token_length", "pattern", "split_digits", "digits"], "to a char model; leave it out")
    if options.digits:
        check_digits(recipe.skeleton, str(options.digits))


def _refuse_if_it_spells_bytes(token: str) -> None:
    spelled = to_text(unspell(token))
    if spelled != token and (token in ALPHABET or not any("\udc80" <= char <= "\udcff" for char in spelled)):
        raise UsageError(
            f"the special token {quote(token)} is how a byte-level vocabulary spells {quote(unspell(token))}; "
            "choose another, such as one in <|...|>"
        )
