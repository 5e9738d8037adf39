"""The entry point: choose a command, run it, and turn whatever happens into an exit status."""

import contextlib
import gc
import os
import signal
import sys
import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

from tokcli.errors import TokcliError, TokcliWarning, UsageError

if TYPE_CHECKING:
    from tokcli.cli.options import Command

COMMANDS = ("train", "encode", "decode", "inspect", "convert")


class _TerminatedError(BaseException):
    pass


def main() -> NoReturn:
    # Loading a vocabulary makes 100,000s of objects and no cycles; looking for some would double its time.
    gc.set_threshold(1_000_000)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start threads that nothing here uses
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), _terminate)
    try:
        status = _run(sys.argv[1:])
    except BrokenPipeError:
        status = 0
    except KeyboardInterrupt:
        _die_of(signal.SIGINT)
    except _TerminatedError as error:
        _die_of(error.args[0])
    with contextlib.suppress(OSError, AttributeError):
        sys.stdout.flush()
    os._exit(status)  # all output is out; a thread may still be waiting for input


def _run(arguments: list[str]) -> int:
    from tokcli.cli.console import say

    def show_warning(message: Any, category: type[Warning], *place: Any, **more: Any) -> None:
        if issubclass(category, TokcliWarning):
            say(f"tokcli: warning: {message}")

    warnings.simplefilter("always", TokcliWarning)
    warnings.showwarning = show_warning
    try:
        command = command_named(arguments[0]).parse(arguments[1:]) if arguments and arguments[0] in COMMANDS else None
        if command is None:
            from tokcli.cli.typer_app import parse

            parsed = parse({name: command_named(name) for name in COMMANDS}, arguments)
            if isinstance(parsed, int):
                return parsed
            command = parsed
        command.run()
    except TokcliError as error:
        say(f"tokcli: error: {error}")
        return 2 if isinstance(error, UsageError) else 1
    except MemoryError:
        say("tokcli: error: out of memory; use fewer --jobs or a smaller input")
        return 1
    return 0


def command_named(name: str) -> "type[Command]":
    command: type[Command] = getattr(import_module(f"tokcli.cli.{name}"), name.title())
    return command


def _terminate(number: int, frame: object) -> None:
    raise _TerminatedError(number)


def _die_of(number: int) -> NoReturn:
    """A shell stops a loop or a script only if the command really died of the signal."""
    if os.name == "posix":
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
    os._exit(128 + number)
