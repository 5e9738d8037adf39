"""Work that holds the GIL moves to processes once it is large enough, from any kind of script."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from busy_task import BusyTask
from support import optional_module

import tokcli
from tokcli.execution.task import LocalExecutor

_UNGUARDED = """
import multiprocessing
from busy_task import BusyTask, blocks_until_moved
from tokcli.execution.task import LocalExecutor

print("started", flush=True)
multiprocessing.set_start_method("spawn")
print(blocks_until_moved(LocalExecutor(2, 1 << 30), BusyTask()) > 1)
"""


def results(blocks, task):
    return LocalExecutor(2, blocks * task.block_size).map(task, ([number] for number in range(blocks)))


def test_a_small_job_starts_no_process():
    assert list(results(3, BusyTask())) == [(number, os.getpid()) for number in range(3)]


def test_an_unguarded_script_under_spawn_runs_once(tmp_path):
    (script := tmp_path / "script.py").write_text(_UNGUARDED)
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, env=env, timeout=120)
    assert (result.stdout, result.stderr, result.returncode) == ("started\nTrue\n", "", 0)


def test_a_workers_warning_and_error_come_back():
    with pytest.warns(tokcli.TokcliWarning, match="from a worker"), pytest.raises(tokcli.InputError, match="bad block"):
        list(results(10_000, BusyTask("complains", os.getpid())))


def run_script(script, tmp_path, **options):
    env = os.environ | {"PYTHONPATH": os.pathsep.join((str(Path(__file__).parent), str(tmp_path)))}
    imports = "from busy_task import *; from tokcli.execution.task import LocalExecutor\n"
    command = [sys.executable, "-W", "error", "-c", imports + script]
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=120, **options)


def test_ctrl_c_does_not_reach_workers_that_are_starting(tmp_path):
    """Each worker sends Ctrl-C to the script's group, as a terminal would, before any of tokcli's code runs in it."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, signal\n"
        "if 'SCRIPT' in os.environ: os.killpg(int(os.environ['SCRIPT']), signal.SIGINT)\n"
        "else: os.environ['SCRIPT'] = str(os.getpid())"
    )
    script = "import signal; signal.signal(signal.SIGINT, lambda *_: None)\n"
    script += "print(blocks_until_moved(LocalExecutor(2, 1 << 30), BusyTask()) > 1)"
    result = run_script(script, tmp_path, process_group=0)
    assert (result.stdout, result.stderr, result.returncode) == ("True\n", "", 0)


@pytest.mark.parametrize("ending", ["pass", "import torch", f"os.kill(os.getpid(), {signal.SIGKILL:d})"])
@pytest.mark.quick_cases(1)
def test_a_script_may_end_while_its_workers_run(ending, tmp_path):
    """The workers share the script's stderr, so this returns only once they have ended too."""
    if "torch" in ending:
        optional_module("torch")
    script = "loop = LocalExecutor(2, 1 << 30).map(BusyTask(), ([number] for number in range(10_000)))\n"
    result = run_script(f"{script}while next(loop)[1] == os.getpid(): pass\n{ending}", tmp_path)
    assert (result.stderr, result.returncode) == ("", -signal.SIGKILL * ("kill" in ending))


def test_a_killed_worker_is_an_error_that_names_the_remedy():
    with pytest.raises(tokcli.TokcliError, match=r"was killed.*fewer jobs"):
        list(results(10_000, BusyTask("dies", os.getpid())))
