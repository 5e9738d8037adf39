"""A recipe's components, as the flags change them."""

from tokcli.errors import TokenizerError, UsageError
from tokcli.pipeline.presets import sequence, split, stages
from tokcli.pipeline.spec import Json
from tokcli.text.pattern import Pattern
from tokcli.training.options import TrainingOptions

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
        at = next((at for at, stage in enumerate(splitters) if stage["type"] == "ByteLevel"), len(splitters))
        splitters.insert(at, {"type": "Digits", "individual_digits": True})

    decoders = stages(components.get("decoder"), "decoders")
    if byte_fallback and not any(stage["type"] == "ByteFallback" for stage in decoders):
        at = next((at for at, stage in enumerate(decoders) if stage["type"] == "Fuse"), len(decoders))
        decoders.insert(at, {"type": "ByteFallback"})

    return components | {
        "normalizer": sequence("normalizers", normalizers),
        "pre_tokenizer": sequence("pretokenizers", splitters),
        "decoder": sequence("decoders", decoders),
    }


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
