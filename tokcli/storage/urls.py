"""Telling URLs and patterns from plain paths. This module loads no client."""

import os
import re

from tokcli.core.errors import without_credentials

WEB_PROTOCOLS = ("http", "https")


def protocol_of(path: str) -> str | None:
    match = re.match(r"([A-Za-z][A-Za-z0-9+.-]+)://", path) if "://" in path else None
    return match[1].lower() if match else None


def is_url(path: str) -> bool:
    return protocol_of(path) is not None


def shown(path: str) -> str:
    """Return a path as messages and manifests name it: a URL has no user, password or query."""
    protocol = protocol_of(path)
    return without_credentials(path.partition("?")[0] if protocol in WEB_PROTOCOLS else path) if protocol else path


def is_pattern(path: str) -> bool:
    """Tell whether a path has wildcards. In a web address, "?" starts the query, and "[" may be in the host."""
    is_on_web = protocol_of(path) in WEB_PROTOCOLS
    return bool(re.search(r"[*?[]", shown(path).partition("://")[2].partition("/")[2] if is_on_web else path))


def is_offline() -> bool:
    """Return whether the user has forbidden downloads, by the variables that huggingface_hub reads."""
    value = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    return value.upper() in ("1", "ON", "YES", "TRUE")
