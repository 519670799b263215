import json
import re
from collections import Counter

import pytest

from jobs.engine.grammar import Grammar, Mask
from jobs.llama.context import Context
from jobs.request import Constraint
from tests.support.engine import answer, ask, evaluate
from tests.support.reference import log_likelihood, open_reference
from tests.support.tiny_models import CHATML, token, write_model

SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "ripe": {"type": "boolean"}},
    "required": ["colour", "ripe"],
    "additionalProperties": False,
}
RECORD = Constraint("json", json.dumps(SCHEMA))


@pytest.fixture
def saying(tmp_path):
    """A model that answers every chat with these tokens."""

    def write(*tokens, template=CHATML):
        script = [each if isinstance(each, int) else token(each) for each in ("\n", *tokens, "<|im_end|>")]
        return write_model(tmp_path / "scripted.gguf", script=script, template=template)

    return write


def test_characters_survive_across_tokens_and_a_cut_one_is_left_out(saying):
    model = saying(*"é猫".encode())
    whole, cut = answer(model, ask("?"), ask("?", max_tokens=4))
    assert (whole.response, whole.finish_reason, whole.completion_tokens) == ("é猫", "stop", 6)
    assert (cut.response, cut.finish_reason, cut.completion_tokens) == ("é", "length", 4)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (("h",), "x t"),
        (("e1i",), "x th"),
        (("he", "x th"), ""),
        (("n2", "in"), "x the1"),
        (("2!",), "x the1in2"),
    ],
)
def test_text_ends_before_the_earliest_stop(saying, stop, expected):
    [got] = answer(saying("x", " the", "1", "in", "2"), ask("?", stop=stop))
    assert (got.response, got.finish_reason) == (expected, "stop")


def test_a_record_follows_its_schema_and_forced_tokens_take_no_step(tiny_model, monkeypatch):
    steps = Counter()
    decode = Context.decode
    monkeypatch.setattr(Context, "decode", lambda self, runs: steps.update("x") or decode(self, runs))
    [got] = answer(tiny_model, ask("?", RECORD, max_tokens=64), batch_tokens=256)
    record = json.loads(got.response)
    assert record["colour"] in ("red", "green")
    assert isinstance(record["ripe"], bool)
    assert (got.finish_reason, got.error) == ("stop", None)
    assert got.completion_tokens > 25
    assert steps["x"] == 2


def test_json_cut_by_max_tokens_is_an_error_that_keeps_its_text(tiny_model):
    [got] = answer(tiny_model, ask("?", RECORD, max_tokens=9))
    assert (got.response, got.finish_reason) == ('{"colour"', "length")
    assert "max_tokens=9" in got.error


@pytest.mark.parametrize(
    "constraint",
    [
        Constraint("json", '{"type": "nonsense"}'),
        Constraint("json", '{"$ref": "#/missing"}'),
        Constraint("json", '{"type": "array", "uniqueItems": true}'),
        Constraint("json", "{"),
        Constraint("regex", "(unclosed"),
    ],
)
def test_an_unusable_constraint_fails_only_its_rows(tiny_model, constraint):
    good, bad, plain = answer(tiny_model, ask("a", RECORD, max_tokens=64), ask("b", constraint), ask("c"))
    assert "cannot be used" in bad.error
    assert good.error is plain.error is None


def test_a_row_that_is_too_long_gives_both_lengths(tiny_model):
    long, short = answer(tiny_model, ask("x" * 300, raw=True), ask("x", raw=True), context=256)
    assert long.response is None
    assert "300 tokens" in long.error
    assert "256" in long.error
    assert short.error is None


def test_a_small_cache_holds_rows_back_and_never_cuts_them(tiny_model):
    requests = [ask(f"{number} " * 20, max_tokens=70, ignore_eos=True) for number in range(24)]
    tight = answer(tiny_model, *requests, slots=16, context=256, cache_tokens=256)
    assert [each.completion_tokens for each in tight] == [70] * 24
    roomy = answer(tiny_model, *requests, slots=1)
    assert [each.response[:8] for each in tight] == [each.response[:8] for each in roomy]


def test_a_seeded_row_does_not_depend_on_its_neighbours(tiny_model):
    requests = [ask("same", temperature=1.0, top_p=0.9, seed=seed, ignore_eos=True) for seed in range(12)]
    together = [each.response for each in answer(tiny_model, *requests, slots=8)]
    assert together[::3] == [answer(tiny_model, request, slots=1)[0].response for request in requests[::3]]
    assert len(set(together)) == 12


def test_rows_of_every_kind_share_a_batch(tiny_model):
    kinds = [
        {},
        {"temperature": 1.0, "top_k": 3},
        {"temperature": 1.0, "top_k": 40},
        {"temperature": 1.0, "top_k": 3, "logprobs": True},
        {"temperature": 1.0, "top_k": 3, "constraint": Constraint("regex", "[a-z]{6}")},
    ]
    requests = [ask("same", seed=seed, **kind) for kind in kinds for seed in range(3)]
    together = [each.response for each in answer(tiny_model, *requests, slots=16)]
    assert together == [answer(tiny_model, request, slots=1)[0].response for request in requests]


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 1.0}, {"temperature": 1.0, "top_k": 5}, {"logprobs": True}]
)
def test_a_constraint_that_allows_most_tokens_still_forbids_the_rest(tmp_path, settings):
    model = write_model(tmp_path / "m.gguf", vocabulary=3000)
    words = Constraint("regex", "[ a-x0-9]{30}")
    [got] = answer(model, ask("?", words, max_tokens=64, logit_bias={token("y"): 100}, **settings))
    assert got.error is None
    assert re.fullmatch(words.source, got.response)


