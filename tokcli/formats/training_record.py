"""training.json, in which a trained directory records the settings and the inputs that made it."""

import json
import os
from typing import Any

from tokcli.formats.fingerprint import fingerprint
from tokcli.pipeline.pipeline import Pipeline

FORMAT, VERSION = "tokcli-training", 1


def record_file(directory: str, pipeline: Pipeline, record: dict[str, Any]) -> dict[str, bytes]:
    """Return the file's content by its path. It has the tokenizer's hash, which shows if that is changed later."""
    document = {"format": FORMAT, "version": VERSION, "tokenizer": fingerprint(pipeline), **record}
    return {os.path.join(directory, "training.json"): json.dumps(document, indent=2).encode() + b"\n"}
