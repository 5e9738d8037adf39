"""A script that has a signal land at each place in turn where Python can raise its exception in the main thread.

Those places are the start of a function and the return from a call. Each trial runs in a forked process of its own.
It prints the first place after which the work hangs, loses the signal or leaves a file; or else the number of places.

usage: interrupted.py pool | background | read_ahead | ARGUMENTS OF TOKCLI
"""

import atexit
import faulthandler
import os
import signal
import sys
import threading

from tokcli.cli import main
from tokcli.core.background import Background, in_advance
from tokcli.corpus.blocks import Stream
from tokcli.execution.threads import map_on_threads

PATIENCE = 20  # seconds
WATCHED = ("threading.py", "contextlib.py", "/execution/", "/storage/")


def pool():
    list(map_on_threads(lambda: abs, [[1], Stream([2, 3]), [4]], 3))


def background():
    with Background(3) as threads:
        gate = threading.Lock()
        with gate:  # No call can end yet, so each gets a thread.
            calls = [threads.submit(lambda: gate.acquire() and gate.release()) for _ in range(3)]
        for call in calls:
            call.result()


def read_ahead():
    list(in_advance(abs, range(3), 2))


def trial(number, report):
    """Send the signal at the place with this number. A place in a job counts once for each caller."""
    places, is_job = set(), len(sys.argv) > 2

    def watch(frame, event, argument):
        if event in ("call", "c_return") and any(part in frame.f_code.co_filename for part in WATCHED):
            if is_job and not os.listdir():
                return
            caller = frame.f_back
            places.add((frame.f_code, frame.f_lasti, caller.f_code, caller.f_lasti) if is_job else len(places))
            if len(places) > number:
                sys.setprofile(None)
                os.write(report, f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}".encode())
                signal.raise_signal(signal.SIGINT)

    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # A caller cannot help it that Python drops an exception in a finalizer.
    sys.unraisablehook = lambda event: die_of_the_signal()
    try:
        sys.setprofile(watch)
        main.main() if is_job else globals()[sys.argv[1]]()
        sys.setprofile(None)
    except KeyboardInterrupt:
        pool()  # A caller may go on, and its script must be able to end.
        atexit._run_exitfuncs()
        die_of_the_signal()
    os._exit(0)


def die_of_the_signal():
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)


def sweep():
    if len(sys.argv) > 2:
        main._run(sys.argv[1:])  # This loads the modules once for all trials.
    whole = set(os.listdir())
    for number in range(100_000):
        for name in os.listdir():
            os.remove(name)
        reader, writer = os.pipe()
        if not (child := os.fork()):
            trial(number, writer)
        os.close(writer)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with open(reader) as report:
            place = report.read()
        if not place and not status:
            return number
        # A dataset keeps the files that its journal names, for the next run.
        left = set(os.listdir()) - whole
        if any(name.endswith(".journal") for name in left):
            left = {name for name in left if not name.endswith((".journal", ".partial"))}
        if status != -signal.SIGINT or left:
            return f"status {status} and files {left} after a signal at {place}"
    return "the places have no end"


if __name__ == "__main__":
    print(sweep())
