"""A tokenizer by itself: its parts, whether it loses text, and how it is run."""

from tokcli.analysis.faults import find_faults
from tokcli.analysis.vocabulary import Vocabulary
from tokcli.errors import note
from tokcli.formats.equivalence import encode_or_none, shrunk
from tokcli.formats.export import kind_of
from tokcli.formats.hf.classes.fit import forced_class_problem
from tokcli.kernels.backend import HOW_TO_GET_NATIVE, is_native
from tokcli.kernels.blocks import Documents
from tokcli.kernels.lowering import lower_steps
from tokcli.kernels.text_counts import SEPARATOR, count_changed
from tokcli.models.bpe import Bpe
from tokcli.models.fastbpe import FastBpe
from tokcli.pipeline.charsmap import SpacesByChunk
from tokcli.pipeline.pipeline import ROLES, Pipeline
from tokcli.pipeline.presets import GPT4_PATTERN, GPT4O_PATTERN, LLAMA3_PATTERN, QWEN2_PATTERN, stages
from tokcli.pipeline.spec import Json
from tokcli.pipeline.steps import Replace, Split
from tokcli.runtime.decoder import RowDecoder, tokens_of
from tokcli.runtime.encoder import EncoderPlan, UnencodableError
from tokcli.text.byte_alphabet import to_text
from tokcli.text.readable import contrasted, quoted, readable
from tokcli.text.sample_strings import SENTENCES, sample_strings
from tokcli.training.superwords import count_superwords

# Programs may compare these values of "speed_path", so they keep their wording.
CACHED_PATH = "compiled, with a word cache, since every step has a table"
UNCACHED_PATH = "compiled, but with no word cache, since nothing splits the text"

_PATTERNS = {GPT4_PATTERN: "cl100k", GPT4O_PATTERN: "o200k", LLAMA3_PATTERN: "Llama 3", QWEN2_PATTERN: "Qwen2"}
_LISTS = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "decoder": "decoders"}


def outline(name: str, pipeline: Pipeline) -> Json:
    return {"name": name, "model": kind_of(pipeline.splitter.model), "vocab_size": pipeline.vocab_size}


def profile(vocabulary: Vocabulary, plan: EncoderPlan) -> Json:
    pipeline, model = vocabulary.pipeline, vocabulary.pipeline.model
    if problem := forced_class_problem(pipeline, pipeline.definition.model_type):
        note(f"Note: {problem}")
    scripts, lengths = vocabulary.make_up()
    roles = {role: pipeline.role_id(role) for role in ROLES}
    merges = (
        len(model.merge_ids) // 3 if isinstance(model, Bpe) else len(model.merges) if isinstance(model, FastBpe) else 0
    )
    loss = _first_loss(pipeline, plan)
    return {
        "merge_count": merges,
        **({"superwords": superwords} if (superwords := count_superwords(pipeline)) else {}),
        "byte_level": pipeline.is_byte_level,
        "byte_fallback": model.byte_fallback,
        "pipeline": _pipeline(pipeline),
        "special_tokens": [
            vocabulary.entry(id_) | {"roles": [role for role in roles if roles[role] == id_]}
            for id_ in sorted({*pipeline.special_ids, *(id_ for id_ in roles.values() if id_ is not None)})
        ],
        "added_tokens": len(pipeline.added) - len(pipeline.special_ids),
        "has_chat_template": bool(pipeline.definition.settings.get("chat_template")),
        "lossless": loss is None,
        "loss_example": loss,
        "compiled": plan.is_compiled,
        "speed_path": _speed_path(plan),
        "scripts": scripts,
        "token_lengths": lengths,
        **find_faults(vocabulary),
    }


def _pipeline(pipeline: Pipeline) -> Json:
    components = pipeline.splitter.components | {"decoder": pipeline.components["decoder"]}
    parts = {name: list(map(_stage, stages(components[name], key))) for name, key in _LISTS.items()}
    if pipeline.definition.segmenter:
        parts["pre_tokenizer"].append("Moses")
    if (dialect := pipeline.splitter.definition.dialect) and not dialect.keeps_split:
        parts["pre_tokenizer"] = []  # that one is only for HF
    before, after = ([readable(pipeline.tokens.get(id_, "?")) for id_ in ids] for ids in pipeline.template.around(True))
    return parts | {"template": [*before, "TEXT", *after]}


def _stage(stage: Json) -> str:
    kind, pattern = stage["type"], next(iter(stage.get("pattern", {}).values()), "")
    if kind == "Split":
        return f"Split ({_PATTERNS[pattern]})" if pattern in _PATTERNS else f"Split {quoted(pattern, 24)}"
    if kind == "Replace":
        return f"Replace {quoted(pattern, 12)} with {quoted(stage['content'], 12)}"
    if kind == "Prepend":
        return f"Prepend {quoted(stage['prepend'], 12)}"
    return f"{kind} (lower case)" if stage.get("lowercase") else str(kind)


def _first_loss(pipeline: Pipeline, plan: EncoderPlan) -> Json | None:
    """Return the smallest test string that does not survive a round trip."""
    encoder, decoder = plan.new_encoder(), RowDecoder(pipeline)

    def decoded(text: str) -> bytes | None:
        ids = encode_or_none(encoder, text)
        return None if ids is None else pipeline.decoder.decode_bytes(tokens_of(pipeline, ids))

    def is_changed(text: str) -> bool:
        return decoded(text) != text.encode()

    failing = next(filter(is_changed, SENTENCES), None)
    if failing is None:
        texts = sample_strings()
        documents = Documents.of([text.encode() for text in texts])
        try:
            changed, first = count_changed(documents, decoder.decode(encoder.encode(documents).rows, SEPARATOR))
        except UnencodableError as error:
            changed, first = 1, error.document
        failing = texts[first] if changed else None
    if failing is None:
        return None
    again = decoded(failing := shrunk(failing, is_changed))
    shown = (readable(failing), None) if again is None else contrasted(failing, to_text(again))
    return {"text": shown[0], "decoded": shown[1]}


def _speed_path(plan: EncoderPlan) -> str:
    if not is_native():
        return f"Python, since the kernels are not in use; {HOW_TO_GET_NATIVE}"
    if plan.model is None:
        return "Python, since fastBPE merges strings that may have no id"
    if not plan.is_compiled:
        steps = plan.pipeline.steps
        step = next(step for at, step in enumerate(steps, 1) if lower_steps(steps[:at]) is None)
        reason = (
            "a pattern cannot be compiled to a table"
            if isinstance(step, Split | Replace)
            else "a user-defined symbol holds a run of spaces"
            if isinstance(step, SpacesByChunk)
            else "Metaspace's 'first' follows a step that moves the start"
        )
        return f"Python steps and a compiled model, since {reason}"
    if plan.has_phases or any(isinstance(step, Split) for step in plan.stages.before_cache):
        return CACHED_PATH
    return UNCACHED_PATH
