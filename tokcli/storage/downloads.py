"""Fetching a small file over HTTP, and the directories in which downloads are kept."""

import os

_TIMEOUT = 30  # seconds of silence


def download(url: str, limit: int) -> bytes:
    """Return at most `limit` bytes of the file. Any failure is an OSError."""
    import http.client
    import urllib.request

    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT) as response:
            return bytes(response.read(limit))
    except (http.client.HTTPException, ValueError) as error:
        raise OSError(str(error) or type(error).__name__) from None


def cache_directory() -> str:
    import platformdirs

    return os.environ.get("TOKCLI_CACHE_DIR") or platformdirs.user_cache_dir("tokcli", appauthor=False)


def system_temporary_directory() -> str:
    import tempfile

    return tempfile.gettempdir()


def is_offline() -> bool:
    """Return whether the user has forbidden downloads, by the variables that huggingface_hub reads."""
    value = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    return value.upper() in ("1", "ON", "YES", "TRUE")
