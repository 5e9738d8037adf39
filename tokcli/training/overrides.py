"""A recipe's components, as the flags change them."""

import re

from tokcli.errors import TokenizerError, UsageError
from tokcli.pipeline.added_tokens import FindTokens
from tokcli.pipeline.piece import Piece
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.presets import sequence, split, stages
from tokcli.pipeline.spec import Json
from tokcli.pipeline.steps import run_steps
from tokcli.text.pattern import Pattern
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


def overridden(components: Json, options: TrainingOptions, *, byte_fallback: bool) -> Json:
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


def check_digits(pipeline: Pipeline, digits: str) -> None:
    if digit_groups(pipeline) != re.findall(DIGIT_PATTERNS[digits].replace(r"\p{N}", "[0-9]"), "1234567"):
        raise UsageError("--digits cannot undo this tokenizer's own split of digits; give a whole --pattern instead")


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
        raise UsageError(f"--pattern: {error}") from None
    spaces = [{"type": "WhitespaceSplit"}] * any(stage["type"] in _DROP_SPACES for stage in splitters)
    markers = [stage for stage in splitters if stage["type"] == "Metaspace"]
    spelling = [stage | {"use_regex": False} for stage in splitters if stage["type"] == "ByteLevel"]
    return [*spaces, *markers, split(pattern), *spelling]
