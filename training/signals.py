"""Ctrl-C, SIGTERM and a closed terminal ask the loop to stop, so that it can finish its step and save."""

import signal
from typing import Self

STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


class StopRequest:
    signal = 0  # the number of the one that came

    def __enter__(self) -> Self:
        # `nohup` asks for SIGHUP to be ignored. A shell ignores SIGINT for every background job, which says nothing.
        heeded = [stop for stop in STOPS if stop.name != "SIGHUP" or signal.getsignal(stop) != signal.SIG_IGN]
        self.before = {stop: signal.signal(stop, self._note) for stop in heeded}
        return self

    def __exit__(self, *_: object) -> None:
        for stop, handler in self.before.items():
            signal.signal(stop, handler)

    def _note(self, number: int, _: object) -> None:
        self.signal = number
