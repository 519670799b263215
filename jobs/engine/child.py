"""The process in which llama.cpp runs. It may abort or hang; its parent keeps the rows."""

import os
import resource
import signal
import sys
import threading
import traceback
from array import array
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue

import msgspec

from jobs.clock import SharedClock
from jobs.cluster.signals import STOP_SIGNALS
from jobs.engine.batching import Batching
from jobs.engine.embedding import Embedding
from jobs.engine.intake import Intake
from jobs.engine.lanes import Lane, Lanes
from jobs.engine.messages import Ready, Refused, Reply, Report, Setup, Submit
from jobs.engine.scheduler import Limits
from jobs.errors import JobError
from jobs.llama import blas, library
from jobs.llama.context import Context
from jobs.llama.loading import load
from jobs.llama.vocabulary import Vocabulary
from jobs.planning.replica import Replica
lazy from jobs.llama.vision import Vision


def main() -> None:
    # Slurm signals every process of a job. The parent decides when this one ends.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # A core file would hold rows' text, outside the run folder.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The batch loop must not wait long for the lock while another thread renders prompts.
    sys.setswitchinterval(0.0002)
    parent = Connection(int(sys.argv[1]))
    setup = msgspec.msgpack.decode(parent.recv_bytes(), type=Setup)
    submits: SimpleQueue[bytes] = SimpleQueue()
    _keep_doing(lambda: submits.put(parent.recv_bytes()))

    saying = threading.Lock()

    def say(reply: Reply) -> None:
        with saying:
            parent.send_bytes(msgspec.msgpack.encode(reply))

    library.start(echo=True)
    try:
        loaded = load(setup.files, setup.replica, lambda _: say(Report()))
        evaluating = SharedClock()
        contexts = [Context(pointer, evaluating) for pointer in loaded.contexts]
        vision = Vision(setup.files.mmproj, loaded, setup.replica) if setup.files.mmproj else None
        if setup.replica.embeddings and not contexts[0].pools:
            raise JobError("this model has no pooling, so it gives no embeddings; use an embedding model")
    except JobError as error:
        say(Refused(str(error)))
        return
    intake = Intake(
        Vocabulary(loaded.vocab), setup.replica, setup.reproducible, vision.see if vision else None
    )
    if setup.prove or setup.replica.devices:
        for context in contexts:
            _warm_up(context, setup.replica)
    say(Ready(loaded.allocation))

    limits, stepping = limits_of(setup), SharedClock()

    def lane(context: Context) -> Lane:
        if setup.replica.embeddings:
            return Embedding(context, limits)
        return Batching(context, limits, vision, stepping)

    lanes = Lanes(setup.replica, say)
    _keep_doing(lambda: lanes.deal(*intake.rows(msgspec.msgpack.decode(submits.get(), type=Submit))))
    for context in contexts[1:]:
        _keep_doing(partial(lanes.drive, lane(context)))
    lanes.drive(lane(contexts[0]))


def limits_of(setup: Setup) -> Limits:
    replica, alone = setup.replica, setup.reproducible
    slots, sequences = (1, 1) if alone else (replica.slots, replica.sequences)
    return Limits(
        slots,
        sequences,
        replica.cache_tokens,
        replica.batch_tokens,
        replica.outputs,
        alone,
        slow_sizes=blas.SLOW_SIZES if replica.blas else range(0),
        even_runs=not replica.devices,
    )


def _warm_up(context: Context, replica: Replica) -> None:
    """A known-good request. On GPUs it is a full batch, so that a late allocation fails now."""
    tokens = min(replica.batch_tokens, replica.cache_tokens - replica.slots) if replica.devices else 2
    slots = min(replica.slots, tokens, replica.outputs)
    if replica.embeddings:
        context.embed([array("i", [0] * min(tokens // slots, replica.context))] * slots)
    else:
        context.decode([(0, array("i", [0] * tokens), min(tokens, replica.outputs))])
        context.decode([(slot, array("i", [0]), 1) for slot in range(slots)])
    context.clear_all()


def _keep_doing(action: Callable[[], None]) -> None:
    """Repeat an action in a thread. When it fails, as reading does once the parent is gone, all ends."""

    def repeat() -> None:
        try:
            while True:
                action()
        except EOFError, ConnectionError:
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    threading.Thread(target=repeat, daemon=True).start()


if __name__ == "__main__":
    try:
        main()
    except Exception:
        traceback.print_exc()
    # Not through the interpreter's shutdown, which would wait on threads inside llama.cpp.
    os._exit(1)
