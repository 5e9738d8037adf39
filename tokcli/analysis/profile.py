"""A tokenizer without a corpus: its parts, its faults, how it is run, and whether it can take another's place."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import filterfalse, islice, zip_longest

from tokcli.analysis.vocabulary import Vocabulary
from tokcli.core.errors import InputError, note, plural
from tokcli.engine.decoder import RowDecoder, tokens_of
from tokcli.engine.encoder import EncoderPlan, UnencodableError
from tokcli.engine.kernels.backend import HOW_TO_GET_NATIVE, is_native
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.kernels.lowering import lower_steps
from tokcli.engine.kernels.text_counts import SEPARATOR, count_changed
from tokcli.engine.models.base import byte_token
from tokcli.engine.models.bpe import Bpe, FastBpe
from tokcli.engine.models.unigram import Unigram
from tokcli.engine.models.wordpiece import WordPiece
from tokcli.engine.pipeline.charsmap import SpacesByChunk
from tokcli.engine.pipeline.definition import Definition
from tokcli.engine.pipeline.pipeline import ROLES, Pipeline
from tokcli.engine.pipeline.presets import GPT4_PATTERN, GPT4O_PATTERN, LLAMA3_PATTERN, QWEN2_PATTERN, stages
from tokcli.engine.pipeline.spec import Json
from tokcli.engine.pipeline.steps import Piece, Replace, Split, run_steps
from tokcli.engine.text.byte_alphabet import ALPHABET, contrasted, quoted, readable, to_text
from tokcli.engine.text.sample_strings import SENTENCES, sample_strings
from tokcli.formats.class_pipelines import forced_class_problem
from tokcli.formats.equivalence import Comparison, encode_or_none, shrunk
from tokcli.formats.registry import kind_of
from tokcli.training.edits import is_placeholder
from tokcli.training.superwords import count_superwords

KINDS = {
    "unreachable_tokens": "tokens that no text gives",
    "missing_bytes": "bytes with no token",
    "duplicate_tokens": "tokens listed twice",
    "clashing_ids": "ids with two tokens",
    "missing_ids": "ids with no token",
    "saved_truncation": "saved truncation, which HF applies and tokcli does not",
    "saved_padding": "saved padding, which HF applies and tokcli does not",
}
_EXAMPLES = 4

# Programs may compare these values of "speed_path", so they keep their wording.
CACHED_PATH = "compiled, with a word cache, since every step has a table"
UNCACHED_PATH = "compiled, but with no word cache, since nothing splits the text"

_PATTERNS = {GPT4_PATTERN: "cl100k", GPT4O_PATTERN: "o200k", LLAMA3_PATTERN: "Llama 3", QWEN2_PATTERN: "Qwen2"}
_LISTS = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "decoder": "decoders"}


def find_faults(vocabulary: Vocabulary) -> Json:
    """Return the count of each kind as "faults", and a few of each as "fault_examples"."""
    pipeline, model = vocabulary.pipeline, vocabulary.pipeline.definition.model
    saved = {name: pipeline.definition.components.get(name) for name in ("truncation", "padding")}
    entries = Counter(model.entries) if isinstance(model, Unigram) and len(model.vocab) < model.size else {}
    found: dict[str, Sequence[object]] = {
        "unreachable_tokens": [f"{id_} {quoted(vocabulary.texts[id_], 20)}" for id_ in unreachable_ids(vocabulary)],
        "missing_bytes": [f"{byte:#04x}" for byte in _missing_bytes(pipeline)],
        "duplicate_tokens": [quoted(token) for token, count in entries.items() if count > 1],
        "clashing_ids": list(_clashes(pipeline)),
        "missing_ids": list(islice(filterfalse(pipeline.tokens.__contains__, range(pipeline.vocab_size)), _EXAMPLES)),
        **{f"saved_{name}": [_length_of(value)] * bool(value) for name, value in saved.items()},
    }
    examples = {kind: list(map(str, items[:_EXAMPLES])) for kind, items in found.items() if items}
    counts = {kind: len(items) for kind, items in found.items()}
    counts["missing_ids"] = pipeline.vocab_size - len(pipeline.tokens)
    return {"fault_count": sum(counts.values()), "faults": counts, "fault_examples": examples}


def unreachable_ids(vocabulary: Vocabulary) -> list[int]:
    """A model that does not make a token from the token's own text makes it from none."""
    pipeline, model = vocabulary.pipeline, vocabulary.pipeline.definition.model
    if pipeline.base:  # Marian's vocabulary also holds the tokens of the other side
        return []
    exempt = {*pipeline.added, *vocabulary.byte_ids, model.unk_id}
    tokens = {token: id_ for token, id_ in model.vocab.items() if id_ not in exempt}
    if isinstance(model, FastBpe):
        made = {"".join(pair) for pair in model.merges}
        return sorted(id_ for token, id_ in tokens.items() if len(token.removesuffix("</w>")) > 1 and token not in made)
    if isinstance(model, Bpe) and (model.prefix or model.suffix):
        letters = {token: token.removeprefix(model.prefix).removesuffix(model.suffix) for token in tokens}
        return sorted(id_ for token, id_ in tokens.items() if len(letters[token]) > 1 and not model.last_merge(token))
    if isinstance(model, Bpe | Unigram):
        rows = _encode(Pipeline(Definition(model, {})), [token.encode() for token in tokens])
        return sorted(id_ for id_, row in zip(tokens.values(), rows, strict=True) if row != [id_])
    # These take any word that they list, so it is the steps before them that can rule one out.
    texts = [vocabulary.texts[id_] for id_ in tokens.values()]
    rows = _encode(pipeline, texts)
    suspects = (item for item, row in zip(tokens.items(), rows, strict=True) if item[1] not in row)
    return sorted(id_ for token, id_ in suspects if not _can_continue_a_word(pipeline, token))


