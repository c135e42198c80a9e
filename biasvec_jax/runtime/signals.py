"""Signal handling, so that Ctrl-C or pre-emption stops a run at a point where no work is lost."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

from biasvec_jax.errors import Interrupted

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@contextlib.contextmanager
def handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    """Sends the stop signals (SIGINT, SIGTERM and SIGUSR1) to `handler` within a `with` block."""
    if threading.current_thread() is not threading.main_thread():  # Only the main thread gets signals.
        yield
        return
    before = {stop: signal.signal(stop, lambda number, _: handler(number)) for stop in _STOP_SIGNALS}
    try:
        yield
    finally:
        for stop, earlier in before.items():
            signal.signal(stop, earlier or signal.SIG_DFL)


@contextlib.contextmanager
def interrupting() -> Iterator[None]:
    """Turns the stop signals into `Interrupted` exceptions within a `with` block.

    Python discards an exception that is raised in a finaliser or in a garbage-collector callback, and JAX runs such a
    callback on every collection. If the exception is discarded there, the signal is sent again.
    """

    def interrupt(number: int) -> NoReturn:
        raise Interrupted(number)

    def discarded(event: "sys.UnraisableHookArgs") -> None:
        if isinstance(event.exc_value, Interrupted):
            # The delay lets this hook return before the signal arrives.
            threading.Timer(0.1, os.kill, [os.getpid(), event.exc_value.signal]).start()
        else:
            before(event)

    before, sys.unraisablehook = sys.unraisablehook, discarded
    try:
        with handled_by(interrupt):
            yield
    finally:
        sys.unraisablehook = before
