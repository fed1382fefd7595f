"""Temporary replacement of the SIGINT (Ctrl-C) handler."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def override_sigint_handler(handler: Callable[..., object] | signal.Handlers) -> Iterator[None]:
    """Install `handler` for SIGINT inside the context, and restore the previous handler afterwards.

    Child processes started inside the context inherit `signal.SIG_IGN`. The context has no effect outside the main
    thread, where Python forbids changing handlers, or if the current handler was not installed from Python and so
    could not be restored.
    """
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    previous_handler = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def has_default_sigint_handler() -> bool:
    """Return whether SIGINT raises `KeyboardInterrupt`, that is, the application has not installed a handler."""
    return signal.getsignal(signal.SIGINT) is signal.default_int_handler
