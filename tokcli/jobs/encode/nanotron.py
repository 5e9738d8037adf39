"""The tokenizer's name in a .ds.metadata file, which nanotron gives to AutoTokenizer.

That takes a Hub name with no revision, or a directory. No output may hold an absolute path, so a directory is named
from the working directory, as nanotron's own config would name it.
"""

import os
import re

from tokcli.errors import UsageError, stop
from tokcli.formats.fingerprint import fingerprint
from tokcli.jobs.settings import DEFAULT_TOKENIZER
from tokcli.pipeline.pipeline import Pipeline
from tokcli.storage import files
from tokcli.storage.output import names_directory
from tokcli.storage.urls import is_url

_COPY = ".tokenizer-"


def loadable_name(name: str | None, pipeline: Pipeline, output: str) -> str:
    """Return the tokenizer's own name if that will load, and else the place for a copy beside the shards."""
    if name and not (is_url(name) or pipeline.base):
        directory = os.path.dirname(name) if os.path.basename(name) == DEFAULT_TOKENIZER else name
        if files.is_file(os.path.join(directory, DEFAULT_TOKENIZER)) and not re.search(r"[|\n]", directory):
            return os.path.relpath(directory or ".") if os.path.isabs(directory) else directory or "."
        if not files.exists(name) and (on_hub := re.fullmatch(r"([\w.-]+/[\w.-]+)(?:@main)?", name)):
            return on_hub[1]
    if is_url(output) or pipeline.base or re.search(r"[|\n]", output):
        problem = "nanotron needs a Hub name or a directory for the tokenizer"
        stop(f"{problem}; make one with tokcli convert, and give that to -t", UsageError)
        return "unknown"
    beside = output if names_directory(output) else os.path.dirname(output)
    return os.path.relpath(os.path.join(beside, _COPY + fingerprint(pipeline)["sha256"][:12]))


def save_copy(pipeline: Pipeline, name: str | None) -> None:
    """The slices of a job array share one copy, so the first to end writes it."""
    if name and os.path.basename(name).startswith(_COPY) and not files.exists(os.path.join(name, DEFAULT_TOKENIZER)):
        from tokcli.formats.saving import save

        save(pipeline, os.path.join(name, ""))
