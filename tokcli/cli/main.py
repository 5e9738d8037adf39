"""The entry point: choose a command, run it, and turn whatever happens into an exit status."""

import contextlib
import gc
import io
import os
import signal
import sys
import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

from tokcli.core.errors import TokcliError, TokcliWarning, UsageError, logging_warnings, spelling_options

if TYPE_CHECKING:
    from tokcli.cli.command import Command

COMMANDS = ("train", "encode", "decode", "inspect", "convert")

_signals: list[int] = []  # that have arrived
_is_interruptible = True


def main() -> NoReturn:
    global _is_interruptible
    # Loading a vocabulary makes 100,000s of objects and no cycles; looking for some would double its time.
    gc.set_threshold(1_000_000)
    _occupy_closed_streams()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start threads that nothing here uses
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # Arrow's own keeps 50 MB more, and is no faster
    sys.unraisablehook = _on_unraisable
    try:
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
                signal.signal(getattr(signal, name), _interrupt)
        status = 0
        with contextlib.suppress(BrokenPipeError):
            status = _run(sys.argv[1:])
        with contextlib.suppress(OSError, AttributeError):
            sys.stdout.flush()
    finally:
        _is_interruptible = False
        _die_if_signalled()  # A library may have turned the signal's exception into another, or into none.
    os._exit(status)  # all output is out; a thread may still be waiting for input


def _run(arguments: list[str]) -> int:
    # Importing here lets `main` first catch signals and hold back the garbage collector.
    from tokcli.cli.console import say
    from tokcli.core.progress import announcing_to

    def show_warning(message: Any, category: type[Warning], *place: Any, **more: Any) -> None:
        if issubclass(category, TokcliWarning):
            say(f"tokcli: warning: {message}")

    warnings.simplefilter("always", TokcliWarning)
    warnings.showwarning = show_warning
    try:
        with spelling_options("flags"), logging_warnings(), announcing_to(lambda message: say(f"tokcli: {message}")):
            command = _parse(arguments)
            if isinstance(command, int):
                return command
            command.read_config()
            from tokcli.storage.output import reserving_outputs

            with reserving_outputs():
                command.run()
    except TokcliError as error:
        say(f"tokcli: error: {error}")
        return 2 if isinstance(error, UsageError) else 1
    except FileNotFoundError:
        if _has_working_directory():
            raise
        say("tokcli: error: the working directory has been deleted; change to one that exists")
        return 1
    except MemoryError:
        say("tokcli: error: out of memory; use fewer --jobs or a smaller input")
        return 1
    return 0


def _parse(arguments: list[str]) -> "Command[Any] | int":
    """Return the command to run; or an exit status, if there was only help or a usage error to show."""
    if arguments and arguments[0] in COMMANDS and (command := command_named(arguments[0]).parse(arguments[1:])):
        return command
    from tokcli.cli.command import refuse_foreign_command

    refuse_foreign_command(arguments[0] if arguments else "")
    from tokcli.cli.typer_app import answer
    from tokcli.storage.local import reporting_failure

    with reporting_failure("<stdout>"):
        status = answer({name: command_named(name) for name in COMMANDS}, arguments)
        if sys.stdout:
            sys.stdout.flush()
    return status


def _occupy_closed_streams() -> None:
    """The next file to be opened would get a closed stream's number, and with it the text meant for that stream."""
    for number in (0, 1, 2):
        try:
            os.fstat(number)
        except OSError:
            # Opened the wrong way round, stdin and stdout still fail when they are used.
            os.open(os.devnull, os.O_RDONLY if number == 1 else os.O_WRONLY)
    sys.stderr = sys.stderr or io.StringIO()  # `print` would fall back on stdout


def _has_working_directory() -> bool:
    try:
        return bool(os.getcwd())
    except FileNotFoundError:
        return False


def command_named(name: str) -> "type[Command[Any]]":
    command: type[Command[Any]] = getattr(import_module(f"tokcli.cli.{name}"), name.title())
    return command


def _interrupt(number: int, frame: object) -> None:
    """The exception lets the job stop its workers and remove its unfinished files."""
    _signals.append(number)
    if _is_interruptible:
        raise KeyboardInterrupt


def _on_unraisable(event: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception that lands in a finalizer, and the job would then go on."""
    _die_if_signalled()
    sys.__unraisablehook__(event)


def _die_if_signalled() -> None:
    """A shell stops a loop or a script only if the command really died of the signal."""
    if not _signals:
        return
    for path in list(getattr(sys.modules.get("tokcli.storage.local"), "transient", ())):  # It may be half imported.
        with contextlib.suppress(OSError):
            os.unlink(path)
    if os.name == "posix":
        signal.signal(_signals[0], signal.SIG_DFL)
        signal.raise_signal(_signals[0])
    os._exit(128 + _signals[0])
