"""A tokenizer for one language, and for the target side of a translation."""

from dataclasses import replace

from tokcli.errors import UsageError, stop
from tokcli.formats.hf.classes.table import TRANSLATING, WITH_LANGUAGE_TOKENS, family_of
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.pipeline import Pipeline


def with_language(definition: Definition, lang: str | None, name: str, flag: str = "--lang") -> Definition:
    """Return the definition for text in the language. None stands for the language that it was saved with."""
    family = family_of(definition.settings.get("tokenizer_class"))
    if definition.segmenter:
        from tokcli.pipeline.moses import Moses

        assert isinstance(definition.segmenter, Moses)
        moses = replace(definition.segmenter, lang=lang or definition.segmenter.lang)
        moses.check()
        return replace(definition, segmenter=moses, lang=lang or definition.lang)
    if not lang:
        return definition
    if family in WITH_LANGUAGE_TOKENS:
        from tokcli.formats.hf.classes.languages import with_language_token

        return with_language_token(definition, lang, flag)
    if family == "marian":
        raise UsageError(f"{flag} does not apply to Marian; start the source text with a code such as >>fra<<")
    if definition.base and definition.base.segmenter:
        return replace(definition, base=with_language(definition.base, lang, name, flag))
    raise UsageError(f"{flag} applies only to XLM, NLLB, mBART and Whisper, and {name} is none of them; leave it out")


def needs_language(pipeline: Pipeline) -> bool:
    """Tell whether the tokenizer marks each text with a language, and none has been chosen for it."""
    definition = pipeline.definition
    return family_of(definition.settings.get("tokenizer_class")) in TRANSLATING and not definition.lang


def target_side(pipeline: Pipeline, lang: str | None) -> Pipeline:
    """Return the pipeline for the target side of a pair, which is the source's own where nothing differs."""
    definition = target = pipeline.definition
    family = family_of(definition.settings.get("tokenizer_class"))
    if family in TRANSLATING and not (lang := lang or definition.settings.get("tgt_lang")):
        stop("the targets would be marked with the source's language token; give --target-lang", UsageError)
    elif family in TRANSLATING and not definition.lang:
        from tokcli.formats.hf.classes.languages import source_language

        if lang == source_language(definition):
            stop(f"the sources would be marked as {lang}, like the targets; give their language as --lang", UsageError)
    if lang:
        target = with_language(definition, str(lang), "this tokenizer", "--target-lang")
    elif family == "marian" and definition.base:
        from tokcli.formats.hf.classes.marian import marian_target

        target = marian_target(definition)
    elif definition.lang:  # it was chosen for the source, and must give way to the language of a target's dictionary
        target = replace(definition, lang=None)
    return pipeline if target is definition else Pipeline(target, literal_special=pipeline.literal_special)
