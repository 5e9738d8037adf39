"""How llama.cpp splits text: its pre-tokenizers, and the tokens that it finds because of their names.

A GGUF file holds only the name of a pre-tokenizer, and the type that it gives such a token does not count.
"""

from collections.abc import Container, Iterable
from typing import NamedTuple

from tokcli.core.errors import TokenizerError, flag, quote
from tokcli.engine.pipeline.pre_tokenizers import GPT2_PATTERN, pre_tokenizer_steps
from tokcli.engine.pipeline.presets import (
    GPT4_PATTERN,
    GPT4O_PATTERN,
    KIMI_PATTERN,
    LLAMA3_PATTERN,
    QWEN2_PATTERN,
    QWEN35_PATTERN,
    TEKKEN_PATTERN,
    byte_level,
    split,
    stages,
)
from tokcli.engine.pipeline.spec import Json, Spec
from tokcli.engine.pipeline.steps import Piece, run_steps
from tokcli.engine.text.sample_strings import SENTENCES, sample_strings

_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DEEPSEEK_3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    "\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    "\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_ASIAN_LETTERS = (
    "\u4e00-\u9fff\u3400-\u4dbf\u8c48-\ufaff\u3040-\u309f\u30a0-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0e7f"
    "\u0e80-\u0eff\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff"
)
_DEEPSEEK_PUNCTUATION = "!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002"
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f"
    "\ufe30-\ufe4f]+|[\u3105-\u312f]+|[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
)
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
_LINES = r"[^\n]+|\n+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_DIGITS_FROM_RIGHT = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_JAIS_SPACES = "|".join(rf"\s{{{1 << power}}}(?!\S)" for power in range(9, 1, -1)) + r"|\s{1,2}(?!\S)|\s"

KNOWN_RECIPES = (
    f"it runs train's default split, and for single digits {flag('--preset', 'qwen2')} {flag('--normalize', 'none')}"
)

_ENDS_OF_GENERATION = (
    "<|eot_id|> <|eot|> <|im_end|> <|end|> <|return|> <|call|> <|flush|> <|calls|> <end_of_turn> <|endoftext|> </s> "
    "<|eom_id|> <EOT> _<EOT> [EOT] [EOS] <|end_of_text|> <end_of_utterance> <eos> <turn|> <|tool_response> "
    "<｜end▁of▁sentence｜> [e~[ <|ifm|im_end|>"
)
_HARMONY = "<|channel|> <|message|> <|start|> <|constrain|>"
# One name of a group is taken only where the file has none of the group's keys.
_INFILL = {
    ("fim_pre", "prefix"): "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> "
    "<|prefix|> <|plamo:fim_prefix|>",
    ("fim_suf", "suffix"): "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> "
    "<|suffix|> <|plamo:fim_suffix|>",
    ("fim_mid", "middle"): "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> "
    "<|middle|> <|plamo:fim_middle|>",
    ("fim_pad",): "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    ("fim_rep",): "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    ("fim_sep",): "<|file_sep|> <|plamo:file_separator|>",
}
NAMES = frozenset(" ".join((_ENDS_OF_GENERATION, _HARMONY, *_INFILL.values())).split())
_SPARE_EOS = ("<|tool_response>", '<rfl:parameter name="')  # beside one of these, </s> is ordinary text


class SplitRule(NamedTuple):
    """One of llama.cpp's pre-tokenizers, with the names that it goes by."""

    names: tuple[str, ...]  # the first is the one that we write
    patterns: tuple[str, ...]  # each splits what the one before has left
    ignores_merges: bool = False
    adds_bos: bool = False
    is_approximated: bool = False  # llama.cpp runs a simpler pattern
    is_byte_level: bool = True  # else it is BPE over characters, with a mark for a space and byte fallback

    @property
    def pre_tokenizer(self) -> Json:
        ends_as_gpt2 = self.patterns[-1] == GPT2_PATTERN
        stages = list(map(split, self.patterns[: len(self.patterns) - ends_as_gpt2]))
        stages += [byte_level(use_regex=ends_as_gpt2)] * self.is_byte_level
        return stages[0] if len(stages) == 1 else {"type": "Sequence", "pretokenizers": stages}


