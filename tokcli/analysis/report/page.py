"""A report as one HTML page. It has no script and asks for nothing, and the template escapes every value."""

from collections.abc import Iterable
from importlib.resources import files

import jinja2

from tokcli.analysis.report.blocks import Section
from tokcli.analysis.report.plot import WIDTH, plot


def render(title: str, parts: Iterable[Section]) -> bytes:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    named = [(type(part).__name__, part) for part in parts]
    return template.render(title=title, parts=named, plot=plot, width=WIDTH).encode(errors="backslashreplace")
