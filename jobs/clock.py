"""Times work that overlaps."""

import threading
import time
from collections.abc import Callable


class SharedClock:
    """Divides each moment evenly among those who are timing it, so that their seconds add up to wall time."""

    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self._now = now
        self._lock = threading.Lock()
        self._users = 0
        self._reading = 0.0
        self._read_at = now()

    def start(self) -> float:
        return self._read(joining=1)

    def stop(self, started: float) -> float:
        """The caller's share of the time since `start` gave it `started`."""
        return self._read(joining=-1) - started

    def _read(self, joining: int) -> float:
        with self._lock:
            earlier, self._read_at = self._read_at, self._now()
            self._reading += (self._read_at - earlier) / max(self._users, 1)
            self._users += joining
            return self._reading
