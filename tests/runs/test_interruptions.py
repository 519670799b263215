"""Runs that are stopped, killed, joined and resumed, and children that crash or hang."""

import signal

import psutil
import pytest

from tests.support.runs import attempts, engine_of, results, rows_saved, until, with_hook
from tests.support.tiny_models import write_model

ROWS = [{"prompt": f"row {number}", "temperature": 1.0} for number in range(60)]
# The child waits before its 100th batch, and says so, until the test lets it go on.
PAUSE = """
self.batches = getattr(self, "batches", 0) + 1
if self.batches == 100 and not os.path.exists("paused"):
    open("paused", "w").close()
    while not os.path.exists("go"): time.sleep(0.02)
"""


@pytest.fixture
def expected(job, tmp_path):
    job("reproducible=true", "output=undisturbed", rows=ROWS)
    return [row["response"] for row in results(tmp_path / "undisturbed")]


@pytest.fixture
def paused(job, tmp_path):
    """Starts a run, and returns its process when it is part of the way through."""
    processes = []

    def start(*overrides):
        hook = with_hook(tmp_path, PAUSE)
        processes.append(job("reproducible=true", *overrides, rows=ROWS, env=hook, wait=False))
        until((tmp_path / "paused").exists)
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def responses(out):
    got = results(out)
    assert [row["row"] for row in got] == list(range(len(ROWS)))
    return [row["response"] for row in got]


def test_ctrl_c_loses_no_finished_row(job, out, paused, expected):
    process = paused()
    process.send_signal(signal.SIGINT)
    assert "The same command resumes it" in process.communicate()[1]
    assert process.returncode == 1
    # A row takes at most eight batches.
    assert (saved := rows_saved(out)) >= 99 // 8
    assert job("reproducible=true").returncode == 0
    assert responses(out) == expected
    assert [(each["status"], each["rows"]) for each in attempts(out)] == [
        ("stopped", saved),
        ("done", 60 - saved),
    ]


def test_kill_9_ends_the_child_too_and_the_run_resumes_from_its_journal(job, out, paused, expected):
    process = paused()
    child, saved = engine_of(process), until(lambda: rows_saved(out), seconds=30)
    process.kill()
    process.wait()
    until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    assert job("reproducible=true").returncode == 0
    assert responses(out) == expected
    assert attempts(out)[-1]["rows"] <= 60 - saved


def test_a_second_command_joins_a_live_run(job, out, paused, expected, tmp_path):
    first = paused("workers=2", "slots=1")
    second = job("reproducible=true", wait=False)
    until(lambda: len(list(out.glob("rounds/0/done/*"))) >= 4)
    (tmp_path / "go").touch()
    assert [each.communicate() and each.returncode for each in (first, second)] == [0, 0]
    assert responses(out) == expected
    rows = [attempt["rows"] for attempt in attempts(out)]
    assert sum(rows) == 60
    assert min(rows) > 0


def test_a_finished_run_is_not_run_again(job, out):
    job(rows=ROWS[:3])
    before = (out / "results.parquet").stat()
    assert job().returncode == 0
    assert (out / "results.parquet").stat().st_mtime_ns == before.st_mtime_ns
    assert len(attempts(out)) == 1


def test_without_output_an_unfinished_run_resumes_and_a_finished_one_is_kept(job, paused, tmp_path):
    process = paused("output=null")
    process.terminate()
    process.wait()
    job("reproducible=true", "output=null")
    assert len(list(tmp_path.glob("runs/*/results.parquet"))) == len(list(tmp_path.glob("runs/*"))) == 1
    job("reproducible=true", "output=null")
    assert len(list(tmp_path.glob("runs/*/results.parquet"))) == 2


def test_a_changed_input_model_or_prompt_is_refused_by_name(job, out, tmp_path):
    job(rows=ROWS[:3])
    before = results(out)
    refusals = {
        "model": job(model=write_model(tmp_path / "other.gguf", seed=1)),
        "task.system": job("task.system=Be brief."),
        "input": job(rows=ROWS[1:4]),
    }
    for name, done in refusals.items():
        assert done.returncode == 2
        assert f"Changed: {name}" in done.stderr
    assert results(out) == before


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_child_that_dies_or_hangs_is_restarted(out, paused, expected, blow):
    process = paused("hang_seconds=3")
    engine_of(process).send_signal(blow)
    assert process.communicate()
    assert process.returncode == 0
    assert responses(out) == expected
    assert attempts(out)[0]["restarts"] >= 1


def test_a_row_that_crashes_the_child_twice_alone_is_the_only_error(job, out, tmp_path):
    rows = [*ROWS[:9], {"prompt": "poison \x01"}, *ROWS[9:20]]
    assert job(rows=rows, env=with_hook(tmp_path, "if 1 in tokens: os.abort()")).returncode == 0
    assert [(row["row"], "SIGABRT" in row["error"]) for row in results(out) if row["error"]] == [(9, True)]


def test_bad_rows_cost_no_slots_however_many_crashes_they_cause(job, out, tmp_path):
    rows = [*ROWS[:20], *({"prompt": f"{name} \x01"} for name in "abcd")]
    job("slots=4", rows=rows, env=with_hook(tmp_path, "if 1 in tokens: os.abort()"))
    assert [row["row"] for row in results(out) if row["error"]] == [20, 21, 22, 23]
    assert attempts(out)[0]["restarts"] > 8
    assert attempts(out)[0]["slots"] == 4


def test_crashes_that_only_wide_batches_cause_lead_to_fewer_slots(job, out, tmp_path):
    rows = [{"prompt": f"row {number}"} for number in range(600)]
    job("slots=8", rows=rows, env=with_hook(tmp_path, "if len(runs) > 6: os.abort()"))
    assert [row["error"] for row in results(out)] == [None] * 600
    assert (attempts(out)[0]["slots"], attempts(out)[0]["restarts"]) == (4, 8)


def test_when_a_good_request_crashes_too_the_machine_is_blamed_and_no_row(job, out, tmp_path):
    done = job(rows=ROWS[:5], env=with_hook(tmp_path, "os.abort()"))
    assert done.returncode == 1
    assert "this machine's" in done.stderr
    assert (rows_saved(out), attempts(out)[0]["status"]) == (0, "machine_fault")
    assert job().returncode == 0
    assert [row["error"] for row in results(out)] == [None] * 5


def test_an_illegal_instruction_names_the_build(job, out, tmp_path):
    done = job(rows=ROWS[:2], env=with_hook(tmp_path, "os.kill(os.getpid(), 4)"))
    assert "SIGILL" in done.stderr
    assert attempts(out)[0]["restarts"] == 0
