"""The rank file of an OpenAI encoding: from tiktoken's cache, from our own, or else by one download."""

import contextlib
import hashlib
import os

import platformdirs

from tokcli.errors import OutputError, TokenizerError
from tokcli.formats.tiktoken.known import KnownRanks
from tokcli.storage import files
from tokcli.storage.notices import announce
from tokcli.storage.output import atomic_output, make_directories
from tokcli.storage.urls import is_offline

_ADDRESS = "https://openaipublic.blob.core.windows.net/encodings"
_LARGEST = 16 << 20


def ranks_of(encoding: KnownRanks) -> bytes:
    """Return the file's content. Only content with the known hash is ever used or kept."""
    file = f"{encoding.name}.tiktoken"
    cache = os.environ.get("TOKCLI_CACHE_DIR") or platformdirs.user_cache_dir("tokcli", appauthor=False)
    own = os.path.join(cache, file)
    for path in (*_in_tiktokens_cache(file), own):
        with contextlib.suppress(OSError), files.open_binary(path) as stream:
            if hashlib.sha256(data := stream.read(_LARGEST)).hexdigest() == encoding.sha256:
                return data
    url = f"{(os.environ.get('TOKCLI_ENCODINGS_URL') or _ADDRESS).rstrip('/')}/{file}"
    state = f"{own} is not the published file" if files.exists(own) else f"{encoding.name} is not cached"
    remedy = f"save {_ADDRESS}/{file} as {own}, or give its path as the tokenizer"
    if is_offline():
        raise TokenizerError(f"{state}, and HF_HUB_OFFLINE forbids a download; {remedy}")
    from tokcli.storage.remote.store import download

    try:
        data = download(url, _LARGEST)
    except OSError as error:
        raise TokenizerError(f"{state}, and its download failed ({error}); {remedy}") from None
    if hashlib.sha256(data).hexdigest() != encoding.sha256:
        raise TokenizerError(f"{state}, and what {url} sent does not have the known SHA-256; {remedy}")
    try:
        make_directories(os.path.dirname(own))
        with atomic_output(own) as write:
            write(data)
    except OutputError:
        announce(f"{own} cannot be written, so each run downloads it; set TOKCLI_CACHE_DIR to another place")
    return data


def _in_tiktokens_cache(file: str) -> list[str]:
    """tiktoken names a file after the SHA-1 of its address. An empty variable turns its cache off."""
    directory = os.environ.get("TIKTOKEN_CACHE_DIR", os.environ.get("DATA_GYM_CACHE_DIR"))
    if directory is None:
        directory = os.path.join(files.temporary_place(), "data-gym-cache")
    key = hashlib.sha1(f"{_ADDRESS}/{file}".encode(), usedforsecurity=False).hexdigest()
    return [os.path.join(directory, key)] if directory else []
