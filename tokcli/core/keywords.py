"""Messages name an option as its flag. In Python they are respelled, so that `--vocab-size` reads `vocab_size`."""

import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Literal

# "flags" is for a shell, and "keywords" for the jobs, whose keywords are the flags. "library" is for the Trainer, the
# Tokenizer and the batches, which keep HF's names for a few options.
Spelling = Literal["flags", "keywords", "library"]

SWITCHES = (
    "add-generation-prompt allow-lossy bigram bos byte-fallback chat cleanup count eos explain formats gitignore "
    "literal-special lowercase no-add-special no-default-specials no-sync offsets pad parallel per-file resume "
    "shuffle skip-special specials-last split-digits strict sweep waste whole-characters"
)
WITH_VALUES = (
    "add add-token allow-special bos-token budget character-coverage chat-template check checksum chunk claim config "
    "corpus delimiter dictionary dictionary-for digits dropout dtype encoding eos-token errors extend field find "
    "format glob global-merges header html id input-format jobs keep lang like list max-length max-token-length "
    "max-tokens max-words min-frequency min-length model normalize output overflow overlap pack pad-to-multiple-of "
    "pad-token parity parity-window pattern preset prune ray reserve save-counts script seed separator shard-tokens "
    "sizes slice special summary superword-sample superwords target target-dictionary target-field target-lang "
    "target-tokenizer template text to tokenizer tools unit val-fraction verify vocab vocab-size weight"
)
_SHORT = {"o": "output", "t": "tokenizer", "j": "jobs"}
_IN_LIBRARY = {
    "special": "special_tokens",
    "no-add-special": "add_special_tokens=False",
    "no-default-specials": "default_specials=False",
}
# Words that are values where they follow a flag.
_VALUES = (
    r"strict|replace|skip|bytes|line|paragraph|file|text|raw|jsonl|csv|tsv|parquet|ids|tokens|bin|uint16|uint32|"
    r"utf-[\w-]*\w|vocab|merges|(?:cut|drop|split)(?! off)|all|yes|no|[0-9]+(?:\.[0-9]+)?"
)
# The first alternative passes over quoted text, which is the user's.
_FLAG = rf"""(?<!\w)(['"]).*?\1(?!\w)|(?<![^\s(])--?([a-z][a-z-]*)(?![\w/-]|\.\w)(?: ({_VALUES})(?![\w/-]))?"""

_spelling: ContextVar[Spelling] = ContextVar("spelling", default="library")


@contextlib.contextmanager
def spelling_options(spelling: Spelling) -> Iterator[None]:
    """Choose the spelling for messages made in this block. Once it is "flags", it stays so."""
    token = _spelling.set("flags" if _spelling.get() == "flags" else spelling)
    try:
        yield
    finally:
        _spelling.reset(token)


def respelled(message: str) -> str:
    return message if _spelling.get() == "flags" else re.sub(_FLAG, _as_keyword, message)


def _as_keyword(match: re.Match[str]) -> str:
    name, value = _SHORT.get(match[2], match[2]), match[3]
    is_switch = name in SWITCHES.split()
    if not (is_switch or name in WITH_VALUES.split()) or (name == match[2]) != match[0].startswith("--"):
        return match[0]
    keyword = name.replace("-", "_") + "=True" * is_switch
    if _spelling.get() == "library":
        keyword = _IN_LIBRARY.get(name, keyword)
    if value is None or is_switch:
        return f"{keyword} {value}" if value else keyword
    if value in ("yes", "no"):
        return f"{keyword}={value == 'yes'}"
    return f"{keyword}={value}" if value[0].isdigit() else f'{keyword}="{value}"'
