"""A run's own time, which stands still while the process is stopped or the machine sleeps."""

import threading
import time

BEAT = 0.1  # seconds
MISSED = 0.5  # a gap this long between beats is suspect


class Clock:
    """Inside `with`, a thread looks at the time on every beat. Of a long gap, only the time spent computing counts."""

    def __init__(self, seconds: float = 0.0) -> None:
        self.seconds = seconds  # as of the last beat
        self.wall, self.processor = time.perf_counter(), time.process_time()
        self.lock, self.ended = threading.Lock(), threading.Event()

    def __enter__(self) -> None:
        self.thread = threading.Thread(target=self._beat, daemon=True)
        self.thread.start()

    def __exit__(self, *_: object) -> None:
        self.ended.set()
        self.thread.join()

    def now(self) -> float:
        with self.lock:
            wall, processor = time.perf_counter(), time.process_time()
            gap = wall - self.wall
            self.seconds += gap if gap < MISSED else min(gap, processor - self.processor + BEAT)
            self.wall, self.processor = wall, processor
            return self.seconds

    def _beat(self) -> None:
        while not self.ended.wait(BEAT):
            self.now()
