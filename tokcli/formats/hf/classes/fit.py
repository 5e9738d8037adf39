"""Whether a class of transformers 5, which rebuilds a tokenizer from its vocabulary, gives that tokenizer's ids."""

from tokcli.errors import TokenizerError
from tokcli.formats.hf.classes.pipelines import LAYOUTS, class_components, template
from tokcli.models.bpe import Bpe
from tokcli.models.unigram import Unigram
from tokcli.models.wordpiece import WordPiece
from tokcli.pipeline.normalizers import normalizer_steps
from tokcli.pipeline.piece import Piece
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.post_processors import Template
from tokcli.pipeline.pre_tokenizers import pre_tokenizer_steps
from tokcli.pipeline.presets import stages
from tokcli.pipeline.spec import Json, Spec
from tokcli.pipeline.steps import run_steps

_UNKNOWN_IDS = {"albert": 1, "t5": 2, "xlm-roberta": 3, "deberta": None}  # None where the class looks it up
_BPE_FAMILIES = ("clip", "gemma", "gpt2", "llama", "qwen2", "roberta")
# For these model types, transformers 5 ignores the class that tokenizer_config.json names.
_FORCED_CLASSES = {
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp"), "Qwen3_5Tokenizer"),
    "hyperclovax_vision_v2": "GPT2Tokenizer",
}


def fits(pipeline: Pipeline, family: str, **components: Json) -> bool:
    """`components` replace those of the family."""
    if not _model_fits(pipeline, family):
        return False
    charsmap = [
        step for step in stages(pipeline.components["normalizer"], "normalizers") if "Precompiled" in step.values()
    ]
    rebuilt = class_components(family, pipeline.definition.settings, charsmap) | components
    return _template_fits(pipeline, family) and _words(rebuilt) == _words(pipeline.components)


def forced_class_problem(pipeline: Pipeline, model_type: str | None) -> str | None:
    """`model_type` is that of the config.json beside the tokenizer."""
    forced = _FORCED_CLASSES.get(model_type or "")
    if not forced:
        return None
    from tokcli.pipeline.presets import QWEN35_PATTERN, bytes_split_by

    own = {"pre_tokenizer": bytes_split_by(QWEN35_PATTERN)["pre_tokenizer"]} if forced == "Qwen3_5Tokenizer" else {}
    if fits(pipeline, "gpt2" if forced == "GPT2Tokenizer" else "qwen2", **own):
        return None
    return (
        f"beside a config.json with the model type {model_type}, AutoTokenizer of transformers 5 runs this "
        f"vocabulary as {forced}, which gives other ids; load it with PreTrainedTokenizerFast.from_pretrained, "
        "or keep it in a directory of its own"
    )


def _model_fits(pipeline: Pipeline, family: str) -> bool:
    model = pipeline.definition.model
    if family in ("bert", "mpnet"):
        return isinstance(model, WordPiece) and (model.prefix, model.max_word_length) == ("##", 100)
    if family in _UNKNOWN_IDS:
        return isinstance(model, Unigram) and not model.byte_fallback and _UNKNOWN_IDS[family] in (None, model.unk_id)
    if family not in _BPE_FAMILIES or not isinstance(model, Bpe):
        return False
    expected = ("", "</w>" * (family == "clip"), family in ("gemma", "llama"), False, 0)
    return (model.prefix, model.suffix, model.byte_fallback, model.ignore_merges, model.dropout) == expected


def _template_fits(pipeline: Pipeline, family: str) -> bool:
    if family not in LAYOUTS:  # the class keeps the file's
        return True
    try:
        spelled = template(LAYOUTS[family], pipeline.definition.roles, pipeline.token_to_id)
    except TokenizerError:
        return False
    rebuilt = Template.read(Spec(spelled, "post_processor"))
    return all(rebuilt.items(texts, True) == pipeline.template.items(texts, True) for texts in (1, 2))


def _words(components: Json) -> list[list[str]]:
    """One rule has many spellings, so rules are compared by how they split test strings."""
    from tokcli.text.sample_strings import SENTENCES, sample_strings

    readers = {"normalizer": normalizer_steps, "pre_tokenizer": pre_tokenizer_steps}
    steps = [
        step for name, read in readers.items() if components.get(name) for step in read(Spec(components[name], name))
    ]
    texts = sample_strings()[: len(SENTENCES) + 400]
    return [[word.text for word in run_steps(steps, Piece(text, lead=lead))] for text in texts for lead in (0, 1)]
