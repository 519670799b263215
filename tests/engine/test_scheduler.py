"""The scheduler against a plain model of a cache, on generated prompts and limits."""

import operator
from array import array
from collections import Counter
from itertools import batched, count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobs.engine.scheduler import Limits, Scheduler, Sequence
from jobs.engine.shapes import even_runs, full_runs

# Few distinct tokens, so that prompts share nested prefixes. Each has a budget, and may stop before it.
rows = st.lists(
    st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=12), st.integers(0, 6), st.integers(0, 6)),
    min_size=1,
    max_size=30,
)
limits = st.builds(
    lambda slots, spare, *more, **shape: Limits(slots, slots + spare, *more, **shape),
    *(st.integers(low, high) for low, high in [(1, 8), (0, 6), (18, 120), (1, 16), (1, 8)]),
    slow_sizes=st.sampled_from([range(0), range(5, 11)]),
    even_runs=st.booleans(),
)


def simulate(rows, limits, chunk_rows=None, stem=0):
    """Run to the end, checking each step. Returns how many prompt tokens were evaluated."""
    scheduler, wanted, cells = Scheduler(limits), {}, count()
    chunks = list(batched(rows, chunk_rows or len(rows), strict=False))
    slots = [[] for _ in range(limits.sequences)]
    evaluated = finished = 0
    while chunks or scheduler.busy:
        for prompt, budget, length in chunks.pop(0) if chunks else ():
            sequence = Sequence(array("i", prompt), len(prompt) + budget, len(prompt) - 1, len(prompt))
            sequence.stem = min(stem, sequence.first_output)
            wanted[sequence] = len(prompt) + min(budget, length)
            scheduler.add(sequence)
        step = scheduler.step()
        for slot, source in step.moves:
            assert source is None or not slots[slot], "forked into a dirty slot"
            slots[slot] = [] if source is None else list(slots[source])
        assert 0 < sum(len(tokens) for _, tokens, _ in step.runs) <= limits.batch_tokens
        assert sum(outputs for _, _, outputs in step.runs) <= limits.outputs
        for sequence, tokens, _ in step.runs:
            slots[sequence.slot] += [(next(cells), token) for token in tokens]
            evaluated += len(tokens) * step.is_prompt
        assert len({cell for slot in slots for cell in slot}) <= limits.cache_tokens
        for sequence, _, outputs in step.runs:
            if not outputs:
                continue
            assert [token for _, token in slots[sequence.slot]] == list(sequence.tokens)
            if more := min(1 + sequence.slot % 3, wanted[sequence] - len(sequence.tokens)):
                sequence.tokens.extend([7] * more)
                sequence.first_output = len(sequence.tokens) - 1
            else:
                scheduler.finish(sequence)
                finished += 1
    assert finished == len(rows)
    return evaluated


@settings(max_examples=400)
@given(rows, limits, st.integers(1, 30), st.booleans(), st.integers(0, 4))
def test_every_row_finishes_on_its_own_tokens_within_the_limits(rows, limits, chunk_rows, in_order, stem):
    simulate(sorted(rows) if in_order else rows, limits, chunk_rows, stem)


@settings(max_examples=300)
@given(rows, st.integers(1, 8), st.integers(18, 120))
def test_sorted_prompts_cost_their_trie(rows, slots, cache_tokens):
    rows = sorted(rows, key=lambda row: row[0][:-1])
    trie = {tuple(prompt[:end]) for prompt, _, _ in rows for end in range(1, len(prompt))}
    # Each row evaluates its own last token, for the logits.
    assert simulate(rows, Limits(slots, slots + 12, cache_tokens, 16, 8)) == len(trie) + len(rows)


def generating(prompts, forced, **shape):
    """A scheduler whose sequences have each just been given some more tokens."""
    scheduler = Scheduler(Limits(len(prompts), len(prompts) + 4, 4096, 512, 128, **shape))
    sequences = [Sequence(array("i", p), len(p) + 20, len(p) - 1, len(p)) for p in prompts]
    for sequence in sequences:
        scheduler.add(sequence)
    while any(sequence.evaluated < len(sequence.tokens) for sequence in sequences):
        scheduler.step()
    for sequence, tokens in zip(sequences, forced, strict=True):
        append(sequence, tokens)
    return scheduler


def append(sequence, tokens):
    sequence.tokens.extend([7] * tokens)
    sequence.first_output = len(sequence.tokens) - 1


@pytest.mark.parametrize(("shared", "lengths"), [(2, [4, 4, 4]), (100, [5, 1, 4, 6])])
def test_forced_tokens_go_in_even_runs_unless_a_long_prefix_is_shared(shared, lengths):
    scheduler = generating([[9] * shared + [row] * 10 for row in range(4)], [5, 1, 4, 6], even_runs=True)
    assert [len(tokens) for _, tokens, _ in scheduler.step().runs] == lengths


def test_sequences_take_turns_when_a_batch_of_them_all_would_be_slow():
    scheduler, turns = generating([[row] for row in range(20)], [1] * 20, slow_sizes=range(9, 30)), Counter()
    for _ in range(5):
        runs = scheduler.step().runs
        assert len(runs) == 8
        for sequence, _, _ in runs:
            turns[sequence] += 1
            append(sequence, 1)
    assert list(turns.values()) == [2] * 20


@given(
    st.sampled_from([full_runs, even_runs]), st.lists(st.integers(1, 150), min_size=1), st.integers(1, 512)
)
def test_a_batch_has_no_slow_size_and_serves_the_first_in_line(shape, wanted, batch_tokens):
    lengths = shape(wanted, batch_tokens, range(32, 96))
    assert 0 < lengths[0] <= sum(lengths) <= batch_tokens
    assert sum(lengths) not in range(32, 96)
    assert all(map(operator.le, lengths, wanted, strict=False))
    assert shape is full_runs or set(lengths) <= {0, lengths[0]}


def test_a_prefix_outlives_the_chunk_that_brought_it():
    rows = [([1] * 50 + [token, 0], 0, 0) for token in range(2, 42)]
    assert simulate(rows, Limits(4, 8, 256, 64, 8), chunk_rows=5) == 50 + 2 * 40


def test_a_stem_is_evaluated_once_though_the_first_rows_share_more():
    rows = [([1] * 50 + [group, row], 0, 0) for group in range(2, 6) for row in range(2)]
    assert simulate(rows, Limits(4, 8, 256, 64, 8), chunk_rows=2, stem=50) == 50 + 4 + 8
