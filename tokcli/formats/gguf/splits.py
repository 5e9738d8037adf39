"""llama.cpp's pre-tokenizers. A GGUF file holds only the name of one."""

from typing import NamedTuple

from tokcli.errors import TokenizerError, quote
from tokcli.pipeline.piece import Piece
from tokcli.pipeline.pre_tokenizers import GPT2_PATTERN, pre_tokenizer_steps
from tokcli.pipeline.presets import (
    GPT4_PATTERN,
    GPT4O_PATTERN,
    LLAMA3_PATTERN,
    QWEN2_PATTERN,
    byte_level,
    split,
    stages,
)
from tokcli.pipeline.spec import Json, Spec
from tokcli.pipeline.steps import run_steps

_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_TEKKEN = GPT4O_PATTERN.replace(_CONTRACTION, "").replace(r"\p{N}{1,3}", r"\p{N}")
_DEEPSEEK_3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class SplitRule(NamedTuple):
    names: tuple[str, ...]  # the first is the one that we write
    patterns: tuple[str, ...]  # each splits what the one before has left
    ignores_merges: bool = False
    adds_bos: bool = False
    is_approximated: bool = False  # llama.cpp runs a simpler pattern

    @property
    def pre_tokenizer(self) -> Json:
        ends_as_gpt2 = self.patterns[-1] == GPT2_PATTERN
        stages = [*map(split, self.patterns[: len(self.patterns) - ends_as_gpt2]), byte_level(use_regex=ends_as_gpt2)]
        return stages[0] if len(stages) == 1 else {"type": "Sequence", "pretokenizers": stages}


RULES = (
    SplitRule(("gpt-2", "phi-2", "roberta-bpe", "jina-es", "jina-de", "mpt", "olmo", "jais"), (GPT2_PATTERN,)),
    SplitRule(("llama-bpe", "llama3", "llama-v3", "falcon3"), (LLAMA3_PATTERN,), ignores_merges=True, adds_bos=True),
    SplitRule(("dbrx", "smaug-bpe", "glm4", "chatglm-bpe"), (LLAMA3_PATTERN,)),
    SplitRule(("qwen2", "deepseek-r1-qwen", "stablelm2"), (QWEN2_PATTERN,)),
    SplitRule(("gpt-4o", "llama4"), (GPT4O_PATTERN,), is_approximated=True),
    SplitRule(("tekken",), (_TEKKEN,), ignores_merges=True, adds_bos=True, is_approximated=True),
    SplitRule(("starcoder", "smollm", "refact", "command-r", "codeshell", "exaone"), (r"\p{N}", GPT2_PATTERN)),
    SplitRule(("falcon",), (r"[\p{P}$+<=>^~|`]+", GPT2_PATTERN, "[0-9]{3}")),
    SplitRule(("deepseek-coder",), (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")),
    SplitRule(("deepseek-v3",), (r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_3)),
)


def rule_named(name: str | None) -> SplitRule:
    """llama.cpp's "default" is itself a guess, for files that were converted before it kept the name."""
    rule = next((rule for rule in RULES if name in rule.names), None)
    if rule is None:
        problem = (
            "it names no pre-tokenizer"
            if name in (None, "", "default")
            else f"its pre-tokenizer {quote(name)} is unknown"
        )
        raise TokenizerError(f"{problem}, and tokcli never guesses one; give --preset or --pattern")
    return rule


def _is_gpt4(pre_tokenizer: Json | None) -> bool:
    first, *rest = stages(pre_tokenizer, "pretokenizers") or [{}]
    return first == split(GPT4_PATTERN) and [(s.get("use_regex"), s.get("add_prefix_space")) for s in rest] == [
        (False, False)
    ]


def nearest_rule(pre_tokenizer: Json | None, *, ignores_merges: bool) -> tuple[SplitRule, bool]:
    """By how it splits hard strings, since one rule has many spellings; and whether it splits all of them alike."""
    from tokcli.text.hard_strings import SENTENCES, hard_strings

    texts = hard_strings()[: len(SENTENCES) + 600]

    def words(spelled: Json | None) -> list[list[str]]:
        steps = pre_tokenizer_steps(Spec(spelled, "pre_tokenizer")) if spelled else []
        return [[word.text for word in run_steps(steps, Piece(text))] for text in texts]

    # cl100k's differs from Llama 3's only in not parting "\n " at the very end, which matters if that is a token.
    wanted = words(SplitRule((), (LLAMA3_PATTERN,)).pre_tokenizer if _is_gpt4(pre_tokenizer) else pre_tokenizer)
    misses = {rule: sum(map(list.__ne__, wanted, words(rule.pre_tokenizer))) for rule in RULES}
    best = min(RULES, key=lambda rule: (misses[rule], rule.ignores_merges != ignores_merges))
    return best, not misses[best]
