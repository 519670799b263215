import json
import signal
import time

import duckdb
import pandas as pd
import polars as pl
import pytest

from jobs.errors import UsageError
from jobs.sweep.points import read_points
from tests.support.rows import write_jsonl
from tests.support.tiny_models import write_model


def statuses(rows):
    return {(row["model"], row["context"]): row["status"] for row in rows}


def test_every_point_gets_a_row_and_the_same_command_runs_only_what_is_missing(run, cli, table, tmp_path):
    command = "-m", "model.path=a.gguf,late.gguf,b.gguf", "context=64,256", "slots=2"
    run(*command, status=1)
    [folder] = (tmp_path / "runs").iterdir()
    first = table(folder)
    assert statuses(first) == {
        ("a", 64): "done",
        ("a", 256): "done",
        ("late", 64): "failed",
        ("late", 256): "failed",
        ("b", 64): "done",
        ("b", 256): "does_not_fit",
    }
    assert "late.gguf was not found" in first[2]["reason"]
    assert "128" in first[5]["reason"]
    assert first[1]["prompt_tokens"] + first[1]["completion_tokens"] == 256 * 2 * 3
    assert {row["gpus"] for row in first} == {"cpu"}
    assert "does_not_fit" in cli("status", folder).stdout

    write_model(tmp_path / "late.gguf", seed=1)
    run(*command)
    second = table(folder)
    assert [row["status"] for row in second] == ["done"] * 5 + ["does_not_fit"]
    assert [second[place] for place in (0, 1, 4)] == [first[place] for place in (0, 1, 4)]

    path = str(folder / "throughput.parquet")
    rates = [row["prompt_tokens_per_second"] for row in second]
    assert pl.read_parquet(path)["prompt_tokens_per_second"].to_list() == rates
    assert pd.read_parquet(path)["prompt_tokens_per_second"].dropna().to_list() == rates[:5]
    assert [row[0] for row in duckdb.read_parquet(path)["prompt_tokens_per_second"].fetchall()] == rates


def test_prompt_variants_share_one_load_and_answer_as_they_would_alone(run, table, tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", [{"text": f"row {number}"} for number in range(6)])
    (tmp_path / "short.txt").write_text("Say: {{ text }}")
    (tmp_path / "long.txt").write_text("Think it over, and then, at some length, repeat: {{ text }}")
    common = "model.path=a.gguf", "input=rows.jsonl", "task.max_tokens=6", "reproducible=true"
    run("-m", *common, "task.prompt_file=short.txt,long.txt", "output=sweep")
    short, long = table("sweep")
    assert len(list(tmp_path.glob("sweep/*/logs/*.llama.log"))) == 1
    assert (short["load_seconds"] > 0, long["load_seconds"]) == (True, 0)
    assert (short["rows"], long["rows"], long["work_variant"]) == (6, 6, "task.prompt_file=long.txt")

    run(*common, "task.prompt_file=long.txt", "output=alone")
    shared, alone = table(f"sweep/{long['point']}", "results"), table("alone", "results")
    assert [row | {"attempt": ""} for row in shared] == [row | {"attempt": ""} for row in alone]
    assert long["evaluated_prompt_tokens"] == table("alone")[0]["evaluated_prompt_tokens"]


@pytest.mark.parametrize("how", ["cancel", "interrupt"])
def test_stopping_a_sweep_reaches_the_points_that_wait(cli, models, table, tmp_path, how):
    long = "benchmark.repeats=1000", "context=2k", "slots=32,33", "output=sweep", "cluster=local", "threads=1"
    process = cli("run", "-m", "model.path=a.gguf", *long, wait=False)
    try:
        while "Replica 0" not in (line := process.stderr.readline()):
            assert line, "the sweep ended by itself"
        states = json.loads(cli("status", "sweep", "format=json").stdout)
        assert [each["state"] for each in states["runs"]] == ["running"] * 2
        if how == "cancel":
            assert cli("cancel", "sweep").returncode == 0
        else:
            time.sleep(0.2)
            process.send_signal(signal.SIGINT)
        assert process.wait(60) == 1
    finally:
        process.kill()
        process.communicate()
    assert [(row["status"], row["tokens_per_second"]) for row in table("sweep")] == [("stopped", None)] * 2
    assert len(list(tmp_path.glob("sweep/*/logs/*.llama.log"))) == 1


def test_models_of_one_name_stay_apart_and_a_deleted_one_keeps_its_figures(run, table, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / f"{name}.gguf").rename(tmp_path / name / "model.gguf")
    command = "-m", "model.path=a/model.gguf,b/model.gguf", "context=64", "slots=1", "output=sweep"
    run(*command)
    expected = {("a/model.gguf", 64): "done", ("b/model.gguf", 64): "done"}
    assert statuses(table("sweep")) == expected
    (tmp_path / "b/model.gguf").unlink()
    assert "b/model.gguf was not found" in run(*command, status=1).stdout
    assert statuses(table("sweep")) == expected


def test_a_mistake_that_every_point_has_leaves_no_folder(run, tmp_path):
    done = run("-m", "model.path=a.gguf,b.gguf", "input=absent.jsonl", "output=sweep", status=2)
    assert done.stderr.count("absent.jsonl does not exist") == 1
    assert not (tmp_path / "sweep").exists()


def test_points_keep_their_folders_when_the_grid_grows(tmp_path):
    sweep, [point] = read_points(["model.path=a.gguf", "context=1k,1024", "output=sweep"])
    sweep.create()
    sweep.save(point.record)
    _, points = read_points(["model.path=b.gguf,a.gguf", "context=1k", "workers=4", "output=sweep"])
    assert [each.record.name == point.record.name for each in points] == [False, True]


def test_swept_text_cannot_leave_the_folder_or_merge_points(tmp_path):
    sweep, points = read_points(["model.path=a.gguf", "task.system='../../x','..//../x','.'", "workers=1,2"])
    folders = {(sweep.path / each.record.name).resolve() for each in points}
    assert len(folders) == 6
    assert {folder.parent for folder in folders} == {sweep.path}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["output=a,b"], "output cannot be swept"),
        (["gpus=a40,a41"], "Did you mean a40"),
        (["output=."], "is not a sweep"),
        (["slots=range(4,2)"], "no points"),
    ],
)
def test_a_wrong_sweep_is_refused_before_anything_starts(models, overrides, message):
    with pytest.raises(UsageError, match=message):
        read_points(["model.path=a.gguf", "context=64,128", *overrides])


def test_a_sweep_takes_a_logit_bias(run, table, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [{"prompt": "a"}])
    run(
        "-m",
        "model.path=a.gguf",
        "input=in.jsonl",
        "task.logit_bias={120:100}",
        "task.max_tokens=3,4",
        "output=sweep",
    )
    assert [row["completion_tokens"] for row in table(tmp_path / "sweep")] == [3, 4]
