"""Work that holds the GIL moves to processes once it is large enough, from any kind of script."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from busy_task import BusyTask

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
        list(results(10_000, BusyTask("complains")))


def test_a_killed_worker_is_an_error_that_names_the_remedy():
    with pytest.raises(tokcli.TokcliError, match=r"was killed.*fewer jobs"):
        list(results(10_000, BusyTask("dies")))
