"""Whole runs, as a user starts them."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pyarrow.parquet as pq

from jobs.request import Request
from scripts import workloads
from tests.support.engine import prompts_of
from tests.support.runs import attempts, results, with_hook
from tests.support.tiny_models import CHATML, write_model


def test_a_real_model_answers_each_kind_of_row(job, out, smollm):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"]}
    form = {
        "type": "json_schema",
        "json_schema": {"name": "x", "schema": schema | {"additionalProperties": False}},
    }
    rows = [
        {"prompt": "What is the capital of France?", "max_tokens": 20},
        {
            "messages": [{"role": "user", "content": "What is the capital of Italy?"}],
            "stop": ["."],
            "max_tokens": 20,
        },
        {"prompt": "Which city is in France?", "response_format": form, "max_tokens": 20},
    ]
    done = job(rows=rows, model=smollm)
    assert done.returncode == 0, done.stderr
    france, italy, record = (row["response"] for row in results(out))
    assert "Paris" in france
    assert italy.endswith("Rome")
    assert json.loads(record) == {"city": "Paris"}
    assert "tokens/s" in done.stdout
    assert "out/results.parquet" in done.stdout
    assert "llama_model_loader" not in done.stdout + done.stderr
    assert "llama_model_loader" in next(out.glob("logs/*.llama.log")).read_text()
    record = json.loads((out / "run.json").read_text())
    assert (record["format_version"], record["model"]["quantisation"]) == (1, "Q8_0")
    assert record["versions"]["llama-cpp-python"]


def test_bad_rows_fail_alone_and_repeated_prompts_all_come_back(job, out):
    rows = [
        {"prompt": "same"},
        {"prompt": "x" * 5000},
        {"prompt": "same"},
        {"prompt": "a", "top_p": 7},
        {"prompt": "b"},
    ]
    assert job(rows=rows).returncode == 0
    got = results(out)
    assert [row["row"] for row in got] == [0, 1, 2, 3, 4]
    assert [row["error"] is None for row in got] == [True, False, True, False, True]
    assert got[0]["response"] == got[2]["response"] != got[4]["response"]
    assert "2048" in got[1]["error"]


def test_a_run_in_which_no_row_succeeds_fails(job):
    done = job("context=64", rows=[{"prompt": "x" * 100}])
    assert done.returncode == 1
    assert "context holds 64" in done.stdout


def test_chat_rows_without_a_template_are_refused_with_the_setting(job, out, tmp_path):
    model = write_model(tmp_path / "bare.gguf", template=None)
    done = job(rows=[{"messages": [{"role": "user", "content": "hi"}]}], model=model)
    assert (done.returncode, out.exists()) == (2, False)
    assert "model.chat_template" in done.stderr
    (tmp_path / "chat.jinja").write_text(CHATML)
    assert job("model.chat_template=chat.jinja", model=model).returncode == 0


def test_scattered_prefixes_are_evaluated_once(job, out, tmp_path):
    model = write_model(tmp_path / "long.gguf", context=8192)
    bodies = workloads.make("docqa", seed=1, scale=0.25) + workloads.make("label", seed=1, scale=0.25)
    assert job(rows=[{"messages": body["messages"]} for body in bodies], model=model).returncode == 0
    prompts, trie, nodes = prompts_of(model), {}, 0
    for body in bodies:
        node = trie
        for token in prompts.build(Request(messages=body["messages"])).tokens:
            nodes += token not in node
            node = node.setdefault(token, {})
    [attempt] = attempts(out)
    assert nodes <= attempt["evaluated_prompt_tokens"] <= 1.02 * nodes
    assert attempt["evaluated_prompt_tokens"] == sum(
        r["prompt_tokens"] - r["cached_tokens"] for r in results(out)
    )


def test_the_context_grows_for_a_row_that_the_sample_missed(job, out):
    rows = [{"prompt": f"row {number} {'padding ' * 3}"} for number in range(300)]
    # The sample always has the largest row.
    rows[0] = {"prompt": "padding " * 12}
    rows[102] = {"prompt": "a", "max_tokens": 1500, "logit_bias": {"120": 100}}
    rows[103] = {"prompt": "b", "max_tokens": 3000}
    done = job("slots=2", rows=rows)
    assert "Loading again" in done.stderr
    got = results(out)
    assert got[102]["response"] == "x" * 1500
    assert [row["row"] for row in got if row["error"]] == [103]


def test_threads_follow_the_affinity(cli, job, out, tmp_path):
    one_core = {min(os.sched_getaffinity(0))}
    job("threads=null", rows=[{"prompt": "a"}], preexec_fn=lambda: os.sched_setaffinity(0, one_core))
    assert attempts(out)[0]["threads"] == 1


def test_row_text_stays_in_a_folder_no_more_readable_than_the_input(job, out, tmp_path):
    secret = "confidential-4711"
    rows = [{"prompt": secret}, {"prompt": f"{secret}\x01"}, {"prompt": secret, "top_p": secret}]
    (tmp_path / "in.jsonl").touch(0o600)
    (scratch := tmp_path / "scratch").mkdir()
    done = job(rows=rows, env=with_hook(tmp_path, "if 1 in tokens: os.abort()") | {"TMPDIR": str(scratch)})
    assert [row["error"] is None for row in results(out)] == [True, False, False]
    assert out.stat().st_mode & 0o077 == 0
    public = [*out.glob("logs/*"), *out.glob("*.json"), *out.glob("submissions/*"), *scratch.rglob("*")]
    assert not [path for path in public if path.is_file() and secret.encode() in path.read_bytes()]
    assert secret not in done.stderr


def test_a_resumed_run_keeps_its_date(job, out, tmp_path):
    template = "model.chat_template={{ messages[0].content }} {{ strftime_now('%Y-%m-%d %H:%M:%S') }}"
    arguments = template, "task.logprobs=true", "reproducible=true"
    job(*arguments, "limit=1", rows=[{"prompt": "today?"}] * 2)
    # A later moment, and on a clock 14 hours ahead.
    assert job(*arguments, env={"TZ": "UTC-14"}).returncode == 0
    first, second = results(out)
    assert first["logprobs"] == second["logprobs"]


def test_reproducible_runs_give_the_same_bytes_however_they_are_cut(job, tmp_path):
    rows = [{"prompt": f"{'shared ' * 20}{number % 7} {number}", "temperature": 0.9} for number in range(30)]
    arguments = "reproducible=true", "task.logprobs=true"
    job(*arguments, "output=whole", rows=rows)
    job(*arguments, "output=cut", "limit=11", "slots=3")
    job(*arguments, "output=cut", "replicas=2")
    assert pq.read_table(tmp_path / "whole/results.parquet").num_rows == 30
    assert (tmp_path / "whole/results.parquet").read_bytes() == (
        tmp_path / "cut/results.parquet"
    ).read_bytes()


def test_preview_shows_prompts_and_runs_nothing(job, out):
    done = job("preview=1", "task.prompt=Say {{ word }}, please", rows=[{"word": "a"}, {"word": "b"}])
    assert (
        done.stdout
        == "--- row 0: 30 tokens\n<|im_start|>user\nSay a, please<|im_end|>\n<|im_start|>assistant\n\n"
    )
    assert not out.exists()


def test_a_terminal_gets_a_progress_bar(tmp_path, tiny_model):
    (tmp_path / "in.jsonl").write_text("".join(f'{{"prompt": "{number}"}}\n' for number in range(20)))
    ours, theirs = pty.openpty()
    line = [
        f"model.path={tiny_model}",
        "input=in.jsonl",
        "cluster=local",
        "slots=1",
        "threads=1",
        "task.max_tokens=2",
    ]
    environment = os.environ | with_hook(tmp_path, "time.sleep(0.06)") | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(
        [sys.executable, "-m", "jobs.run", *line], stderr=theirs, cwd=tmp_path, env=environment
    ):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    for part in ("━", "/20 rows", "tokens/s", "left"):
        assert part in shown.decode()


def test_a_logit_bias_for_the_whole_run_is_applied_resumed_and_reported(job, cli, out):
    bias, rows = "task.logit_bias={120:100}", [{"prompt": "a"}, {"prompt": "b"}]
    for done in job(bias, "limit=1", rows=rows), job(bias), cli("status", "out"), cli("report", "out"):
        assert done.returncode == 0, done.stderr
    assert [row["response"] for row in results(out)] == ["x" * 8] * 2
