"""Make the pictures in docs/images from the sample corpora. It needs chromium, and fonts for CJK, Arabic and emoji."""

import io
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

ROOT = Path(__file__).resolve().parent.parent
LANGUAGES = {"english": (0, 10), "french": (11, 14), "russian": (16, 19), "arabic": (20, 21), "chinese": (23, 25)}
TEXT = "The ferry left at 6:45. 渡船晚了 🚢 غادرت"


def tokcli(work: Path, *arguments: str | Path) -> str:
    environment = os.environ | {"FORCE_COLOR": "1", "COLUMNS": "80", "TERM": "xterm-256color", "NO_COLOR": ""}
    command = [sys.executable, "-m", "tokcli", *arguments]
    return subprocess.run(command, cwd=work, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def screenshot(work: Path, markup: str, name: str, width: int, height: int) -> None:
    (work / "picture.html").write_text(f'<meta charset="utf-8"><body style="margin:0">{markup}', encoding="utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--hide-scrollbars", f"--user-data-dir={work}/profile"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    flags += [f"--window-size={width},{height}", f"--screenshot={ROOT}/docs/images/{name}.png"]
    subprocess.run(["chromium", *flags, (work / "picture.html").as_uri()], check=True, capture_output=True)


def main(work: Path) -> None:
    lines = (ROOT / "corpora/prose.txt").read_text(encoding="utf-8").splitlines(keepends=True)
    for name, (start, end) in LANGUAGES.items():
        (work / f"{name}.txt").write_text("".join(lines[start:end]), encoding="utf-8")
    sources = [ROOT / "corpora/prose.txt", *Path(sysconfig.get_path("stdlib")).glob("*.py")]
    for name, preset in (("bytes", "gpt4o"), ("wordpiece", "bert")):
        flags = ["--preset", preset, "--vocab-size", "8000", "--weight", f"{sources[0]}=4", "--errors", "replace"]
        flags += ["--unit", "line"]
        tokcli(work, "train", *sources, *flags, "-q", "-o", f"{name}.json")
    corpora = [f"--corpus={name}.txt" for name in LANGUAGES]
    both = ["inspect", "bytes.json", "wordpiece.json"]
    shown = (
        tokcli(work, "inspect", "bytes.json")
        + "\n"
        + tokcli(work, *both, "--text", TEXT, *corpora, "--sweep", "--html", "page.html")
    )

    console = Console(file=io.StringIO(), record=True, width=80)
    console.print(Text.from_ansi(re.split(r"\n\S*Tokens relative", shown)[0].rstrip()))
    picture = re.sub(r"@font-face \{.*?\}", "", console.export_svg(title="tokcli inspect"), flags=re.DOTALL)
    width, height = map(float, re.findall(r'viewBox="0 0 (\S+) (\S+)"', picture)[0])
    screenshot(work, picture.replace("Fira Code", "DejaVu Sans Mono"), "terminal", int(width), int(height))

    page = (work / "page.html").read_text(encoding="utf-8")
    for name, query in (("light", "not all"), ("dark", "all")):
        (work / f"{name}.html").write_text(page.replace("(prefers-color-scheme: dark)", query), encoding="utf-8")
    # The light half shows the page's top, and the dark half goes on from there.
    frames = (
        f'<iframe src="{name}.html" style="border:0;position:absolute;width:760px;height:5000px;{place}"></iframe>'
        for name, place in (("light", "left:0;top:0"), ("dark", "left:760px;top:-2000px"))
    )
    screenshot(work, "".join(frames), "page", 1520, 2000)


if __name__ == "__main__":
    (ROOT / "docs/images").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
