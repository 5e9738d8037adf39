"""The pool of threads: order, errors, the bound on what is read ahead, and the end of the interpreter."""

import random
import subprocess
import sys
import threading
import time

import pytest
from support import PROSE

from tokcli.corpus.blocks import Stream
from tokcli.execution.threads import map_on_threads

PATIENCE = 60


@pytest.mark.parametrize("threads", [1, 2, 7, 64])
@pytest.mark.parametrize("seed", range(4))
def test_results_come_in_the_order_of_the_input(seed, threads):
    rng = random.Random(seed)
    contents = [[(place, block) for block in range(rng.choice([0, 1, 3, 40]))] for place in range(30)]
    places = [rng.choice([list, Stream, lambda blocks: Stream(blocks, is_live=True)])(blocks) for blocks in contents]

    def work(block):
        time.sleep(0.001 * (hash(block) % 9 == 0))
        return block

    assert list(map_on_threads(lambda: work, places, threads)) == [block for blocks in contents for block in blocks]


@pytest.mark.parametrize("place", [list, Stream])
def test_the_first_error_in_the_input_is_the_one_raised(place):
    def work(number):
        if number >= 20:
            time.sleep(0.02 * (number == 20))
            raise ValueError(number)
        return number

    results = []
    with pytest.raises(ValueError, match=r"^20$"):
        results.extend(map_on_threads(lambda: work, [place([number]) for number in range(99)], 4))
    assert results == list(range(20))


def test_a_slow_reader_holds_the_input_back():
    read = []
    results = map_on_threads(lambda: int, [Stream(read.append(number) or number for number in range(10**6))], 4)
    for taken in range(1, 4):
        next(results)
        time.sleep(0.05)
        assert len(read) <= taken + 2 * 4 + 2
    results.close()


def test_two_streams_are_read_at_once():
    meeting = threading.Barrier(2, timeout=PATIENCE)

    def blocks(name):
        meeting.wait()  # It is passed only if another thread is in the other stream.
        yield name

    assert list(map_on_threads(lambda: str, [Stream(blocks("a")), Stream(blocks("b"))], 2)) == ["a", "b"]


@pytest.mark.parametrize("allowed", [0, 1])
def test_the_job_goes_on_where_the_system_refuses_threads(allowed, monkeypatch):
    start, started = threading.Thread.start, []

    def start_or_refuse(thread):
        if len(started) == allowed:
            raise RuntimeError("can't start new thread")
        started.append(start(thread))

    monkeypatch.setattr(threading.Thread, "start", start_or_refuse)
    assert list(map_on_threads(lambda: abs, [[-number] for number in range(50)], 8)) == list(range(50))


def test_a_script_may_end_in_the_middle_of_a_loop(trained, tmp_path):
    (tmp_path / "a.txt").write_bytes(PROSE.read_bytes() * (15_000_000 // PROSE.stat().st_size))
    script = (
        "import sys, tokcli\n"
        "loop = iter(tokcli.causal_batches(sys.argv[1], sys.argv[2], batch_size=1, length=8, jobs=4))\n"
        "next(loop)"
    )
    result = subprocess.run([sys.executable, "-c", script, trained, tmp_path / "a.txt"], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
