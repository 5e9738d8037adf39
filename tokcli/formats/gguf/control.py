"""The tokens that llama.cpp finds in text because of their names, whatever type the file gives them."""

from collections.abc import Container, Iterable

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
