"""Draw the README's chart, as an SVG file that follows the reader's light or dark setting."""

import math
from html import escape
from pathlib import Path

PATH = Path(__file__).resolve().parent.parent / "docs" / "images" / "speed.svg"

_LEFT, _WIDTH, _TOP, _ROW = 270, 400, 44, 22
_LEAST, _MOST = 0.5, 32
_STYLE = (
    "text{font:13px sans-serif;fill:#222}line{stroke:#ccc}rect{fill:#2a78d6}"
    "@media(prefers-color-scheme:dark){text{fill:#ddd}line{stroke:#555}}"
)


def draw(ratios: dict[str, float]) -> None:
    """The scale is logarithmic, and each bar starts at 1, so a loss points to the left."""

    def x(ratio: float) -> float:
        return round(_LEFT + _WIDTH * math.log(min(max(ratio, _LEAST), _MOST) / _LEAST, _MOST / _LEAST), 1)

    bottom = _TOP + _ROW * len(ratios)
    parts = [f'<text x="{x(1)}" y="16">Times as fast as the fastest peer, as a whole process</text>']
    for tick in (1, 2, 4, 8, 16):
        parts.append(f'<line x1="{x(tick)}" x2="{x(tick)}" y1="{_TOP - 4}" y2="{bottom}"/>')
        parts.append(f'<text x="{x(tick)}" y="{_TOP - 8}" text-anchor="middle">{tick}</text>')
    for row, (name, ratio) in enumerate(ratios.items()):
        y, (start, end) = _TOP + _ROW * row, sorted((x(1), x(ratio)))
        parts.append(f'<text x="{_LEFT}" y="{y + 14}" text-anchor="end">{escape(name)}</text>')
        parts.append(f'<rect x="{start}" y="{y + 2}" width="{end - start:.1f}" height="15" rx="2"/>')
        parts.append(f'<text x="{end + 5:.1f}" y="{y + 14}">{ratio:.1f}</text>')
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{_LEFT + _WIDTH + 50}" height="{bottom + 6}">'
    PATH.write_text("\n".join((opening, f"<style>{_STYLE}</style>", *parts, "</svg>\n")), encoding="utf-8")
