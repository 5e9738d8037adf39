"""Errors for a command line that was typed from memory of another tool, which say what tokcli calls the same thing."""

import os
import re
import shlex
from collections.abc import Collection, Sequence

from tokcli.errors import InputError, UsageError, quote

_COMMANDS = {
    "encode --count": "count wc",
    "encode": "tokenize tokenise apply segment preprocess",
    "decode": "detokenize detokenise",
    "train": "learn fit build",
    "inspect": "info show stats compare diff eval check vocab",
    "convert": "export import merge join",
    "--help": "help",
    "--version": "version",
}
# These are the words of tokenizers, SentencePiece and Megatron. A word may stand for another flag in each command.
_FLAGS = {
    "--max-length": "truncate truncation max-len seq-len seq-length",
    "--pad": "padding",
    "--tokenizer": "model tokenizer-model tokenizer-path",
    "--model": "model-type algorithm",
    "--output": "out model-prefix output-prefix output-dir",
    "--format": "output-format",
    "--jobs": "workers threads num-threads num-proc num-workers",
    "--eos": "append-eod add-eos",
    "--bos": "add-bos",
    "--field": "json-keys key column text-key",
    "--special": "special-tokens control-symbols",
    "--skip-special": "skip-special-tokens",
    "--vocab-size": "size",
    "--corpus": "input",
}


def refuse_foreign_command(name: str) -> None:
    for ours, theirs in _COMMANDS.items():
        if name in theirs.split():
            raise UsageError(f"there is no command {quote(name)}; use tokcli {ours}")


def unknown_flag(command: str, flag: str, known: Collection[str]) -> UsageError:
    import difflib

    word = flag.lstrip("-").replace("_", "-")
    meant = [ours for ours, theirs in _FLAGS.items() if word in theirs.split() and ours in known]
    meant += difflib.get_close_matches(f"--{word}", known, n=1, cutoff=0.8)
    remedy = f"did you mean {meant[0]}?" if meant else f"see tokcli {command} --help"
    if word == "input" and not meant:
        remedy = "name the files with no flag before them"
    return UsageError(f"{command} has no flag {flag}; {remedy}")


def refuse_text_as_files(verb: str, inputs: Sequence[object]) -> None:
    """Point to --text where the arguments are no files, and read like words to encode or ids to decode."""
    text = " ".join(name if isinstance(name, str) else "/" for name in inputs)
    is_like_text = re.fullmatch(r"[][\d, ]+", text) if verb == "decode" else not re.search(r"/|\.\w|^-?$", text)
    if is_like_text and not any(os.path.lexists(str(name)) for name in inputs):
        raise InputError(
            f"{inputs[0]}: no such file; check the path, or to {verb} this itself give --text {shlex.quote(text)}"
        )
