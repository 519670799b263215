"""Texts that share a beginning get the tokens that each would get alone."""

from unittest.mock import patch

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobs.engine import beginnings
from jobs.engine.beginnings import Beginnings
from tests.support import tiny_models
from tests.support.engine import ask, prompts_of

DOCUMENT = " ".join(f"Item {number} is, e. g., a thing." for number in range(100))
fragments = st.sampled_from(
    [". ", ", ", ". A", ", b", ".", " ", "  ", "\n", "\r\n", "'s", "the", "1", "234", "é", "猫", "<|im_end|>"]
)


@pytest.fixture(scope="module")
def vocabulary(smollm):
    return prompts_of(smollm).vocabulary


@given(st.lists(st.tuples(st.integers(0, 20), st.lists(fragments, max_size=20).map("".join)), min_size=3))
def test_any_run_of_texts_gets_its_usual_tokens(vocabulary, edits):
    tokenizer, text = Beginnings(vocabulary), ""
    with patch.object(beginnings, "_WORTH_A_CUT", 1):
        for dropped, added in edits:
            text = text[: max(0, len(text) - dropped)] + added
            assert tokenizer.tokenize(text) == vocabulary.tokenize(text, parse_special=True)


def test_a_cut_is_given_up_when_the_word_after_it_changes(vocabulary):
    tokenizer = Beginnings(vocabulary)
    for end in " And one", " And two", "..", " And one", " And two", "\n":
        assert tokenizer.tokenize(DOCUMENT + end) == vocabulary.tokenize(DOCUMENT + end)


def test_a_document_is_not_tokenised_again_for_each_question(smollm):
    prompts = prompts_of(smollm)
    with patch.object(prompts.vocabulary, "tokenize", wraps=prompts.vocabulary.tokenize) as tokenize:
        for number in range(20):
            prompts.build(ask(f"{DOCUMENT}\n\nWhat is item {number}?"))
    assert sum(len(call.args[0]) for call in tokenize.call_args_list) < 2 * len(DOCUMENT)


def assert_usual_tokens(model):
    vocabulary = prompts_of(model).vocabulary
    tokenizer = Beginnings(vocabulary)
    for text in f"{DOCUMENT} a, b1", f"{DOCUMENT} a, b2":
        assert tokenizer.tokenize(text) == vocabulary.tokenize(text)


@pytest.mark.parametrize("name", ["a, b", "a, "])
def test_nothing_is_cut_if_a_token_spans_the_place(tmp_path, monkeypatch, name):
    monkeypatch.setattr(tiny_models, "ADDED", [name])
    assert_usual_tokens(tiny_models.write_model(tmp_path / "m.gguf"))


def test_nothing_is_cut_if_the_tokenizer_adds_a_space(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_block_count(1)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_token_types([2, 3, 3, 1, *[gguf.TokenType.BYTE] * 256])
    writer.add_tensor("output_norm.weight", np.ones(32, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert_usual_tokens(tmp_path / "m.gguf")
