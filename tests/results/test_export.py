import csv
import io
import json
import struct
import threading
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openai.types import Completion as TextCompletion
from openai.types import CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from jobs.answer import Answer, Completion, Logprob, TopLogprob
from jobs.errors import JobError, UsageError
from jobs.export import main
from jobs.inputs.source import open_source
from jobs.results.tables import write_csv
from jobs.store.folder import RunFolder
from jobs.store.shift import work
from tests.store.echo import Echo, answer, submit, write_rows
from tests.support.rows import settings_for, write_jsonl

LOGPROBS = [Logprob("Hi", -0.5, [TopLogprob("Hi", -0.5)])]


class Scripted(Echo):
    def __init__(self, fields):
        super().__init__()
        self._fields = fields

    def poll(self, timeout_seconds):
        row, _ = self._queue.popleft()
        return [Answer(row, **self._fields[row])]


def finished_run(tmp_path, rows, answers, task=None):
    settings = settings_for(write_jsonl(tmp_path / "rows.jsonl", rows), task)
    source = open_source(settings)
    run = RunFolder.create(tmp_path / "run", source.identity, {"source": source}, source.mode)
    run.request_round(settings, source)
    assert work(run, "a", Scripted(answers), threading.Event())
    return run


def exported(run, name, *options):
    path = run.path.parent / name
    assert main([str(run.path), str(path), *options]) == 0
    return path


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_an_unfinished_run_gives_the_rows_that_it_has(tmp_path, capsys):
    write_rows(tmp_path, [f"p{number}" for number in range(100)])
    run = submit(tmp_path)
    with pytest.raises(JobError, match="is finished yet"):
        exported(run, "out.parquet")
    rows = answer(run, stop_after=30)
    table = pq.read_table(exported(run, "out.parquet"))
    assert table["response"].to_pylist() == [f"p{row}" for row in sorted(rows)]
    assert "not finished" in capsys.readouterr().out
    answer(run)
    assert pq.read_table(exported(run, "out.parquet")) == pq.read_table(run.results)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.parquet", "rows.jsonl", "run"]
    assert (tmp_path / "out.parquet").stat().st_mode & 0o077 == 0


def test_no_cell_of_a_csv_file_is_a_formula(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "\u00a0\x00\n=1", "\uff1d1", "-5\n=1"]
    plain = ["-5", "007", 'é;=1,"x"\nnext']
    rows = [{"prompt": "a", "=name": [1], "delta": -1.5}] * 12
    run = finished_run(tmp_path, rows, [{"response": text} for text in formulas + plain])
    path = exported(run, "out.csv")
    assert path.read_bytes().startswith("\ufeff".encode())
    with path.open(encoding="utf-8-sig", newline="") as file:
        cells = list(csv.DictReader(file))
    assert [row["response"] for row in cells] == [f"'{text}" for text in formulas] + plain
    assert (cells[0]["'=name"], cells[0]["delta"], cells[0]["error"]) == ("[1]", "-1.5", "")


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_every_type_of_column_has_a_form_in_csv(delimiter):
    columns = {
        "2.5": pa.array([2.5, None], pa.float16()),
        "9007199254740993": [2**53 + 1, None],
        "true": [True, None],
        "-1.50": [Decimal("-1.50"), None],
        "2027-01-02": [date(2027, 1, 2), None],
        "'+w==": [b"\xfb", None],
        "'=a": pa.array(["=a", None]).dictionary_encode(),
        "'@b": pa.array(["@b", None], pa.string_view()),
        '{"k":[1]}': [{"k": [1]}, None],
        "": [None, None],
    }
    table, file = pa.table(columns), io.BytesIO()
    write_csv(file, table.column_names, [table, table.slice(0, 0), table], delimiter)
    rows = csv.reader(io.StringIO(file.getvalue().decode("utf-8-sig")), delimiter=delimiter)
    assert list(rows)[1:] == [list(columns), [""] * len(columns)] * 2


def test_jsonl_has_the_rows_of_the_results(tmp_path):
    run = finished_run(tmp_path, [{"prompt": "é", "deep": {"a": [1]}}], [{"response": "=1"}])
    assert lines_of(exported(run, "out.jsonl")) == pq.read_table(run.results).to_pylist()


def test_a_batch_of_chats_comes_back_as_openai_batch_output(tmp_path):
    body = {"messages": [{"role": "user", "content": "a"}]}
    rows = [{"custom_id": name, "url": "/v1/chat/completions", "body": body} for name in ("007", "b")]
    samples = [Completion("Hi", "stop", logprobs=LOGPROBS), Completion("Ho", "length")]
    counts = {"prompt_tokens": 5, "cached_tokens": 3, "completion_tokens": 2}
    run = finished_run(
        tmp_path, rows, [{"response": "Hi", "samples": samples} | counts, {"error": "too long"}]
    )
    good, bad = lines_of(exported(run, "out.jsonl"))
    assert (good["custom_id"], good["error"], good["response"]["status_code"]) == ("007", None, 200)
    chat = ChatCompletion.model_validate(good["response"]["body"], strict=True)
    assert [(each.message.content, each.finish_reason) for each in chat.choices] == [
        ("Hi", "stop"),
        ("Ho", "length"),
    ]
    assert chat.choices[0].logprobs.content[0].top_logprobs[0].logprob == -0.5
    assert (chat.usage.total_tokens, chat.usage.prompt_tokens_details.cached_tokens) == (7, 3)
    assert (bad["custom_id"], bad["response"], bad["error"]["message"]) == ("b", None, "too long")
    assert lines_of(exported(run, "out.jsonl", "format=jsonl"))[0]["response"] == "Hi"


def test_completions_come_back_as_completions(tmp_path):
    rows = [{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a"}, "samples": [1]}]
    run = finished_run(tmp_path, rows, [{"response": "Hi", "finish_reason": "length", "logprobs": LOGPROBS}])
    [line] = lines_of(exported(run, "out.jsonl"))
    [choice] = TextCompletion.model_validate(line["response"]["body"], strict=True).choices
    assert (choice.text, choice.logprobs.token_logprobs) == ("Hi", [-0.5])


def test_embeddings_come_back_as_embeddings(tmp_path):
    run = finished_run(
        tmp_path, [{"text": "a"}], [{"embedding": struct.pack("<2f", 1, 0.5)}], {"kind": "embed"}
    )
    [line] = lines_of(exported(run, "out.jsonl", "format=openai"))
    assert line["custom_id"] == "row-0"
    response = CreateEmbeddingResponse.model_validate(line["response"]["body"], strict=True)
    assert response.data[0].embedding == [1, 0.5]


@pytest.mark.parametrize("name", ["rows.jsonl", "run/results.parquet", "out.xls", "absent/out.csv"])
def test_a_wrong_target_is_refused_and_nothing_is_overwritten(tmp_path, name):
    run = finished_run(tmp_path, [{"prompt": "a"}], [{"response": "b"}])
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(UsageError):
        exported(run, name)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
