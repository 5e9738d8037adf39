"""Print pip constraints that hold each dependency, even an extra's, at its lower bound in pyproject.toml."""

import sys
import tomllib
from itertools import chain
from pathlib import Path

project = tomllib.loads((Path(__file__).resolve().parent.parent / "pyproject.toml").read_text("utf-8"))["project"]
for requirement in chain(project["dependencies"], *project["optional-dependencies"].values()):
    versions, semicolon, marker = requirement.partition(";")
    if ">=" not in versions:
        sys.exit(f"{requirement} has no lower bound in pyproject.toml; give it one with >=")
    print(versions.replace(">=", "==") + semicolon + marker)
