"""Short names for tokenizers and corpora."""

import os
import re
from collections.abc import Sequence

from tokcli.text.readable import readable


def short_names(names: Sequence[str]) -> list[str]:
    """Return the least of each path's end that tells them apart."""
    paths = [_parts(name) for name in names]
    shown = []
    for number, parts in enumerate(paths):
        rivals = [other for other in paths if other != parts]
        size = next(
            (size for size in range(1, len(parts)) if all(other[-size:] != parts[-size:] for other in rivals)),
            len(parts),
        )
        repeats = paths[:number].count(parts)
        shown.append(readable("/".join(parts[-size:])) + f" ({repeats + 1})" * bool(repeats))
    return shown


def corpus_names(names: Sequence[str]) -> list[str]:
    """Return the paths without the directory that they share, so that each file can still be found."""
    paths = list(map(_parts, names))
    shared = min(len(os.path.commonprefix(paths)), *(len(parts) - 1 for parts in paths)) if paths else 0
    shown = [readable("/".join(parts[shared:])) for parts in paths]
    return [
        name + f" ({repeats + 1})" * bool(repeats)
        for at, name in enumerate(shown)
        for repeats in [shown[:at].count(name)]
    ]


def _parts(name: str) -> list[str]:
    parts = [part for part in name.split(os.sep) if part not in ("", ".")] or [name]
    if parts[-1] == "tokenizer.json" and len(parts) > 1:
        parts.pop()
    if len(parts) > 2 and parts[-2] == "snapshots" and parts[-3].startswith("models--"):  # in the Hub's cache
        return parts[-3].split("--")[1:]
    return [*parts[:-1], re.sub(r"(?<=.)\.(json|txt)\Z", "", parts[-1])]
