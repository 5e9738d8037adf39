"""Wherever a signal lands, the work ends, says nothing and leaves no file. scripts/signal_stress.py sends real ones."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import PROSE

SCRIPT = Path(__file__).with_name("interrupted.py")


def places_survived(*arguments, cwd):
    result = subprocess.run([sys.executable, SCRIPT, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)
    assert (result.stdout.strip().isdecimal(), result.stderr) == (True, ""), result.stdout + result.stderr
    return int(result.stdout)


@pytest.mark.parametrize("work", ["pool", "background", "read_ahead"])
def test_a_python_caller_gets_its_keyboard_interrupt(work, tmp_path):
    assert places_survived(work, cwd=tmp_path) > 20


@pytest.mark.parametrize("name", ["out.jsonl", "out.bin"])
@pytest.mark.slow
def test_a_job_dies_of_its_first_signal(name, trained, tmp_path):
    assert places_survived("encode", PROSE, "-t", trained, "-q", "-j", 4, "-o", name, cwd=tmp_path) > 100
