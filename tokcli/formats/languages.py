"""A tokenizer for one language, and for the target side of a translation.

NLLB, mBART and Whisper mark a text's language with a token.
"""

import re
from dataclasses import replace

from tokcli.core.errors import TokenizerError, UsageError, flag, quote, stop
from tokcli.engine.pipeline.definition import Definition
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.presets import template
from tokcli.formats.class_pipelines import added_ids, with_components
from tokcli.formats.hf_classes import TRANSLATING, WITH_LANGUAGE_TOKENS, family_of

_ENGLISH = {"mbart": "en_XX", "mbart50": "en_XX", "nllb": "eng_Latn"}
_WHISPER_LANGUAGE = re.compile(r"<\|([a-z]{2,3})\|>")


def _source_language(definition: Definition) -> str:
    settings = definition.settings
    return str(settings.get("src_lang") or _ENGLISH[str(family_of(settings.get("tokenizer_class")))])


def with_language_token(definition: Definition, lang: str | None, named: str = flag("--lang")) -> Definition:
    """Rebuild the template for the language, as the class does. None stands for the config's language."""
    settings = definition.settings
    family, ids = str(family_of(settings.get("tokenizer_class"))), added_ids(definition)
    if family == "whisper":
        return _with_whisper_prefix(definition, lang, ids, named)
    code = lang or _source_language(definition)
    if code not in ids or code in definition.roles.values():
        _refuse_language(code, [token for token in ids if token not in definition.roles.values()], named, bool(lang))
    comes_last = family == "mbart" or (family == "nllb" and settings.get("legacy_behaviour"))
    layouts = ("A eos lang", "A B eos lang") if comes_last else ("lang A eos", "lang A B eos")
    post_processor = template(layouts, definition.roles | {"lang": code}, ids.get)
    definition = with_components(definition, post_processor=post_processor)
    return replace(definition, settings=settings | {"src_lang": lang}, lang=lang) if lang else definition


def _refuse_language(code: str, known: list[str], named: str, is_from_user: bool) -> None:
    close = [other for other in known if other.lower().startswith(code[:2].lower())] or known
    problem = f"this tokenizer has no language {quote(code)}"
    if is_from_user:
        raise UsageError(f"{problem}; give {named} one such as {', '.join(close[:4]) or 'its config lists'}")
    raise TokenizerError(f"{problem}, which its config names; give {named} one such as {', '.join(close[:4])}")


def _with_whisper_prefix(definition: Definition, lang: str | None, ids: dict[str, int], named: str) -> Definition:
    settings = definition.settings
    code = lang or str(settings.get("language") or "").lower()
    saved = _WHISPER_LANGUAGE.search(str(definition.components.get("post_processor")))
    if not lang and len(code) > 3 and saved:  # the config spells the language out, and the template has its code
        code = saved[1]
    if code and not (f"<|{code}|>" in ids and _WHISPER_LANGUAGE.fullmatch(f"<|{code}|>")):
        _refuse_language(code, _WHISPER_LANGUAGE.findall(" ".join(ids)), named, bool(lang))
    names = ["startoftranscript", code, settings.get("task"), not settings.get("predict_timestamps") and "notimestamps"]
    tokens = {str(name): f"<|{name}|>" for name in names if name}
    if missing := [token for token in tokens.values() if token not in ids]:
        raise TokenizerError(
            f"Whisper's post-processor needs {missing[0]}, which no file adds; get its added_tokens.json"
        )
    prefix = " ".join(tokens)
    post_processor = template((f"{prefix} A eos", f"{prefix} A B:1 eos:1"), definition.roles | tokens, ids.get)
    if not lang and not code and not settings.get("task") and _has_prefix(definition, list(tokens.values())):
        return definition
    definition = with_components(definition, post_processor=post_processor)
    return replace(definition, settings=settings | {"language": lang}) if lang else definition


def _has_prefix(definition: Definition, tokens: list[str]) -> bool:
    saved = definition.components.get("post_processor")
    inserted = saved.get("special_tokens") if isinstance(saved, dict) else None
    return isinstance(inserted, dict) and set(inserted) == {*tokens, definition.roles.get("eos")}


def with_language(definition: Definition, lang: str | None, name: str, named: str = flag("--lang")) -> Definition:
    """Return the definition for text in the language. None stands for the language that it was saved with."""
    family = family_of(definition.settings.get("tokenizer_class"))
    if definition.segmenter:
        from tokcli.engine.pipeline.moses import Moses

        assert isinstance(definition.segmenter, Moses)
        moses = replace(definition.segmenter, lang=lang or definition.segmenter.lang)
        moses.check()
        return replace(definition, segmenter=moses, lang=lang or definition.lang)
    if not lang:
        return definition
    if family in WITH_LANGUAGE_TOKENS:
        return with_language_token(definition, lang, named)
    if family == "marian":
        raise UsageError(f"{named} does not apply to Marian; start the source text with a code such as >>fra<<")
    if definition.base and definition.base.segmenter:
        return replace(definition, base=with_language(definition.base, lang, name, named))
    raise UsageError(f"{named} applies only to XLM, NLLB, mBART and Whisper, and {name} is none of them; leave it out")


def needs_language(pipeline: Pipeline) -> bool:
    """Tell whether the tokenizer marks each text with a language, and none has been chosen for it."""
    definition = pipeline.definition
    return family_of(definition.settings.get("tokenizer_class")) in TRANSLATING and not definition.lang


def target_side(pipeline: Pipeline, lang: str | None) -> Pipeline:
    """Return the pipeline for the target side of a pair, which is the source's own where nothing differs."""
    definition = target = pipeline.definition
    family = family_of(definition.settings.get("tokenizer_class"))
    if family in TRANSLATING and not (lang := lang or definition.settings.get("tgt_lang")):
        stop(f"the targets would be marked with the source's language token; give {flag('--target-lang')}", UsageError)
    elif family in TRANSLATING and not definition.lang and lang == _source_language(definition):
        stop(
            f"the sources would be marked as {lang}, like the targets; give their language as {flag('--lang')}",
            UsageError,
        )
    if lang:
        target = with_language(definition, str(lang), "this tokenizer", flag("--target-lang"))
    elif family == "marian" and definition.base:
        from tokcli.formats.from_sentencepiece import marian_target

        target = marian_target(definition)
    elif definition.lang:  # it was chosen for the source, and must give way to the language of a target's dictionary
        target = replace(definition, lang=None)
    return pipeline if target is definition else Pipeline(target, literal_special=pipeline.literal_special)
