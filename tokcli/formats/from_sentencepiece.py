"""A model directory whose vocabulary is a SentencePiece file. Its class moves ids, and adds tokens and a template.

ByT5 has no vocabulary file: three special tokens, then a token for each byte, then the sentinels.

Marian has a SentencePiece model for each side, which finds the pieces, and a vocab.json, which gives their ids.
"""

import os
import re
from array import array
from dataclasses import replace

from tokcli.core.errors import TokenizerError, quote
from tokcli.engine.models.base import Model, WordLevel
from tokcli.engine.models.bpe import Bpe
from tokcli.engine.models.unigram import Unigram
from tokcli.engine.pipeline.added_tokens import AddedToken, with_ids
from tokcli.engine.pipeline.definition import Definition
from tokcli.engine.pipeline.dialect import Dialect
from tokcli.engine.pipeline.presets import bytes_split_by, metaspace
from tokcli.engine.pipeline.spec import Spec, refuse
from tokcli.engine.text.byte_alphabet import ALPHABET
from tokcli.formats import sentencepiece as sp
from tokcli.formats.class_pipelines import (
    added_ids,
    class_components,
    with_bos_and_eos,
    with_class_template,
    with_llama_prefix,
)
from tokcli.formats.hf_config import Config
from tokcli.formats.text_files import naming, parse_json, read_utf8
from tokcli.formats.tokenizer_json import checked_vocab

_MBART = """
ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT lv_LV my_MM ne_NP nl_XX
ro_RO ru_RU si_LK tr_TR vi_VN zh_CN
"""
_MBART_50_ADDS = """
af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN pl_PL ps_AF pt_XX sv_SE sw_KE ta_IN
te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI
"""
_NLLB = """
ace_Arab ace_Latn acm_Arab acq_Arab aeb_Arab afr_Latn ajp_Arab aka_Latn amh_Ethi apc_Arab arb_Arab ars_Arab ary_Arab
arz_Arab asm_Beng ast_Latn awa_Deva ayr_Latn azb_Arab azj_Latn bak_Cyrl bam_Latn ban_Latn bel_Cyrl bem_Latn ben_Beng
bho_Deva bjn_Arab bjn_Latn bod_Tibt bos_Latn bug_Latn bul_Cyrl cat_Latn ceb_Latn ces_Latn cjk_Latn ckb_Arab crh_Latn
cym_Latn dan_Latn deu_Latn dik_Latn dyu_Latn dzo_Tibt ell_Grek eng_Latn epo_Latn est_Latn eus_Latn ewe_Latn fao_Latn
pes_Arab fij_Latn fin_Latn fon_Latn fra_Latn fur_Latn fuv_Latn gla_Latn gle_Latn glg_Latn grn_Latn guj_Gujr hat_Latn
hau_Latn heb_Hebr hin_Deva hne_Deva hrv_Latn hun_Latn hye_Armn ibo_Latn ilo_Latn ind_Latn isl_Latn ita_Latn jav_Latn
jpn_Jpan kab_Latn kac_Latn kam_Latn kan_Knda kas_Arab kas_Deva kat_Geor knc_Arab knc_Latn kaz_Cyrl kbp_Latn kea_Latn
khm_Khmr kik_Latn kin_Latn kir_Cyrl kmb_Latn kon_Latn kor_Hang kmr_Latn lao_Laoo lvs_Latn lij_Latn lim_Latn lin_Latn
lit_Latn lmo_Latn ltg_Latn ltz_Latn lua_Latn lug_Latn luo_Latn lus_Latn mag_Deva mai_Deva mal_Mlym mar_Deva min_Latn
mkd_Cyrl plt_Latn mlt_Latn mni_Beng khk_Cyrl mos_Latn mri_Latn zsm_Latn mya_Mymr nld_Latn nno_Latn nob_Latn npi_Deva
nso_Latn nus_Latn nya_Latn oci_Latn gaz_Latn ory_Orya pag_Latn pan_Guru pap_Latn pol_Latn por_Latn prs_Arab pbt_Arab
quy_Latn ron_Latn run_Latn rus_Cyrl sag_Latn san_Deva sat_Beng scn_Latn shn_Mymr sin_Sinh slk_Latn slv_Latn smo_Latn
sna_Latn snd_Arab som_Latn sot_Latn spa_Latn als_Latn srd_Latn srp_Cyrl ssw_Latn sun_Latn swe_Latn swh_Latn szl_Latn
tam_Taml tat_Cyrl tel_Telu tgk_Cyrl tgl_Latn tha_Thai tir_Ethi taq_Latn taq_Tfng tpi_Latn tsn_Latn tso_Latn tuk_Latn
tum_Latn tur_Latn twi_Latn tzm_Tfng uig_Arab ukr_Cyrl umb_Latn urd_Arab uzn_Latn vec_Latn vie_Latn war_Latn wol_Latn
xho_Latn ydd_Hebr yor_Latn yue_Hant zho_Hans zho_Hant zul_Latn
"""

_CODES = {"mbart": _MBART.split(), "mbart50": (_MBART + _MBART_50_ADDS).split(), "nllb": _NLLB.split()}

_LLAMA_FAMILIES = ("llama", "gemma", "internlm2", "generic")
_FAIRSEQ_FAMILIES = ("xlm-roberta", "mbart", "mbart50", "nllb")
FAMILIES = (*_LLAMA_FAMILIES, *_FAIRSEQ_FAMILIES, "t5", "albert", "deberta")
_FAIRSEQ_FIRST = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>"}
_MOST_EXTRA_IDS = 1 << 16

_MARIAN_FILES = ("source.spm", "target.spm", "vocab.json", "target_vocab.json")
_MARIAN_LANGUAGE = re.compile(">>.+<<")


