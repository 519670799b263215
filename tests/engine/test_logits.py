"""The engine's logits equal those of `llama_cpp.Llama`, for every kind of cache."""

from random import Random

import numpy as np
import pytest

from jobs.engine import scheduler
from jobs.engine.reading import Reading
from jobs.llama.context import Context
from jobs.request import Constraint, Request
from tests.support.engine import ask, evaluate
from tests.support.reference import logits_of, open_reference
from tests.support.tiny_models import KINDS, WINDOW, write_model


def words(random, count):
    return "".join(random.choices("bcdfgklmopqsuvwxyz ", k=count))


def nested_requests():
    """Prefixes three deep and longer than the sliding window, with more rows than slots."""
    random = Random(1)
    system = words(random, 2 * WINDOW)
    requests = []
    for document in [system + words(random, 3 * WINDOW) for _ in range(3)]:
        for section in [document + words(random, 7) for _ in range(2)]:
            requests += [
                ask(section + words(random, 9), max_tokens=2 * WINDOW, ignore_eos=True),
                ask(section + words(random, 3), temperature=1.0, seed=5, n=2),
                ask(section, Constraint("regex", "begin [a-z]{2} middle [0-9] end [xy]"), max_tokens=40),
                Request(prompt=section, kind="score", continuations=(words(random, 70),)),
            ]
    return requests


def unrelated_requests():
    random = Random(2)
    return [ask(first + words(random, 5), raw=True) for first in "ABCDEFGHIJKL"]


@pytest.fixture(scope="module", params=KINDS)
def model(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("kinds") / "model.gguf", request.param, layers=4)


@pytest.fixture(scope="module")
def tolerance(model):
    """Four times what the reference differs from itself when only its batches and attention kernel change."""
    random = Random(3)
    references = [open_reference(model), open_reference(model, n_batch=1, flash_attn=False)]
    rows = [[random.randrange(256) for _ in range(150)] for _ in range(3)]
    gaps = [np.abs(np.subtract(*(logits_of(each, row) for each in references))).max() for row in rows]
    return 4 * max(gaps)


def largest_gap(model, requests, monkeypatch, **options):
    seen = {}

    def read(self, readers, logits, original=Reading.read):
        for branch, start, end in readers:
            first = branch.sequence.evaluated - (end - start)
            seen.setdefault(branch.sequence, {}).update(enumerate(logits[start:end].copy(), first))
        original(self, readers, logits)

    monkeypatch.setattr(Reading, "read", read)
    answers, _, _ = evaluate(model, requests, **options)
    assert [answer.error for answer in answers] == [None] * len(requests)
    assert len(seen) >= len(requests)
    reference = open_reference(model)
    gaps = []
    for sequence, positions in seen.items():
        expected = logits_of(reference, sequence.tokens)
        gaps += [np.abs(expected[position] - logits).max() for position, logits in positions.items()]
    return max(gaps)


@pytest.mark.parametrize("requests", [nested_requests, unrelated_requests])
def test_logits_match_the_reference(model, tolerance, requests, monkeypatch):
    assert largest_gap(model, requests(), monkeypatch) <= tolerance


def test_logits_match_at_every_prompt_position(model, tolerance, monkeypatch):
    random = Random(4)
    requests = [
        Request(prompt=c, raw=True, kind="score", continuations=(words(random, 99),)) for c in "ABCDEF"
    ]
    assert largest_gap(model, requests, monkeypatch) <= tolerance


def test_a_wrongly_shared_prefix_is_noticed(model, tolerance, monkeypatch):
    right = scheduler.common_length
    monkeypatch.setattr(scheduler, "common_length", lambda a, b: min(len(a), len(b), right(a, b) + 1))
    assert largest_gap(model, nested_requests(), monkeypatch) > tolerance


def test_a_dirty_slot_is_noticed(model, tolerance, monkeypatch):
    monkeypatch.setattr(Context, "clear", lambda self, slot: None)
    assert largest_gap(model, unrelated_requests(), monkeypatch) > tolerance


def test_a_sliding_window_cache_full_of_shared_cells_still_answers_rightly(tmp_path, monkeypatch, capsys):
    model = write_model(tmp_path / "model.gguf", "sliding", layers=4)
    random = Random(5)
    documents = [words(random, 230) for _ in range(4)]
    requests = [ask(text + end, max_tokens=30, ignore_eos=True) for text in documents for end in "ABC"]
    assert largest_gap(model, requests, monkeypatch, slots=8, cache_tokens=4096) < 0.1
    assert "the KV cache is full" in capsys.readouterr().err
