"""A record of each finished download from the Hub, by which later runs find the files without huggingface_hub.

Importing that library and asking the Hub take longer than loading most tokenizers does.
"""

import contextlib
import os
import time
import zlib

import orjson

from tokcli.core.errors import OutputError
from tokcli.storage import files
from tokcli.storage.output import atomic_output
from tokcli.storage.urls import is_offline

FORMAT, VERSION = "tokcli-hub-record", 1
FRESH_SECONDS = 24 * 60 * 60


def parts_of(name: str) -> tuple[str, str, str]:
    """Return the repository, the folder in it, and the revision of `[owner/]name[/folder][@revision]`."""
    path, _, revision = name.partition("@")
    steps = path.split("/")
    return "/".join(steps[:2]), "/".join(steps[2:]), revision or "main"


def recorded_directory(name: str, *, at_any_age: bool = False) -> str | None:
    """Return the cache directory that holds all the files, if the Hub need not be asked about them again."""
    _, folder, revision = parts_of(name)
    root = _repository_cache(name)
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        record = orjson.loads(files.read_start(_record_path(name), 1 << 16))
        commit = record["commit"]
        directory = os.path.join(root, "snapshots", commit, folder)
        is_fresh = at_any_age or is_offline() or 0 <= time.time() - record["time"] < FRESH_SECONDS
        # Another program that shares the cache may have found that the branch has moved on.
        latest = files.read_start(os.path.join(root, "refs", revision), 64).decode().strip() or commit
        is_current = revision == commit or (is_fresh and latest == commit)
        is_ours = (record["format"], record["version"], record["name"]) == (FORMAT, VERSION, name)
        if is_ours and is_current and all(files.is_file(os.path.join(directory, file)) for file in record["files"]):
            return directory
    return None


def record_download(name: str, commit: str, names: list[str]) -> None:
    record = {"format": FORMAT, "version": VERSION, "name": name, "commit": commit, "files": names, "time": time.time()}
    # Without the record, as in a read-only cache, the next run only has to ask the Hub again.
    with contextlib.suppress(OutputError), atomic_output(_record_path(name)) as write:
        write(orjson.dumps(record))


def _record_path(name: str) -> str:
    return os.path.join(_repository_cache(name), f".tokcli-{zlib.crc32(name.encode()):08x}.json")


def _repository_cache(name: str) -> str:
    """These are the variables that huggingface_hub documents for its cache, in their order."""
    variables = os.environ
    home = variables.get("HF_HOME", os.path.join(variables.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
    cache = variables.get("HF_HUB_CACHE", variables.get("HUGGINGFACE_HUB_CACHE", os.path.join(home, "hub")))
    return os.path.join(
        os.path.expandvars(os.path.expanduser(cache)), "--".join(("models", *parts_of(name)[0].split("/")))
    )
