"""How the command stops. Ctrl-C, SIGTERM and a closed terminal let the loop finish its step and save.

The library installs none of these handlers.
"""

import ctypes
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from plait.configs.terminal import say

STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
ECHO_SECONDS = 0.02  # a wrapper such as `timeout` sends one signal twice: to the process, and to its group
CONSOLE_CLOSED = 2  # Windows' CTRL_CLOSE_EVENT


class StopRequest:
    signal = 0  # the number of the one that came

    @contextmanager
    def listening(self) -> Iterator[None]:
        # `nohup` asks for SIGHUP to be ignored. A shell ignores SIGINT for every background job, which says nothing.
        heeded = [stop for stop in STOPS if stop.name != "SIGHUP" or signal.getsignal(stop) != signal.SIG_IGN]
        before = {stop: signal.signal(stop, lambda number, _: setattr(self, "signal", number)) for stop in heeded}
        try:
            with self.outlasting_the_console():
                yield
        finally:
            for stop, handler in before.items():
                signal.signal(stop, handler)

    @contextmanager
    def outlasting_the_console(self) -> Iterator[None]:
        """Windows ends the process once a closed console's handler returns, or after five seconds. So it waits."""
        if sys.platform != "win32":
            yield
            return
        saved, install = threading.Event(), ctypes.windll.kernel32.SetConsoleCtrlHandler

        def handler(event: int) -> bool:
            if event != CONSOLE_CLOSED:
                return False
            self.signal = signal.SIGBREAK
            return saved.wait()

        self.handler = ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)(handler)  # its thread may outlive this block
        install(self.handler, True)
        try:
            yield
        finally:
            saved.set()
            install(self.handler, False)


@contextmanager
def leaving_at_second_interrupt() -> Iterator[None]:
    """Python runs no handler during a native step, so a thread watches the signals' numbers arrive on a socket.

    Leaving at once damages nothing, since every file is replaced atomically.
    """

    def watch() -> None:
        first = None
        while number := reader.recv(1):
            if number[0] == signal.SIGINT and first is None:
                first = time.monotonic()
                say("\nStopping. Ctrl-C again leaves at once, without saving.")
            elif number[0] == signal.SIGINT and first and time.monotonic() - first > ECHO_SECONDS:
                os._exit(128 + signal.SIGINT)

    reader, writer = socket.socketpair()
    writer.setblocking(False)
    before, watcher = signal.set_wakeup_fd(writer.fileno()), threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        writer.close()
        watcher.join()
        reader.close()