def _can_continue_a_word(pipeline: Pipeline, token: str) -> bool:
    model = pipeline.model
    if not isinstance(model, WordPiece) or not token.startswith(model.prefix):
        return False
    rest = token.removeprefix(model.prefix)
    return any(
        rest in word.text[1:] for first in ("a", rest[:1]) for word in run_steps(pipeline.steps, Piece(first + rest))
    )


def _encode(pipeline: Pipeline, texts: list[bytes]) -> list[list[int]]:
    encoder = EncoderPlan(pipeline, for_dropout=True).new_encoder()  # with no cut of our own between tokens
    try:
        return encoder.encode(Documents.of(texts)).rows.lists()
    except UnencodableError:
        rows = []
        for text in texts:
            try:
                rows.append(encoder.encode_text(text)[0])
            except InputError:
                rows.append([])
        return rows


def _missing_bytes(pipeline: Pipeline) -> list[int]:
    vocab = pipeline.model.vocab
    if pipeline.is_byte_level:
        return [byte for byte, char in enumerate(ALPHABET) if char not in vocab]
    if not pipeline.model.byte_fallback:
        return []
    return [byte for byte in range(256) if byte_token(byte) not in vocab and to_text(bytes([byte])) not in vocab]


def _clashes(pipeline: Pipeline) -> Iterator[str]:
    for token, id_ in pipeline.model.vocab.items():
        if pipeline.tokens[id_] != token:
            yield f"{id_} is {quoted(token, 20)} and {quoted(pipeline.tokens[id_], 20)}"


def _length_of(saved: object) -> str:
    """Nothing has checked what was saved, since it is never applied."""
    fields = saved if isinstance(saved, dict) else {}
    strategy = fields.get("strategy")
    length = fields.get("max_length", strategy.get("Fixed") if isinstance(strategy, dict) else None)
    return f"to {length} tokens" if isinstance(length, int) else "to the longest"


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


