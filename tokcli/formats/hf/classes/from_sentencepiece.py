"""A model directory whose vocabulary is a SentencePiece file. Its class moves ids, and adds tokens and a template."""

from dataclasses import replace

from tokcli.errors import TokenizerError, quote
from tokcli.formats.hf.classes.language_codes import CODES
from tokcli.formats.hf.classes.overrides import with_bos_and_eos, with_class_template, with_llama_prefix
from tokcli.formats.hf.classes.pipelines import class_components
from tokcli.formats.hf.config import Config
from tokcli.formats.sentencepiece import pieces as sp
from tokcli.formats.sentencepiece.model_file import read_pieces
from tokcli.models.base import Model
from tokcli.models.bpe import Bpe
from tokcli.models.unigram import Unigram
from tokcli.pipeline.added_tokens import AddedToken, with_ids
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.dialect import Dialect
from tokcli.pipeline.spec import Spec, refuse

LLAMA_FAMILIES = ("llama", "gemma", "internlm2", "generic")
_FAIRSEQ_FAMILIES = ("xlm-roberta", "mbart", "mbart50", "nllb")
FAMILIES = (*LLAMA_FAMILIES, *_FAIRSEQ_FAMILIES, "t5", "albert", "deberta")
_FAIRSEQ_FIRST = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>"}
_MOST_EXTRA_IDS = 1 << 16


def from_sentencepiece(data: bytes, config: Config) -> Definition:
    refuse_sampling(config)
    pieces, roles = read_pieces(data)
    family = config.family or "generic"
    if family in LLAMA_FAMILIES:
        return _like_llama(pieces, roles, config, family)
    if pieces.is_unigram == (family == "nllb"):
        kinds = ("Unigram", "BPE") if pieces.is_unigram else ("BPE", "Unigram")
        problem = f"it is a {kinds[0]} model, which {config.class_name} would run as {kinds[1]}, with other ids"
        raise TokenizerError(f"{problem}; name this file to have SentencePiece's")
    return _rebuilt(pieces, config.with_class_roles(), family)


def refuse_sampling(config: Config) -> None:
    options = config.settings.get("sp_model_kwargs")
    for key in ("enable_sampling", "add_bos", "add_eos", "reverse", "emit_unk_piece"):
        if isinstance(options, dict) and options.get(key):
            raise TokenizerError(f"tokcli cannot run it with sp_model_kwargs.{key}; remove that from the config")


def with_extra_ids(config: Config, default: int) -> tuple[Config, list[str]]:
    """Return the config with T5's sentinels among its special tokens, and the sentinels."""
    count = Spec(config.settings, "").get("extra_ids", int, default)
    if count > _MOST_EXTRA_IDS:
        refuse("extra_ids", f"{quote(count)} is over the limit of {_MOST_EXTRA_IDS:,}")
    sentinels = [f"<extra_id_{number}>" for number in range(count)]
    if any("<extra_id_" in token.content for token in config.listed):
        return config, sentinels
    return replace(config, listed=[*config.listed, *map(AddedToken, sentinels)]), sentinels


def _like_llama(pieces: sp.Pieces, roles: dict[str, str | None], config: Config, family: str) -> Definition:
    """These classes keep SentencePiece's ids and rules, and find special tokens in the text."""
    texts = set(pieces.texts)
    for id_, token in config.numbered:
        if id_ is not None and id_ < len(pieces.texts) and token.content not in texts:
            if pieces.types[id_] in (sp.NORMAL, sp.BYTE):
                problem = f"the config gives the id {id_} of {quote(pieces.texts[id_])} to {quote(token.content)}"
                raise TokenizerError(f"{problem}; check that the config belongs to this model")
            pieces.texts[id_] = token.content  # a placeholder, as InternLM2 has them, gets its name
    if family == "llama":
        pieces.adds_prefix = config.switch("add_prefix_space", pieces.adds_prefix)
    definition = replace(sp.to_definition(pieces, pieces.types.index(sp.UNKNOWN)), roles=roles)
    if isinstance(definition.model, Bpe) and definition.model.ignore_merges and definition.model.byte_fallback:
        definition = replace(
            definition, dialect=Dialect(True, tuple(pieces.of_type(sp.USER_DEFINED)), keeps_split=True)
        )
    # A normalized token would take in the prefix, and be missed after other text. transformers 5 always finds it.
    controls = {token.content for token in definition.added_tokens}
    numbered = [
        (id_, token._replace(normalized=False) if pieces.adds_prefix or token.content in controls else token)
        for id_, token in config.numbered
    ]
    if family == "internlm2":  # its own code gives each token the listed id, even beyond a gap
        by_id = {id_: token for id_, token in numbered if id_ is not None}
        definition = replace(definition, model=with_ids(definition.model, by_id))
    definition = replace(config, numbered=numbered).apply(definition)
    if family in ("llama", "generic") and pieces.adds_prefix and not config.switch("legacy", True):
        definition = with_llama_prefix(definition, "first")
    has_own_prefix = config.known_class and config.known_class.own_prefix
    return with_bos_and_eos(definition, config, adds_bos=not has_own_prefix)


def _rebuilt(pieces: sp.Pieces, config: Config, family: str) -> Definition:
    """These classes take only the pieces and the character map from the file, and bring the rest themselves."""
    controls, last = pieces.of_type(sp.CONTROL, *[sp.USER_DEFINED] * (family == "nllb")), list[str]()
    if family in _FAIRSEQ_FAMILIES:
        # fairseq numbers its four special tokens first, in place of SentencePiece's three.
        first = [config.roles.get(role) or usual for role, usual in _FAIRSEQ_FIRST.items()]
        pieces.texts[:3], pieces.scores[:3], pieces.types[:3] = first, [0.0] * 4, [*[sp.CONTROL] * 3, sp.UNKNOWN]
        config, last = _with_languages(config, family)
    elif family == "t5":
        config, sentinels = with_extra_ids(config, 100)
        last = sentinels[::-1]
    if sp.UNKNOWN not in pieces.types:
        raise TokenizerError(f"its first pieces are not those that {config.class_name} expects; name this file itself")
    unk_id = pieces.types.index(sp.UNKNOWN)
    model: Model
    if pieces.is_unigram:
        model = Unigram.of_scores(pieces.texts + last, pieces.scores + [0.0] * len(last), unk_id)
    else:
        model = sp.bpe_model(pieces, unk_id, has_bytes=False)
    definition = Definition(model, class_components(family, config.settings, sp.charsmap_steps(pieces)))
    definition = config.apply(definition, tuple(controls))
    return definition if family in CODES else with_class_template(definition, family)


def _with_languages(config: Config, family: str) -> tuple[Config, list[str]]:
    """Return the config with the language tokens, and the tokens that follow the pieces: those, then the mask."""
    mask = config.role_tokens.get("mask") or AddedToken("<mask>")
    if family in CODES and mask == AddedToken(mask.content):
        mask = mask._replace(lstrip=True, normalized=family == "nllb")
        config = replace(config, role_tokens=config.role_tokens | {"mask": mask})
    codes = [AddedToken(code) for code in CODES.get(family, ())]
    if family != "nllb":
        listed = list({token.content: token for token in (*codes, *config.listed)}.values())
        return replace(config, listed=listed), [token.content for token in (*codes, mask)]
    listed = config.listed or codes
    return replace(config, listed=listed, numbered=config.numbered or [(None, token) for token in listed]), []
