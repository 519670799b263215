import pytest

from jobs.engine import batching, reading
from jobs.request import Constraint
from tests.support.engine import answer, ask
from tests.support.tiny_models import write_model

KINDS = [
    {},
    {"temperature": 1.0, "top_p": 0.9},
    {"temperature": 1.0, "top_k": 20, "repeat_penalty": 1.2},
    {"temperature": 1.0, "constraint": Constraint("regex", "[a-z]{6}")},
    {"logprobs": True},
]


@pytest.mark.parametrize("threads", [2, 8])
def test_answers_do_not_depend_on_how_many_threads_read_the_logits(tmp_path, monkeypatch, threads):
    model = write_model(tmp_path / "model.gguf")
    requests = [ask(f"row {row:02}", seed=row, **KINDS[row // 12]) for row in range(12 * len(KINDS))]
    alone = answer(model, *requests, slots=len(requests))
    assert len({each.response for each in alone if not each.error}) > len(requests) / 2

    monkeypatch.setattr(batching, "Reading", lambda _: reading.Reading(threads))
    assert answer(model, *requests, slots=len(requests)) == alone