def compare(first: Vocabulary, second: Vocabulary, chat: tuple[str | None, str | None]) -> Json:
    """Tokens are matched by their spelling; or by their text, where the two spell text differently.

    `chat` has what would break the first one's conversations, and what else differs in them.
    """
    by_spelling = all(_word_start(one) == _word_start(first) for one in (first, second))
    old, new = (
        {key: id_ for id_, key in (one.pipeline.tokens if by_spelling else one.texts).items()}
        for one in (first, second)
    )
    moved = sorted((id_, new[key]) for key, id_ in old.items() if new.get(key, id_) != id_)
    gone = [old[key] for key in old.keys() - new.keys()]
    # A placeholder is there to be renamed, and no text that a model has learned holds it.
    lost = sum(not (is_placeholder(first.pipeline.tokens[id_]) and id_ in second.pipeline.tokens) for id_ in gone)
    more_rows = max(second.pipeline.vocab_size - first.pipeline.vocab_size, 0)
    untrained = len(new.keys() - old.keys())
    keeps_ids = not moved and not lost
    difference = _difference(first, second) if keeps_ids else None
    harm = keeps_ids and (_harm(first.pipeline, second.pipeline) or chat[0] or (difference and _disuse(first, second)))
    if not keeps_ids:
        verdict = (
            f"No: {plural(len(moved), 'id')} moved and {plural(lost, 'token')} gone, so embeddings must be rebuilt"
        )
    elif untrained:
        need = f"the embedding needs {plural(more_rows, 'more row')}" if more_rows else "their rows are untrained"
        verdict = f"Not as it is: every id is kept, but for {plural(untrained, 'new token')} {need}"
    elif harm:
        verdict = f"No: every id is kept, but {harm}"
    else:
        verdict = "Yes: every id is kept" + (f", though ids differ for {difference}" if difference else "")
    can_replace = keeps_ids and not (untrained or harm)
    other = _role_difference(first.pipeline, second.pipeline, ROLES) or chat[1]
    other = (f"ids differ for {difference}" if difference else other) if can_replace else verdict
    return {
        "shared_tokens": len(old) - len(gone),
        "only_in_first": len(gone),
        "only_in_second": untrained,
        "moved_ids": len(moved),
        "moved_examples": [
            f"{quoted(first.texts[before], 20)} {before} → {after}" for before, after in moved[:_EXAMPLES]
        ],
        "keeps_ids": keeps_ids,
        "can_replace": can_replace,
        "same_behaviour": not other,
        "difference": other,
        "splits_alike": keeps_ids and not difference,
        "split_example": difference,
        "verdict": verdict,
    }


def _harm(old: Pipeline, new: Pipeline) -> str | None:
    """Name a change that the model would feel in every text, or at every end of one."""
    declared = {"bos", "eos"} & old.definition.roles.keys() & new.definition.roles.keys()
    if problem := _role_difference(old, new, sorted(declared)):
        return problem
    if old.template.around(True) != new.template.around(True):
        return "other tokens go around each text"
    encoders = [(one, EncoderPlan(one).new_encoder()) for one in (old, new)]
    for text in SENTENCES:
        texts = [one.decoder.decode(tokens_of(one, encode_or_none(encoder, text) or [])) for one, encoder in encoders]
        if (words := [decoded.split() for decoded in texts])[0] != words[1]:
            before, after = contrasted(*next(pair for pair in zip_longest(*words, fillvalue="") if pair[0] != pair[1]))
            return f"it reads '{before}' as '{after}'"
    return None


def _disuse(first: Vocabulary, second: Vocabulary) -> str | None:
    count = len(set(unreachable_ids(second)) - set(unreachable_ids(first)))
    return f"no text gives {plural(count, 'token')} any more" if count else None


def _role_difference(old: Pipeline, new: Pipeline, roles: Sequence[str]) -> str | None:
    for role in roles:
        if (ids := [one.role_id(role) for one in (old, new)])[0] != ids[1]:
            was, now = (
                "none" if id_ is None else readable(one.tokens[id_]) for one, id_ in zip((old, new), ids, strict=True)
            )
            return f"its {role.upper()} is {now}, not {was}"
    return None


def _word_start(vocabulary: Vocabulary) -> tuple[bool, bytes, bytes]:
    decoder = vocabulary.pipeline.decoder
    return vocabulary.pipeline.is_byte_level, decoder.spell_alone("▁a"), decoder.spell_alone("##a</w>")


def _difference(first: Vocabulary, second: Vocabulary) -> str | None:
    if first.pipeline.template.around(True) != second.pipeline.template.around(True):
        return "any text, by the BOS and EOS around it"
    comparison = Comparison(first.pipeline, second.pipeline)
    comparison.check_built_in()
    new = (data for id_, data in second.texts.items() if first.texts.get(id_) != data)
    comparison.check(Documents.of([data.decode(errors="ignore").encode() for data in new]))
    found = comparison.smallest_difference()
    text = found.text if found else next((text for _, text in comparison.library_differences()), None)
    return None if text is None else quoted(text, 30)
