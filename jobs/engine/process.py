"""The parent's end of one child process."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Pipe
from pathlib import Path

import msgspec
lazy import psutil

from jobs.engine.messages import Reply, Setup, Submit
from jobs.llama import blas

# NumPy's BLAS threads would spin beside llama.cpp's, and an abort's backtrace could print rows' text.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "GGML_NO_BACKTRACE": "1"}
# OpenMP's idle threads would spin for milliseconds after each batch, on the cores that sampling needs.
_DEFAULTS = {"GOMP_SPINCOUNT": "20000"}
_DECODER: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)


class ChildGoneError(Exception):
    """The child crashed or hung."""

    def __init__(self, cause: str, signal_number: int | None = None) -> None:
        super().__init__(cause)
        self.signal_number = signal_number


class Child:
    def __init__(self, setup: Setup, log: Path, environment: dict[str, str], hang_seconds: float) -> None:
        self._log = log
        self._hang_seconds = hang_seconds
        self._connection, theirs = Pipe()
        # -P and PYTHONPATH: this very package, whatever the working directory holds.
        paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        defaults = blas.ENVIRONMENT if setup.replica.blas else _DEFAULTS
        with log.open("ab") as output, theirs:
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "jobs.engine.child", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env=defaults | os.environ | _ENVIRONMENT | {"PYTHONPATH": ":".join(paths)} | environment,
                process_group=0,
            )
        # A frozen child stops reading, and must not freeze its parent.
        self._sender = ThreadPoolExecutor(1)
        self._heard = time.monotonic()
        self._longest_silence = 0.0
        self._bytes_read = 0
        self.send(setup)

    def send(self, message: Setup | Submit) -> None:
        self._sender.submit(self._connection.send_bytes, msgspec.msgpack.encode(message))

    def expect(self) -> None:
        """Start counting silence now: until now the child had nothing to do."""
        self._heard = time.monotonic()

    def receive(self, timeout_seconds: float) -> Reply | None:
        try:
            if not self._connection.poll(timeout_seconds):
                return None
            reply = _DECODER.decode(self._connection.recv_bytes())
        except EOFError, OSError:
            status = self._process.wait()
            if status < 0:
                raise ChildGoneError(f"was ended by {signal.Signals(-status).name}", -status) from None
            raise ChildGoneError(f"exited with status {status}") from None
        now = time.monotonic()
        self._longest_silence = max(self._longest_silence, now - self._heard)
        self._heard = now
        return reply

    def check_alive(self, loading: bool) -> None:
        """Raise if the child has been silent for too long. A load may take any time while bytes move."""
        silence = time.monotonic() - self._heard
        if silence < max(self._hang_seconds, 10 * self._longest_silence):
            return None
        if loading:
            process = psutil.Process(self._process.pid)
            read = process.io_counters().read_chars + process.memory_info().rss
            if read != self._bytes_read:
                self._bytes_read = read
                return self.expect()
        raise ChildGoneError(f"made no progress for {silence:.0f} s")

    def output(self) -> str:
        """What this child wrote to the log."""
        with self._log.open(errors="replace") as log:
            log.seek(self._log_start)
            return log.read()

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        self._sender.shutdown(cancel_futures=True)
        self._connection.close()
