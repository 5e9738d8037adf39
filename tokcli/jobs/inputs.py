"""A job's inputs. Each is a path, or a table with a path and its own input flags, weight and budget."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from tokcli.core.errors import UsageError, flag, quote
from tokcli.core.options import Amount, amount
from tokcli.corpus.listing import check_formats, has_members, open_paths, open_sources
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.sources import STDIN, Source, relative_paths
from tokcli.jobs.settings import EXCLUSIVE_FLAGS, INPUT_OPTIONS, CorpusSettings, listed, path_of, paths_in
from tokcli.rows.mixing.mixture import SHARE, WHOLE, Portion
from tokcli.storage.urls import is_pattern, is_url, shown

Settings = TypeVar("Settings", bound=CorpusSettings)
Value = TypeVar("Value")

INPUT_FLAGS = tuple(INPUT_OPTIONS)
SOURCE_KEYS = ("path", "weight", "budget", *INPUT_FLAGS)
MAX_WEIGHT = 1000

_MOST_REPORTED = 256  # inputs that a mixture tells apart without being asked to
_OTHERS = "other inputs"
_EXAMPLES = {
    "--weight": "PATH=W; give one such as fr.txt=2.5",
    "--budget": "PATH=AMOUNT; give one such as web/=2GB",
    "--parity": "PATH=DEV; give one such as fr/=parallel/fr.txt",
}


def unknown_key(place: str, key: str, known: Collection[str], command: str | None = None) -> UsageError:
    import difflib

    close = difflib.get_close_matches(key.replace("-", "_").lower(), known, n=1, cutoff=0.7)
    others = (
        f"see tokcli {command} --help, or put another command's key under its table, such as [encode]"
        if command
        else f"a source takes {', '.join(known).replace('_', '-')}"
    )
    remedy = f"did you mean {close[0] if '_' in key else close[0].replace('_', '-')}?" if close else others
    return UsageError(f"{place}: unknown key {quote(key)}; {remedy}")


def tables_in(inputs: Any) -> list[Mapping[str, Any]]:
    tables = [one if isinstance(one, Mapping) else {"path": one} for one in listed(inputs)]
    for number, table in enumerate(tables, 1):
        for key in table.keys() - SOURCE_KEYS:
            raise unknown_key(f"source {number}", key, SOURCE_KEYS)
    return tables


def has_tables(inputs: Any) -> bool:
    return any(isinstance(one, Mapping) for one in listed(inputs))


def open_inputs(
    settings: Settings, inputs: Any, options_of: Callable[[Settings], ReadOptions], *, takes_counts: bool = False
) -> list[Source]:
    """List the inputs. A source whose table has input flags carries its own options."""
    tables, shared = tables_in(inputs), options_of(settings)
    if not any(table.keys() & INPUT_FLAGS for table in tables):
        return (
            open_sources(paths_in(inputs), listed(settings.glob), shared, takes_counts=takes_counts) if tables else []
        )
    sources = []
    for number, table in enumerate(tables):
        path, flags = path_of(table), {name: table[name] for name in INPUT_FLAGS if name in table}
        overruled: dict[str, Any] = {name: None for pair in EXCLUSIVE_FLAGS if flags.keys() & pair for name in pair}
        own = replace(settings, **overruled | flags)
        try:
            options = options_of(own)
            if options.errors != shared.errors and (options.errors == "bytes" or options.whole_records):
                raise UsageError(f"this {flag('--errors')} has to hold for all sources; set it outside the source")
            globs = listed(own.glob) if "glob" in flags or has_members(path) else ()
            found = open_paths([path], globs, options, takes_binary=options.takes_binary, takes_counts=takes_counts)
            if flags:
                check_formats(found, _as_far_as_given(options, flags))
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None
        sources += [source._replace(input=number, options=options if flags else None) for source in found]
    return sources


def _as_far_as_given(options: ReadOptions, flags: Collection[str]) -> ReadOptions:
    """A flag for all sources need not apply to each, as with several files on a command line."""
    unset: dict[str, Any] = {"field": None, "header": None, "delimiter": None, "separator": None, "unit": "line"}
    return replace(options, **{name: value for name, value in unset.items() if name not in flags})


def weight_of(value: object) -> float:
    try:
        weight = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        weight = 0
    if not 1 / MAX_WEIGHT <= weight <= MAX_WEIGHT:
        raise UsageError(f"a weight cannot be {quote(weight or value)}; give one from {1 / MAX_WEIGHT} to {MAX_WEIGHT}")
    return weight


def by_path(named: str, given: Any, read: Callable[[str], Value]) -> dict[str, Value]:
    """Read a repeatable flag whose values are PATH=VALUE. From Python, it may be a dict."""
    pairs = given.items() if isinstance(given, Mapping) else (str(one).rpartition("=")[::2] for one in listed(given))
    values = {}
    for path, value in pairs:
        if not path:
            raise UsageError(f"{flag(named)} {quote(value)} is not {_EXAMPLES[named]}")
        values[path_of(path)] = read(value)
    return values


def holders(named: str, paths: Iterable[str], names: Sequence[str], sources: Sequence[Source]) -> list[str | None]:
    """Return for each source the nearest of these paths that holds it: a file, a directory, a pattern or an input."""
    normal, inputs = {path: _normal(path) for path in paths}, list(map(_normal, names))
    if not normal:
        return [None] * len(sources)
    # Each file looks up its own ancestors, so that the cost does not grow with the paths times the files.
    at_place, patterns_under = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for path, place in normal.items():
        at_place[place].append(path)
        if is_pattern(place):
            patterns_under[os.path.dirname(re.split(r"[*?[]", place)[0])].append(path)

    def holders_of(source: Source) -> Iterator[str]:
        yield from at_place.get(inputs[source.input], ())
        file = place = _normal(source.path or STDIN)
        while True:
            yield from at_place.get(place, ())
            yield from (path for path in patterns_under.get(place, ()) if fnmatchcase(file, normal[path]))
            if place == (place := os.path.dirname(place)):
                return

    found = [list(holders_of(source)) for source in sources]
    for path in normal.keys() - {path for paths_ in found for path in paths_}:
        name = path if is_url(path) else os.path.relpath(path)
        raise UsageError(f"{named} names {name}, which is not an input; list it among the files too")
    nearness = {path: (len(place), number) for number, (path, place) in enumerate(normal.items())}
    return [max(paths_, key=nearness.__getitem__, default=None) for paths_ in found]


def _normal(path: str) -> str:
    return shown(path).rstrip("/") if is_url(path) else os.path.abspath(path)


def portions_of(
    inputs: Any, sources: Sequence[Source], weights: Any, budgets: Any
) -> tuple[list[Source], list[Portion]]:
    """Divide the files among a mixture's sources: the paths that the flags name, and then the inputs.

    Each file is returned with its source's number as its `input`.
    """
    tables = tables_in(inputs)
    names = [shown(path_of(table)) for table in tables]
    by_flag = {path: Portion(shown(path), weight) for path, weight in by_path("--weight", weights, weight_of).items()}
    spellings = {_normal(path): path for path in reversed(by_flag)}
    for path, budget in by_path("--budget", budgets, _budget_of).items():
        same = spellings.setdefault(_normal(path), path)
        by_flag[same] = by_flag.get(same, Portion(shown(path)))._replace(budget=budget)
    named = (
        f"{flag('--weight')} or {flag('--budget')}"
        if weights and budgets
        else flag("--weight")
        if weights
        else flag("--budget")
    )
    portions: dict[object, Portion] = {}
    keys: list[object] = []
    for source, holder in zip(sources, holders(named, by_flag, names, sources), strict=True):
        table = tables[source.input]
        is_named = table.keys() & {"weight", "budget"} or len(tables) <= _MOST_REPORTED
        keys.append(key := holder or (source.input if is_named else None))
        if key not in portions:
            own = _portion_of(names[source.input], table) if is_named else Portion(_OTHERS)
            portions[key] = by_flag[holder] if holder else own
    numbers = {key: number for number, key in enumerate(portions)}
    return [source._replace(input=numbers[key]) for source, key in zip(sources, keys, strict=True)], [
        *portions.values()
    ]


def _portion_of(name: str, table: Mapping[str, Any]) -> Portion:
    weight, budget = table.get("weight"), table.get("budget")
    return Portion(name, None if weight is None else weight_of(weight), None if budget is None else _budget_of(budget))


def _budget_of(value: object) -> Amount:
    if not (share := re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]{1,4})?) ?%", str(value).strip())) or not float(share[1]):
        return amount(flag("--budget"), value)
    return Amount(round(float(share[1]) * WHOLE / 100), SHARE)


def refuse_portions(inputs: Any, command: str) -> None:
    if any(table.keys() & {"weight", "budget"} for table in tables_in(inputs)):
        raise UsageError(f"{command} reads each source once and whole; leave out its weight and its budget")


def source_names(paths: Sequence[str]) -> list[str]:
    """Name a mixture's sources for an output: a URL as it is, and a path from the directory that holds them all."""
    local = [path for path in paths if not is_url(path)]
    names = dict(zip(local, relative_paths([os.path.abspath(path) for path in local]), strict=True))
    return [shown(path) if is_url(path) else path if path in ("<stdin>", _OTHERS) else names[path] for path in paths]
