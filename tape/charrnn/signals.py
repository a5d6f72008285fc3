"""Ctrl-C and SIGTERM, put off until the step is done and the model is saved."""

import signal
import threading
import time
from types import FrameType
from typing import Any, NoReturn

_ECHO = 2.0  # seconds in which a repeat is the same request: launchers send some signals twice


class StopRequest:
    """Inside `with`, a signal only sets `number`. If the user asks again, it stops at once."""

    def __init__(self) -> None:
        self.number = 0
        self._since = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not None:  # None could not be put back
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if not self.number:
            self.number, self._since = number, time.monotonic()
        elif time.monotonic() - self._since > _ECHO:
            stop(number)


def stop(number: int) -> NoReturn:
    """Do what the signal asked for."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