def test_asking_about_the_best_token_first_changes_no_answer(smollm, monkeypatch):
    text = {"type": "string", "maxLength": 30}
    fields = {
        "name": text,
        "year": {"type": "integer"},
        "tags": {"type": "array", "items": text, "maxItems": 2},
    }
    record = SCHEMA | {"properties": fields, "required": list(fields)}
    constraints = [Constraint("regex", source) for source in ("[a-z ]{1,60}", "[^e]{20}é!", "(?s).*")]
    constraints.append(Constraint("json", json.dumps(record)))
    prompts = ["Who wrote Hamlet?", 'Say "猫" in French.']
    requests = [ask(prompt, constraint, max_tokens=40) for prompt in prompts for constraint in constraints]
    verdicts, allows = [], Grammar.allows
    monkeypatch.setattr(Grammar, "allows", lambda *each: verdicts.append(allows(*each)) or verdicts[-1])
    quick = answer(smollm, *requests, slots=8)
    assert set(verdicts) == {True, False}
    monkeypatch.setattr(Mask, "is_wide", False)
    assert quick == answer(smollm, *requests, slots=8)


def test_a_model_may_reason_before_a_constraint_that_allows_most_tokens(tmp_path):
    script = [token(each) for each in ("\n", "<think>", "x", "</think>", "y", "<|im_end|>")]
    model = write_model(tmp_path / "m.gguf", vocabulary=3000, script=script, template=THINKS)
    [got] = answer(model, ask("?", Constraint("regex", "[ a-z0-9]+")))
    assert (got.reasoning, got.response, got.error) == ("x", "y", None)


def test_equal_requests_are_evaluated_once_and_all_answered(tiny_model):
    answers, _, counts = evaluate(tiny_model, [ask("same")] * 5)
    assert [each.row for each in answers] == [0, 1, 2, 3, 4]
    assert len({each.response for each in answers}) == 1
    assert counts.evaluated_prompt_tokens == answers[0].prompt_tokens


def test_samples_share_their_prompt(tiny_model):
    [got], _, counts = evaluate(tiny_model, [ask("x" * 100, temperature=1.0, n=6, ignore_eos=True)])
    assert len({sample.response for sample in got.samples}) == 6
    assert (got.response, got.completion_tokens) == (got.samples[0].response, 48)
    assert counts.evaluated_prompt_tokens == got.prompt_tokens + 5


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repeat_penalty": 1.5},
        {"presence_penalty": 2.0},
        {"frequency_penalty": 1.5},
        {"logit_bias": {120: 9.0}},
    ],
)
def test_greedy_tokens_match_the_reference(tiny_model, settings):
    # A prompt that the answer never repeats: llama.cpp's presence and frequency penalties count it too.
    _, [row], _ = evaluate(tiny_model, [ask("\x01", raw=True, max_tokens=40, **settings)])
    tokens = list(row.branches[0].sequence.tokens)
    penalties = dict(settings)
    reference, bias = open_reference(tiny_model), penalties.pop("logit_bias", {})

    def biased(_, scores):
        for each, value in bias.items():
            scores[each] += value
        return scores

    stream = reference.generate(tokens[:1], temp=0, logits_processor=[biased], **penalties)
    assert len(tokens) > 10
    assert tokens[1:] == [next(stream) for _ in tokens[1:]]


def test_logprobs_match_the_reference(tiny_model):
    [got], [row], _ = evaluate(tiny_model, [ask("abc", temperature=1.0, top_logprobs=3, ignore_eos=True)])
    tokens, length = row.branches[0].sequence.tokens, got.prompt_tokens
    expected = log_likelihood(open_reference(tiny_model), tokens[:length], tokens[length:])
    assert len(got.logprobs) == 8
    assert sum(each.logprob for each in got.logprobs[:-1]) == pytest.approx(expected, abs=0.05)
    for each in got.logprobs:
        rivals = [rival.logprob for rival in each.top_logprobs]
        assert rivals == sorted(rivals, reverse=True)
        assert len(rivals) == 3
        assert rivals[0] >= each.logprob


THINKS = CHATML + "{# <think> #}"


def test_reasoning_gets_its_own_field_and_ignores_stops(saying):
    model = saying("<think>", "x", "y", "</think>", "o", "k", template=THINKS)
    [got] = answer(model, ask("?", stop=("y",)))
    assert (got.reasoning, got.response, got.error) == ("xy", "ok", None)


@pytest.mark.parametrize("opened_by_template", [False, True])
def test_a_constraint_starts_after_the_reasoning(saying, opened_by_template):
    template = THINKS + "<think>" * opened_by_template
    model = saying("<think>", "x", "y", "</think>", template=template)
    whole, cut = answer(model, ask("?", RECORD, max_tokens=64), ask("?", RECORD, max_tokens=2))
    assert (whole.reasoning, whole.error) == ("xy", None)
    assert set(json.loads(whole.response)) == {"colour", "ripe"}
    assert "still reasoning" in cut.error


def test_a_model_that_could_reason_need_not(saying):
    [got] = answer(saying("<", "b", ">", template=THINKS), ask("?"))
    assert (got.reasoning, got.response) == (None, "<b>")


def test_samples_of_one_row_share_their_steps(tiny_model):
    _, _, counts = evaluate(tiny_model, [ask("a", n=4, temperature=1, seed=0, ignore_eos=True)])
    # The first of the eight tokens comes with the prompt.
    assert (counts.generated_tokens, counts.generation_steps) == (4 * 7, 7)
