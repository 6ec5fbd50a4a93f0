"""Workers that fail, hang and die, in real processes."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from genbench.report import stability
from genbench.report.codec import load_report
from support import faulty_model as fault
from support.running import COMMAND, ONCE, genbench, strict_json
from support.warm_commands import warm_genbench
from support.warm_workers import warm_command

pytestmark = pytest.mark.processes


def arguments(faulty, *lengths):
    prompts = ",".join(map(str, lengths))
    return (
        f"text --model {faulty} --trust-remote-code --engine generate --new-tokens 3 --prompt-tokens {prompts} {ONCE}"
    )


@contextmanager
def stuck_in_case_two(faulty, tmp_path, *, cold=False):
    env = os.environ | {"FAULTY_MODEL_MARKER": str(tmp_path / "pid")}
    command = [*(COMMAND if cold else warm_command(env)), *arguments(faulty, 8, fault.HANGS, 9).split()]
    command += ["--output", str(tmp_path / "r.json")]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env)
    try:
        assert any("case 2/3" in line for line in process.stderr)
        assert any("priming" in line for line in process.stderr)
        yield process, psutil.Process(int((tmp_path / "pid").read_text()))
    finally:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_each_failure_costs_one_case(faulty):
    lengths = (8, fault.OUT_OF_MEMORY, fault.RAISES, fault.KILLED, fault.EXITS, fault.HANGS, fault.PRINTS)
    done = genbench(f"{arguments(faulty, *lengths)} --timeout 5 --output - --verbose", env={"HF_TOKEN": "hf_s3cret00"})
    report = strict_json(done.stdout)
    cases = report["cases"]
    assert (done.returncode, report["status"]) == (1, "complete")
    assert [case["status"] for case in cases] == ["ok", "oom", "error", "error", "error", "timeout", "ok"]
    assert "broke at ~/work with <secret>" in cases[2]["reason"]
    assert "no evidence that memory ran out" in cases[3]["reason"]
    assert "code 7" in cases[4]["reason"]
    assert "--timeout" in cases[5]["reason"]
    assert "a library's chatter" in done.stderr
    assert "hf_s3cret00" not in done.stdout and f"{Path.home()}/" not in done.stdout


def test_out_of_memory_is_a_finding_and_exits_0(faulty):
    done = genbench(f"{arguments(faulty, fault.PRINTS, fault.OUT_OF_MEMORY)} --output -")
    assert done.returncode == 0
    assert [case["status"] for case in strict_json(done.stdout)["cases"]] == ["ok", "oom"]
    assert "chatter" not in done.stderr


def test_when_every_case_fails_no_metric_is_zero(faulty):
    done = warm_genbench(f"{arguments(faulty, fault.EXITS)} --output -")
    (case,) = strict_json(done.stdout)["cases"]
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "last words" in case["reason"]
    assert case["metrics"] and all(m["value"] is None and m["reason"] for m in case["metrics"].values())


def test_batch_size_max(faulty):
    done = warm_genbench(f"{arguments(faulty, fault.ROWS_LIMITED)} --batch-size max --repeats 2 --output -")
    (case,) = strict_json(done.stdout)["cases"]
    assert (done.returncode, case["work"]["batch_size"]) == (0, fault.MAX_ROWS)
    assert case["observed"]["batch_size_too_large"] == fault.MAX_ROWS + 1
    assert (len(case["output_token_ids"]), len(case["samples"])) == (fault.MAX_ROWS, 2)
    assert {warning["code"] for warning in case["warnings"]} <= set(stability.CODES)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_leaves_a_valid_report_and_no_worker(faulty, tmp_path, number, code):
    with stuck_in_case_two(faulty, tmp_path) as (process, worker):
        assert load_report(tmp_path / "r.json").status == "running"
        process.send_signal(number)
        assert process.wait(5) == code
        assert "Report: " in process.stdout.read()
    report = load_report(tmp_path / "r.json")
    assert (report.status, [case.status for case in report.cases]) == ("interrupted", ["ok", "pending", "pending"])
    assert not worker.is_running()


@pytest.mark.slow
def test_the_supervisor_sleeps_while_a_worker_measures_and_takes_it_along_if_killed(faulty, tmp_path):
    with stuck_in_case_two(faulty, tmp_path, cold=True) as (process, worker):
        time.sleep(0.5)
        sleepers = supervisor, fork_server = psutil.Process(process.pid), worker.parent()
        assert supervisor.children(recursive=True) == [fork_server, worker]
        wakings = [(each.num_ctx_switches(), 1) for each in sleepers]
        time.sleep(2)
        assert [(each.num_ctx_switches(), each.num_threads()) for each in sleepers] == wakings
        assert Path(f"/proc/{worker.pid}/oom_score_adj").read_text() == "1000\n"
        process.kill()
        _, alive = psutil.wait_procs([fork_server, worker], timeout=5)
        assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
    assert load_report(tmp_path / "r.json").cases[0].status == "ok"


@pytest.mark.slow
def test_max_time_ends_the_run_with_what_it_has(faulty):
    genbench("detect")  # The workers start warm from here on.
    done = genbench(f"{arguments(faulty, 8, fault.HANGS)} --repeats 2 --max-time 15 --output -")
    report = strict_json(done.stdout)
    first, second = report["cases"]
    assert (done.returncode, report["status"], first["status"], second["status"]) == (0, "interrupted", "ok", "pending")
    assert "after 1 of 2 repeats" in first["warnings"][-1]["message"]
    assert "max-time" in second["reason"]
