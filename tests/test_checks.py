"""The checks that CI usually leaves out run when they are due, and name tests and modules that exist."""

import ast
import os
import pkgutil
import re
import shutil
import subprocess

from support import ROOT

SANITIZERS, INSTALLS = ["test-sanitized", "test-threads"], ["check-install"]


def test_the_tests_that_scripts_name_exist():
    text = "".join(path.read_text() for path in (ROOT / "Makefile", *ROOT.glob("scripts/*.sh")))
    named = re.findall(r"(tests/[\w/]+\.py)(?:::(\w+))?", text)
    assert named
    assert [path for path, _ in named if not (ROOT / path).exists()] == []
    assert [name for path, name in named if name and f"def {name}(" not in (ROOT / path).read_text()] == []


def test_what_the_fuzzer_imports_exists():
    nodes = list(ast.walk(ast.parse((ROOT / "scripts/fuzz.py").read_text())))
    names = [f"{node.module}.{one.name}" for node in nodes if isinstance(node, ast.ImportFrom) for one in node.names]
    names += [one.name for node in nodes if isinstance(node, ast.Import) for one in node.names]
    assert [pkgutil.resolve_name(name) for name in names if name.startswith("tokcli.")]


def test_checks_run_until_they_pass_and_again_when_their_files_change(tmp_path):
    for folder in ("scripts", "tokcli/engine/kernels"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for file in ("pyproject.toml", "CMakeLists.txt", ".gitignore"):
        shutil.copy(ROOT / file, tmp_path)
    (tmp_path / ".ci").mkdir()
    (tmp_path / "make").write_text('#!/bin/sh\necho "$@" >&2\nexit $STATUS\n')
    (tmp_path / "make").chmod(0o755)

    def checks_after(changed, status=0):
        with (tmp_path / changed).open("a") as file:
            file.write("\n")
        env = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "STATUS": str(status)}
        done = subprocess.run(["bash", tmp_path / "scripts/check_changed.sh"], env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return [word for word in done.stderr.split() if word in SANITIZERS + INSTALLS]

    assert checks_after("README.md", status=2) == SANITIZERS + INSTALLS
    assert checks_after("README.md") == SANITIZERS + INSTALLS
    assert checks_after("tokcli/new.py") == []
    assert checks_after("tokcli/engine/kernels/built.so") == []
    assert checks_after("tokcli/engine/kernels/lowering.py") == SANITIZERS
    assert checks_after("pyproject.toml") == INSTALLS
    assert checks_after("tokcli/new.json") == INSTALLS
    assert checks_after("tokcli/engine/kernels/src/base/bits.hpp", status=2) == SANITIZERS + INSTALLS
    assert checks_after("README.md") == SANITIZERS + INSTALLS
