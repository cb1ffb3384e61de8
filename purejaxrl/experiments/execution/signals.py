"""Deferral of SIGINT and SIGTERM, so that an experiment can save before it exits."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType

type _Handler = Callable[[int, FrameType | None], object] | int | None


@contextlib.contextmanager
def defer_signals(signal_numbers: Sequence[int]) -> Iterator[list[int]]:
    """Yields the list of pending signals, and raises the first of them when the body returns.

    Only one signal is deferred. A second goes to the original handler immediately.
    """
    pending_signals: list[int] = []
    original_handlers: dict[int, _Handler] = {}

    def restore_handlers() -> None:
        for signal_number, handler in original_handlers.items():
            signal.signal(signal_number, handler)

    def record_signal(signal_number: int, frame: FrameType | None) -> None:
        pending_signals.append(signal_number)
        restore_handlers()

    if threading.current_thread() is threading.main_thread():
        for signal_number in signal_numbers:
            if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                original_handlers[signal_number] = signal.signal(signal_number, record_signal)
    try:
        yield pending_signals
    finally:
        restore_handlers()
    if pending_signals:
        signal.raise_signal(pending_signals[0])
