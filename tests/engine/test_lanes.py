"""How rows are dealt to lanes, and how their time is counted."""

from array import array
from itertools import chain
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from jobs.clock import SharedClock
from jobs.engine.lanes import portions
from jobs.engine.scheduler import Sequence


def rows_of(prompts):
    def row(tokens):
        sequence = Sequence(tokens, len(tokens), len(tokens) - 1, len(tokens))
        question = SimpleNamespace(prompt=SimpleNamespace(tokens=tokens))
        return SimpleNamespace(
            questions=[question], branches=[SimpleNamespace(sequence=sequence)], tokens=len(tokens)
        )

    return [row(array("i", prompt)) for prompt in sorted(prompts)]


def trie(rows):
    prompts = [row.questions[0].prompt.tokens for row in rows]
    return len({tuple(prompt[:end]) for prompt in prompts for end in range(1, len(prompt) + 1)})


stretches = st.lists(st.tuples(st.integers(0, 3), st.integers(1, 40)), min_size=1, max_size=3)
prompts = st.lists(stretches.map(lambda runs: [token for token, times in runs for _ in range(times)]))


@given(prompts, st.integers(0, 30), st.integers(1, 4))
def test_portions_keep_every_row_and_repeat_little_beyond_the_stem(prompts, stem, lanes):
    rows = rows_of([9] * stem + prompt for prompt in prompts)
    cut = list(portions(rows, lanes))
    assert list(map(id, chain(*cut))) == list(map(id, rows))
    kept = max((row.branches[0].sequence.stem + 1 for row in rows), default=0)
    repeated = sum(map(trie, cut)) - (len(cut) - 1) * kept - trie(rows)
    assert repeated <= 0.01 * trie(rows)


def test_the_questions_on_a_document_stay_in_one_lane():
    rows = rows_of(
        [1] * 20 + [document] * 300 + [ask] * 10 for document in range(2, 12) for ask in range(20, 28)
    )
    assert list(map(len, portions(rows, 3))) == [8] * 10
    assert {row.branches[0].sequence.stem for row in rows} == {20}


def test_a_stem_that_is_most_of_the_work_is_left_to_one_lane():
    rows = rows_of([1] * 5000 + [ask] * 10 for ask in range(2, 202))
    assert list(map(len, portions(rows, 3))) == [200]


def test_those_who_share_a_clock_divide_its_time_and_idle_time_is_nobodys():
    clock = SharedClock(iter([0, 10, 12, 18, 21, 50, 51]).__next__)
    first, second = clock.start(), clock.start()
    assert (clock.stop(first), clock.stop(second)) == (2 + 3, 3 + 3)
    assert clock.stop(clock.start()) == 1