def from_sentencepiece(data: bytes, config: Config) -> Definition:
    _refuse_sampling(config)
    pieces, roles = sp.read_pieces(data)
    family = config.family or "generic"
    if family in _LLAMA_FAMILIES:
        return _like_llama(pieces, roles, config, family)
    if pieces.is_unigram == (family == "nllb"):
        kinds = ("Unigram", "BPE") if pieces.is_unigram else ("BPE", "Unigram")
        problem = f"it is a {kinds[0]} model, which {config.class_name} would run as {kinds[1]}, with other ids"
        raise TokenizerError(f"{problem}; name this file to have SentencePiece's")
    return _rebuilt(pieces, config.with_class_roles(), family)


def _refuse_sampling(config: Config) -> None:
    options = config.settings.get("sp_model_kwargs")
    for key in ("enable_sampling", "add_bos", "add_eos", "reverse", "emit_unk_piece"):
        if isinstance(options, dict) and options.get(key):
            raise TokenizerError(f"tokcli cannot run it with sp_model_kwargs.{key}; remove that from the config")


def _with_extra_ids(config: Config, default: int) -> tuple[Config, list[str]]:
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
        config, sentinels = _with_extra_ids(config, 100)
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
    return definition if family in _CODES else with_class_template(definition, family)


def _with_languages(config: Config, family: str) -> tuple[Config, list[str]]:
    """Return the config with the language tokens, and the tokens that follow the pieces: those, then the mask."""
    mask = config.role_tokens.get("mask") or AddedToken("<mask>")
    if family in _CODES and mask == AddedToken(mask.content):
        mask = mask._replace(lstrip=True, normalized=family == "nllb")
        config = replace(config, role_tokens=config.role_tokens | {"mask": mask})
    codes = [AddedToken(code) for code in _CODES.get(family, ())]
    if family != "nllb":
        listed = list({token.content: token for token in (*codes, *config.listed)}.values())
        return replace(config, listed=listed), [token.content for token in (*codes, mask)]
    listed = config.listed or codes
    return replace(config, listed=listed, numbered=config.numbered or [(None, token) for token in listed]), []


def byt5_definition(config: Config) -> Definition:
    config, _ = _with_extra_ids(config.with_class_roles(), 125)
    first = [config.role_tokens.get(role) or AddedToken(f"<{role}>") for role in ("pad", "eos", "unk")]
    # The class lets a token that is given as plain text take in the spaces around it.
    first = [
        token._replace(lstrip=True, rstrip=True) if token == AddedToken(token.content) else token for token in first
    ]
    vocab = {token: id_ for id_, token in enumerate((*(token.content for token in first), *ALPHABET))}
    # With no merges, a split changes no id, and it lets words be cached.
    definition = Definition(Bpe(vocab, array("I")), bytes_split_by(None), tuple(first))
    return replace(with_class_template(config.apply(definition), "byt5"), departs_from_class=True)


def read_marian(directory: str, config: Config) -> Definition:
    """Return the source side. It keeps the files, from which the target side is made and the tokenizer is saved."""
    contents = {}
    for name in _MARIAN_FILES[: 3 + config.switch("separate_vocabs", False)]:
        with naming(os.path.join(directory, name)):
            contents[name] = read_utf8(os.path.join(directory, name))
    with naming(directory):
        _refuse_sampling(config)
        config = config.with_class_roles()
        model = _vocabulary(contents, "vocab.json", config.roles.get("unk"))
        definition = config.apply(Definition(model, {"decoder": metaspace("always")}, files=tuple(contents.items())))
        return _with_pieces(with_class_template(definition, "marian"), "source.spm")


def marian_target(source: Definition) -> Definition:
    if "target_vocab.json" in (contents := dict(source.files)):
        model = _vocabulary(contents, "target_vocab.json", source.model.unk_token)
        source = with_class_template(replace(source, model=model), "marian")
    return _with_pieces(source, "target.spm")


def _vocabulary(contents: dict[str, bytes], name: str, unk_token: str | None) -> WordLevel:
    with naming(name):
        vocab = checked_vocab(Spec(parse_json(contents[name]), "").value, "")
        if unk_token not in vocab:
            raise TokenizerError("it has no unknown token, which Marian needs; download it again")
        return WordLevel(vocab, unk_token)


def _with_pieces(definition: Definition, name: str) -> Definition:
    vocab = definition.model.vocab
    with naming(name):
        pieces, _ = sp.read_pieces(dict(definition.files)[name])
        base = sp.to_definition(pieces, pieces.types.index(sp.UNKNOWN))
    model, strays = base.model, list[str]()
    if isinstance(model, Unigram) and not model.byte_fallback:
        # SentencePiece hands on a run of unknown characters as its text, which may be a piece of the other side.
        alphabet = {text for text in pieces.of_type(sp.NORMAL, sp.USER_DEFINED) if len(text) == 1}
        strays = [token for token in vocab if token and alphabet.isdisjoint(token) and token not in model.vocab]
        model = model.with_fallbacks(strays)
    languages = [AddedToken(token, special=False) for token in vocab if _MARIAN_LANGUAGE.fullmatch(token)]
    controls = tuple(pieces.of_type(sp.UNKNOWN, sp.CONTROL))
    base = replace(
        base,
        model=model,
        added_tokens=(*definition.added_tokens, *languages),
        dialect=Dialect(True, tuple(pieces.of_type(sp.USER_DEFINED)), hidden=controls, strays=tuple(strays)),
        literal_special=definition.literal_special,
    )
    ids = vocab | added_ids(definition)
    renumbering = {id_: ids[token] for token, id_ in (model.vocab | added_ids(base)).items() if token in ids}
    return replace(definition, base=base, renumbering=renumbering)
