"""The C++ keeps to its layers, names Python definitions that exist, and has locks that survive a fork."""

import pkgutil
import re
import shutil
import subprocess

import pytest
from support import ROOT

SOURCES = ROOT / "tokcli/engine/kernels/src"
LAYERS = ["base", "stages", "words", "parsing", "models", "encoding", "training", "python"]

# A thread holds one lock, and lets it go only once the main thread has shown that another is free.
FORKING = r"""
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "base/fork_safe_lock.hpp"

int main() {
  alarm(60);
  delete new tokcli::ForkSafeLock;
  tokcli::ForkSafeLock held, other;
  std::atomic<int> step = 0;
  std::thread holder([&] {
    const std::lock_guard locked(held);
    for (step = 1; step != 2;) usleep(1000);
    usleep(100000);
  });
  while (step != 1) usleep(1000);
  if (!other.try_lock()) _exit(2);
  other.unlock();
  step = 2;
  if (fork() == 0) _exit(held.try_lock() && other.try_lock() && (tokcli::ForkSafeLock(), true) ? 0 : 1);
  int status;
  wait(&status);
  holder.join();
  return status ? 3 : held.try_lock() && other.try_lock() ? 0 : 4;
}
"""


def found(pattern):
    return [(path, match) for path in sorted(SOURCES.glob("*/*")) for match in re.findall(pattern, path.read_text())]


def test_includes_point_down():
    assert sorted(folder.name for folder in SOURCES.iterdir()) == sorted(LAYERS)
    includes = [(path, path.parent.name, name) for path, name in found(r'#include "(.*)"')]
    assert includes
    upward = [(path, name) for path, layer, name in includes if LAYERS.index(name.split("/")[0]) > LAYERS.index(layer)]
    assert upward == []
    assert {path.parent.name for path, _ in found(r"#include <(?:nanobind|Python)")} == {"python"}


def test_comments_name_python_definitions_that_exist():
    def exists(name):
        if "/" in name:
            return (ROOT / "tokcli" / name).exists()
        try:
            return bool(pkgutil.resolve_name(f"tokcli.{name}"))
        except (ImportError, AttributeError):
            return False

    reference = re.compile(r"[\w/]+/\w+\.pyi?\b|\b[a-z]+(?:\.\w+){2,}")
    names = [(path.name, name) for path, comment in found("//.*") for name in reference.findall(comment)]
    assert names
    assert [(file, name) for file, name in names if not exists(name)] == []


@pytest.mark.skipif(not shutil.which("c++"), reason="it needs a C++ compiler")
def test_locks_are_apart_and_all_are_free_after_a_fork(tmp_path):
    (tmp_path / "forking.cpp").write_text(FORKING)
    subprocess.run(["c++", "-std=c++20", "-pthread", f"-I{SOURCES}", "forking.cpp"], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "a.out"], check=True)
