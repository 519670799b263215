"""Hands a batch's logits to its branches. llama.cpp's cores are idle meanwhile, so they share the work."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from jobs.engine.generation import Generation
from jobs.engine.row import Branch
from jobs.engine.sampling import BrokenLogitsError
from jobs.engine.survey import Floats, Scope, Survey, survey
from jobs.errors import RowError

# A branch, and where its rows of logits start and end.
type Reader = tuple[Branch, int, int]

# Enough that a thread seldom waits for Python's lock, and few enough to stay in the CPU's cache.
_ROWS_AT_ONCE = 8
_MOST_THREADS = 8


class _Group(NamedTuple):
    """Neighbours that are surveyed together or, without a scope, not at all."""

    scope: Scope | None
    readers: list[Reader]

    def goes_on_with(self, scope: Scope | None, start: int) -> bool:
        return scope == self.scope and start == self.readers[-1][2] < self.readers[0][1] + _ROWS_AT_ONCE


class Reading:
    def __init__(self, threads: int) -> None:
        self._threads = min(threads, _MOST_THREADS)
        self._pool = ThreadPoolExecutor(self._threads)

    def read(self, readers: list[Reader], logits: Floats) -> None:
        """A branch that cannot go on gets an `error`."""
        groups = deque(_groups(readers))
        surveys: deque[tuple[Generation, Survey | None]] = deque()

        def assist() -> None:
            for group in _drain(groups):
                surveys.extend(_survey_or_read(logits, group))

        def choose() -> None:
            """In this thread alone: in several, such small steps would only wait for Python's lock."""
            for generation, surveyed in _drain(surveys):
                _attempt(generation, generation.read_surveyed, surveyed)

        assistants = [self._pool.submit(assist) for _ in range(min(self._threads, len(groups)) - 1)]
        for group in _drain(groups):
            surveys.extend(_survey_or_read(logits, group))
            choose()
        for assistant in assistants:
            assistant.result()
        choose()


def _drain[T](line: deque[T]) -> Iterator[T]:
    """Several threads may take from one line."""
    with suppress(IndexError):
        while True:
            yield line.popleft()


def _groups(readers: list[Reader]) -> list[_Group]:
    groups: list[_Group] = []
    for reader in readers:
        branch, start, _ = reader
        scope = _attempt(branch, branch.prepare) if isinstance(branch, Generation) else None
        if branch.error is None:
            if not (groups and groups[-1].goes_on_with(scope, start)):
                groups.append(_Group(scope, []))
            groups[-1].readers.append(reader)
    return groups


def _survey_or_read(logits: Floats, group: _Group) -> list[tuple[Generation, Survey | None]]:
    """The surveys that are left to read."""
    scope, readers = group
    if scope is None:
        for branch, start, end in readers:
            _attempt(branch, branch.read, logits[start:end])
        return []
    rows = logits[readers[0][1] : readers[-1][2]]
    generations = [branch for branch, _, _ in readers if isinstance(branch, Generation)]
    for generation, row in zip(generations, rows, strict=True):
        generation.adjust(row)
    return list(zip(generations, survey(rows, scope), strict=True))


def _attempt[*Arguments, T](
    branch: Branch, step: Callable[[*Arguments], T], *arguments: *Arguments
) -> T | None:
    try:
        return step(*arguments)
    except RowError as error:
        branch.error = str(error)
    except BrokenLogitsError:
        branch.error = "the model gave no usable logits for this row (NaN, or every token was ruled out)"
    return None
