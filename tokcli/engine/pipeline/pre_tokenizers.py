"""tokenizer.json's pre-tokenizers, as steps."""

from collections.abc import Callable
from functools import reduce
from operator import or_

from tokcli.engine.pipeline.rewrites import CharMap
from tokcli.engine.pipeline.spec import Spec, refuse
from tokcli.engine.pipeline.steps import BEHAVIORS, ByteLevel, Prefix, Split, Step
from tokcli.engine.text import unicode
from tokcli.engine.text.pattern import Pattern
from tokcli.engine.text.pattern_syntax import MAX_REPEAT
from tokcli.engine.text.pattern_tree import Chars, Concat, Either, Repeat, Tree
from tokcli.engine.text.unicode import EVERYTHING, CharSet

GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def pre_tokenizer_steps(spec: Spec) -> list[Step]:
    return spec.build(_BUILDERS, {})


def metaspace_settings(spec: Spec) -> tuple[str, str, bool]:
    """Return the marker, when to prepend it, and whether to split. The decoder has the same fields."""
    marker = spec.char("replacement", "▁")
    legacy_default = "never" if spec.value.get("add_prefix_space") is False else "always"
    scheme = spec.choice("prepend_scheme", ("always", "first", "never"), legacy_default)
    return marker, scheme, spec.get("split", bool, True)


def byte_level_settings(spec: Spec) -> tuple[bool, bool, bool]:
    """The post-processor and the decoder have the same fields."""
    prefix_space, trim_offsets = (
        spec.get("add_prefix_space", bool, True),
        spec.get("trim_offsets", bool, True),
    )
    return prefix_space, trim_offsets, spec.get("use_regex", bool, True)


def _run(chars: CharSet) -> Tree:
    return Repeat(Chars(chars), 1, None)


def _keep_matches(*options: Tree) -> list[Step]:
    return [Split(Pattern(Either(options)), "Removed", invert=True)]


def _bert(spec: Spec) -> list[Step]:
    punctuation = unicode.chars("punctuation")
    return _keep_matches(Chars(punctuation), _run(~(punctuation | unicode.chars("white_space"))))


def _byte_level(spec: Spec) -> list[Step]:
    prefix_space, _, use_regex = byte_level_settings(spec)
    steps: list[Step] = [Prefix(" ", unless_before=(" ",))] if prefix_space else []
    if use_regex:
        steps.append(Split(Pattern.parse(GPT2_PATTERN)))
    return [*steps, ByteLevel()]


def _digits(spec: Spec) -> list[Step]:
    behavior = "Isolated" if spec.get("individual_digits", bool, False) else "Contiguous"
    return [Split(Pattern(Chars(unicode.chars("numeric"))), behavior)]


def _fixed_length(spec: Spec) -> list[Step]:
    length = spec.get("length", int, 5)
    if not 1 <= length <= MAX_REPEAT:
        refuse(spec.path_of("length"), f"{length} is not from 1 to {MAX_REPEAT:,}")
    return [Split(Pattern(Repeat(Chars(EVERYTHING), 1, length)))]


def _metaspace(spec: Spec) -> list[Step]:
    marker, scheme, split = metaspace_settings(spec)
    steps: list[Step] = []
    if scheme != "never":
        steps.append(Prefix(marker, unless_before=(" ", marker), only_first=scheme == "first"))
    steps.append(CharMap(CharSet.of(" "), lambda space: marker))
    return [*steps, Split(Pattern.literal(marker), "MergedWithNext")] if split else steps


def _punctuation(spec: Spec) -> list[Step]:
    return [Split(Pattern(Chars(unicode.chars("punctuation"))), spec.choice("behavior", BEHAVIORS, "Isolated"))]


def _split(spec: Spec) -> list[Step]:
    pattern, _ = spec.pattern()
    return [Split(pattern, spec.choice("behavior", BEHAVIORS, "Isolated"), invert=spec.get("invert", bool, False))]


def _unicode_scripts(spec: Spec) -> list[Step]:
    """Characters of no script join the run before them; as in HF, they are lost where there is none."""
    scriptless = ~reduce(or_, unicode.scripts())
    runs = (Concat((Chars(script), Repeat(Chars(script | scriptless), 0, None))) for script in unicode.scripts())
    return _keep_matches(*runs)


def _whitespace(spec: Spec) -> list[Step]:
    word = unicode.chars("word")
    return _keep_matches(_run(word), _run(~(word | unicode.chars("white_space"))))


_BUILDERS: dict[str, Callable[[Spec], list[Step]]] = {
    "BertPreTokenizer": _bert,
    "ByteLevel": _byte_level,
    "CharDelimiterSplit": lambda spec: [Split(Pattern.literal(spec.char("delimiter")), "Removed")],
    "Digits": _digits,
    "FixedLength": _fixed_length,
    "Metaspace": _metaspace,
    "Punctuation": _punctuation,
    "Sequence": lambda spec: [s for item in spec.children("pretokenizers") for s in pre_tokenizer_steps(item)],
    "Split": _split,
    "UnicodeScripts": _unicode_scripts,
    "Whitespace": _whitespace,
    "WhitespaceSplit": lambda spec: _keep_matches(_run(~unicode.chars("white_space"))),
}
