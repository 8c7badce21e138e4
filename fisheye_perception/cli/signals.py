"""Ends a command's loop on a signal, so that the command saves its results before it exits."""

import logging
import signal
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Self

log = logging.getLogger(__name__)


class DeferredSignals:
    """Defers SIGINT, SIGTERM and SIGHUP to the end of a block, which gives their exit status.

    With `ignores_sigint`, Ctrl-C is a normal end.
    """

    def __init__(self, *, ignores_sigint: bool = False) -> None:
        self._ignores_sigint = ignores_sigint
        self._previous_handlers: dict[int, Any] = {}
        self._received: signal.Signals | None = None
        self._is_reading = False

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                with suppress(ValueError):  # only the main thread receives signals
                    self._previous_handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        is_ignored = self._ignores_sigint and self._received == signal.SIGINT
        if self._received and not (is_ignored or error_type):
            log.warning("stopped by %s; the results so far are saved", self._received.name)
            signal.raise_signal(self._received)

    def take_until_signal[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield `items`. A signal interrupts the wait for an item, but never its processing."""
        iterator = iter(items)
        with suppress(KeyboardInterrupt, StopIteration):
            while True:
                try:
                    self._is_reading = True
                    if self._received:
                        return
                    item = next(iterator)
                finally:
                    self._is_reading = False
                yield item

    def _on_signal(self, number: int, _: object) -> None:
        self._received = signal.Signals(number)
        if self._is_reading:
            self._is_reading = False
            raise KeyboardInterrupt