def _rule(names: str, *patterns: str, **switches: bool) -> SplitRule:
    return SplitRule(tuple(names.split()), patterns, **switches)


RULES = (
    _rule(
        "gpt-2 phi-2 roberta-bpe jina-es jina-de mpt olmo jais gigachat jina-v1-en jina-v2-es jina-v2-de jina-v2-code "
        "a.x-4.0 mellum modern-bert exaone4 trillion granite-docling",
        GPT2_PATTERN,
    ),
    _rule(
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2",
        LLAMA3_PATTERN,
        ignores_merges=True,
        adds_bos=True,
    ),
    _rule("dbrx smaug-bpe chatglm-bpe", LLAMA3_PATTERN),
    _rule("glm4 glm5", LLAMA3_PATTERN, ignores_merges=True),
    _rule("qwen2 deepseek-r1-qwen stablelm2 kormo f2llmv2 domyn-edge megrez hunyuan solar-open grok-2", QWEN2_PATTERN),
    _rule("gpt-4o llama4 kanana2 talkie minimax-m2", GPT4O_PATTERN, is_approximated=True),
    _rule("tekken pixtral", TEKKEN_PATTERN, ignores_merges=True, adds_bos=True, is_approximated=True),
    _rule("starcoder smollm refact command-r codeshell exaone minerva-7b mellum2", _DIGIT, GPT2_PATTERN),
    _rule("falcon", r"[\p{P}$+<=>^~|`]+", GPT2_PATTERN, "[0-9]{3}"),
    _rule("deepseek-coder", r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT),
    _rule("deepseek-v3 hunyuan-dense joyai-llm hy_v4", _THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_3),
    _rule("qwen35", QWEN35_PATTERN),
    _rule("kimi-k2", KIMI_PATTERN, is_approximated=True),
    _rule("bloom poro-chat gpt3-finnish", _BLOOM),
    _rule("viking", _BLOOM, _DIGIT),
    _rule(
        "deepseek-llm",
        *(r"[\r\n]", rf"\s?[{_CASED_LETTERS}]+", rf"\s?[{_DEEPSEEK_PUNCTUATION}]+", r"\s+\z", _CJK, r"\p{N}+"),
    ),
    _rule("bailingmoe bailingmoe2 llada-moe", QWEN2_PATTERN.replace(r"\s*[\r\n]+", r"\s*[\r\n]")),
    _rule("seed-coder", QWEN2_PATTERN.replace(_PUNCTUATION, r" ?[^\s\p{L}\p{N}]+")),
    _rule("ufakzeka", QWEN2_PATTERN.removeprefix(f"{_CONTRACTION}|")),
    _rule("laguna", _LINES, QWEN2_PATTERN),
    _rule("minicpm5", _THREE_DIGITS, QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}+|"), ignores_merges=True),
    _rule("jais-2", LLAMA3_PATTERN.replace(r"\s+(?!\S)|\s+", _JAIS_SPACES)),
    _rule("k2-horizon", LLAMA3_PATTERN.replace(r"?\p{L}+", "?[\\p{L}\\p{M}\u200c\u200d]+")),
    _rule(
        "exaone-moe",
        rf"{_CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}(?:[\p{{L}}\p{{M}}]| \p{{L}})*|\p{{N}}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n/]?|\s*[\r\n]|\s+(?!\S)|\s+",
    ),
    _rule("inkling2 granite-embed-multi-97m", GPT4O_PATTERN, ignores_merges=True, is_approximated=True),
    _rule(
        "tekken-num3",
        TEKKEN_PATTERN.replace(r"|\p{N}|", rf"|{_DIGITS_FROM_RIGHT}|\p{{N}}{{1,2}}|"),
        ignores_merges=True,
        adds_bos=True,
        is_approximated=True,
    ),
    _rule("tiny_aya cohere2moe", r"\d{1,3}(?=(?:\d{3})*\b)", GPT4O_PATTERN, is_approximated=True),
    _rule(
        "youtu", _YOUTU_SCRIPTS, GPT4O_PATTERN.replace(_THREE_DIGITS, _DIGIT), ignores_merges=True, is_approximated=True
    ),
    _rule(
        "flint",
        *(
            _THREE_DIGITS,
            _HAN_AND_KANA,
            GPT4O_PATTERN.partition(_THREE_DIGITS)[0] + r" ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        ),
        is_approximated=True,
    ),
    _rule("spark2_5", _THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_3.replace(r"[\r\n]*|\s*[\r\n]+", r"|[\r\n]"), _DIGIT),
    _rule("afmoe", _DIGITS_FROM_RIGHT, f"[{_ASIAN_LETTERS}]+", _DEEPSEEK_3, is_approximated=True),
    _rule("superbpe", r"\p{N}+", r"(?=(?:[0-9]{3})+(?![0-9]))"),
    _rule("zonos3", r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"),
    _rule(
        "chameleon",
        *("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]|    |  ", _DIGIT, r"[\p{P}!-/:-@\[-`{-~]", GPT2_PATTERN),
        adds_bos=True,
    ),
    _rule("gemma4 granite-embed-multi-311m", _LINES, adds_bos=True, is_byte_level=False),
    _rule("sarvam-moe domyn-small", _LINES, is_byte_level=False),
)
# llama.cpp has code of its own for these, which changes the text or looks words up in its own way.
_UNSUPPORTED = ("mmbert", "nemotron-3.5-embed", "soprano", "whitespace")


def rule_named(name: str | None) -> SplitRule:
    """llama.cpp's "default" is itself a guess, for files that were converted before it kept the name."""
    rule = next((rule for rule in RULES if name in rule.names), None)
    if name in _UNSUPPORTED:
        raise TokenizerError(f"tokcli cannot run its pre-tokenizer {quote(name)}; name the model's tokenizer.json")
    if rule is None:
        problem = (
            "it names no pre-tokenizer"
            if name in (None, "", "default")
            else f"its pre-tokenizer {quote(name)} is unknown"
        )
        raise TokenizerError(f"{problem}, and tokcli never guesses one; give {flag('--preset')} or {flag('--pattern')}")
    return rule


def _is_gpt4(pre_tokenizer: Json | None) -> bool:
    first, *rest = stages(pre_tokenizer, "pretokenizers") or [{}]
    return first == split(GPT4_PATTERN) and [(s.get("use_regex"), s.get("add_prefix_space")) for s in rest] == [
        (False, False)
    ]


def nearest_rule(pre_tokenizer: Json | None, *, ignores_merges: bool) -> tuple[SplitRule, bool]:
    """Return the rule that splits the test strings most alike, and whether it splits all of them alike."""
    texts = sample_strings()[: len(SENTENCES) + 600]

    def words(spelled: Json | None) -> list[list[str]]:
        steps = pre_tokenizer_steps(Spec(spelled, "pre_tokenizer")) if spelled else []
        return [[word.text for word in run_steps(steps, Piece(text))] for text in texts]

    # cl100k's differs from Llama 3's only in not parting "\n " at the very end, which matters if that is a token.
    wanted = words(SplitRule((), (LLAMA3_PATTERN,)).pre_tokenizer if _is_gpt4(pre_tokenizer) else pre_tokenizer)
    misses = {}
    for rule in (rule for rule in RULES if rule.is_byte_level):
        misses[rule] = sum(map(list.__ne__, wanted, words(rule.pre_tokenizer)))
        if not misses[rule] and rule.ignores_merges == ignores_merges:
            break
    best = min(misses, key=lambda rule: (misses[rule], rule.ignores_merges != ignores_merges))
    return best, not misses[best]


def promoted(tokens: Container[str], keys: Container[str], pre: str | None) -> list[str]:
    """Return those of the tokens that llama.cpp finds by name. `keys` are the file's, without their prefix."""
    names = [*_ENDS_OF_GENERATION.split(), *_HARMONY.split(), *["<|user|>", "<|observation|>"] * (pre == "flint")]
    for group, spellings in _INFILL.items():
        if not any(f"{key}_token_id" in keys for key in group):
            names += _present(spellings.split(), tokens)[:1]
    return [name for name in _present(names, tokens) if name not in demoted(tokens)]


def demoted(tokens: Container[str]) -> list[str]:
    return _present(["</s>"], tokens) if _present(_SPARE_EOS, tokens) else []


def _present(names: Iterable[str], tokens: Container[str]) -> list[str]:
    return [name for name in names if name in tokens]
