"""The one answer, its words and its chart, on made-up reports."""

import json
import pickle
from pathlib import Path

import pytest
from click.testing import CliRunner

import genbench
from genbench.cli.main import main
from genbench.comparison.charts import Frontiers, report_colours
from genbench.comparison.page import comparison_page
from genbench.comparison.plain import Plain
from genbench.comparison.text import comparison_text
from genbench.core.case import Notice
from genbench.core.statistics import Measured
from support.reports import machine, noisy_case
from support.served_reports import served_case, server

RELEASED = Path(__file__).parents[1] / "contract" / "reports"


def sweep(gap, slope, sizes=(1, 4, 16), **fields):
    return [noisy_case(gap * (1 + slope * rows), first=0.01, rows=rows, **fields) for rows in sizes]


def small_and_large(**options):
    """The CPU is cheaper for one request at a time, and the GPU for more."""
    return genbench.compare(
        machine(*sweep(0.02, 1), price=0.1), machine(*sweep(0.01, 0.01), target="cuda", price=0.6), **options
    )


def test_it_leads_with_the_machine_its_cost_the_runner_up_and_where_that_changes():
    comparison = small_and_large()
    (answer,) = comparison.answers
    assert (answer.choice.name, answer.choice.work.batch_size, answer.confidence) == ("NVIDIA A10G", 16, "sure")
    assert answer.choice.value == pytest.approx(0.6 / 3600 * 1e6 / (16 * 11 / 0.126), rel=0.03)
    assert (answer.runner_up.name, answer.caveats) == ("Test CPU", [])
    headline, _, headings, _, row = comparison_text(comparison).splitlines()[:5]
    assert headline.startswith("Choose NVIDIA A10G for owner/model: $0.1")
    assert headline.endswith("per million output tokens; below batch 4, choose Test CPU.")
    assert "how sure" in headings and "32-bit weights on the standard engine, at batch 16" in row and "Sure: " in row


def test_a_narrow_terminal_gets_a_line_for_each_cell():
    assert "\nchoose         NVIDIA A10G\n" in comparison_text(small_and_large(), 80)


def test_limits_choose_the_batch_and_a_machine_outside_them_says_why():
    (answer,) = small_and_large(max_tpot="11ms").answers
    assert (answer.choice.work.batch_size, answer.runner_up, answer.confidence) == (4, None, "unopposed")
    assert "at batch 1, it takes 40" in answer.contenders[1].reason
    assert Plain(small_and_large(max_tpot="1ms")).headline == "Nothing here is shown to be within 1 ms a token."


@pytest.mark.parametrize(("fields", "confidence"), [({"between": 0.3}, "close"), ({"repeats": 1}, "unknown")])
def test_a_lead_within_the_noise_is_never_a_plain_choice(fields, confidence):
    comparison = genbench.compare(machine(noisy_case(), price=1), machine(noisy_case(0.03, **fields), price=1.01))
    plain = Plain(comparison)
    assert comparison.answers[0].confidence == confidence
    assert "rule out" in plain.headline and plain.lines[0].cells["how sure"].startswith("Not sure")


def test_a_noisy_machine_further_back_is_named_though_it_is_not_the_runner_up():
    cases = noisy_case(), noisy_case(0.03), noisy_case(0.06, between=0.6, seed=3)
    (answer,) = genbench.compare(*(machine(case, price=1) for case in cases)).answers
    assert (answer.runner_up.reports, answer.challenger.reports, answer.confidence) == ([1], [2], "close")


def test_sizes_with_one_winner_share_a_row_and_others_are_told_apart():
    def both(short, long, **fields):
        return machine(noisy_case(short), noisy_case(short, prompt=200), noisy_case(long, prompt=2000), **fields)

    same = Plain(genbench.compare(both(0.01, 0.01, price=1), both(0.05, 0.05, price=1, target="cuda")))
    assert same.headline == "Choose Test CPU: it is the cheapest for all 3 kinds of work." and len(same.lines) == 1
    split = Plain(genbench.compare(both(0.01, 0.09, price=1), both(0.05, 0.05, price=1, target="cuda")))
    assert split.headline.endswith("200 tokens in and 11 out, and NVIDIA A10G for 2000 tokens in and 11 out.")


def test_without_every_price_it_goes_by_speed_and_says_so():
    (answer,) = genbench.compare(machine(noisy_case(), price=0.1), machine(noisy_case(0.002), target="cuda")).answers
    assert (answer.basis, answer.choice.name) == ("speed", "NVIDIA A10G") and "no price" in answer.caveats[0]


def test_what_could_change_the_answer_stands_with_it():
    busy = Notice(code="busy_host", message="", remedy="")
    lost = noisy_case(rows=16, status="oom", reason="too large")
    lost.work.model = None
    winner = machine(*sweep(0.001, 0), target="cuda", instance_type="g5.48xlarge")
    others = machine(*sweep(0.1, 0, (1, 4), warnings=[busy]), price=1), machine(lost, target="neuron", price=1)
    (answer,) = genbench.compare(winner, *others).answers
    caveats = " ".join(answer.caveats + answer.doubts)
    for phrase in (
        "only if all 8 of its GPUs",
        "other programs ran",
        "not run past batch 4",
        "Inferentia2 is left out",
    ):
        assert phrase in caveats


def test_a_quantized_choice_has_its_loss_its_share_of_the_limit_and_the_unquantized_beside_it():
    quantized = machine(noisy_case(0.05), noisy_case(0.01, quantization="int4", regret=0.223), price=1)
    comparison = genbench.compare(quantized, machine(noisy_case(0.03), target="cuda", price=1))
    plain = Plain(comparison)
    assert ", quantized" in plain.headline and plain.lines[0].changes[0].startswith(
        "Without quantizing, NVIDIA A10G: $"
    )
    (_, first), (_, second) = plain.standings(comparison.answers[0])
    assert (first["quality lost"], second["quality lost"]) == ("20%", "none")
    assert first["of its physical limit"].startswith("50% of memory bandwidth")


def test_a_demand_is_answered_in_machines_and_dollars_with_the_demand_at_which_it_changes():
    small, large = machine(served_case(server(), 8), price=1), machine(served_case(server(9)), target="cuda", price=2.5)
    comparison = genbench.compare(small, large, demand=60)
    assert Plain(comparison).headline.startswith("To serve 60 requests a second, for owner/model, the cheapest looks")
    (line,) = Plain(comparison).lines
    assert (line.cells["choose"], line.cells["cost"]) == ("NVIDIA A10G", "1 machine, $1,825 a month")
    assert line.cells["runner-up"] == "Test CPU: at most 8 machines, $5,840 a month"
    assert line.changes == ["Up to 16.0 requests a second, choose Test CPU."] and "--rate max" in line.caveats[0]


def test_a_server_that_misses_its_limits_is_not_chosen_however_cheap():
    cheap, sound = machine(served_case(server(0.3), 8), price=0.01), machine(served_case(server(), 8), price=9)
    (answer,) = genbench.compare(cheap, sound).answers
    assert answer.choice.reports == [1] and "missed the limits" in answer.contenders[1].reason


def searched(rate, low, high):
    case, found = served_case(server(), duration_s=10), Measured(value=rate, ci95=(low, high), n=9)
    case.metrics |= {"held_requests_per_s": found, "max_requests_per_s": found}
    return case


def cpu_and_gpu(cpu, gpu, prices=(0.5, 5), **options):
    return genbench.compare(machine(*cpu, price=prices[0]), machine(*gpu, target="cuda", price=prices[1]), **options)


def assert_not_sure(comparison, choice, reason):
    plain = Plain(comparison)
    assert comparison.answers[0].confidence == "doubtful"
    assert f"the cheapest looks to be {choice} (" in plain.headline and f"), but {reason}" in plain.headline
    assert plain.lines[0].cells["how sure"].startswith(f"Not sure: {reason}")
    assert f"Not sure: {reason}" in comparison_page(comparison)


def test_a_case_that_leaves_no_room_for_a_copy_bears_the_whole_price():
    chips = machine(noisy_case(0.01, first=0.01, cores=8), target="neuron", instance_type="inf2.24xlarge")
    gpu = machine(noisy_case(0.025, first=0.025), target="cuda", instance_type="g6e.xlarge")
    (answer,) = genbench.compare(chips, gpu).answers
    assert answer.choice.reports == [1]
    assert answer.runner_up.value == pytest.approx(6.49 / 3600 * 1e6 / 100, rel=0.02)


def test_a_set_rate_compares_only_prices_unless_the_rival_was_searched():
    slow, fast = served_case(server(), 2), served_case(server(10), 2)
    reason = "NVIDIA A10G may do better: it may hold more than 2 req/s"
    assert_not_sure(cpu_and_gpu([slow], [fast], (1, 1.2)), "Test CPU", reason)
    assert cpu_and_gpu([slow], [fast, searched(9, 8, 10)], (1, 100)).answers[0].confidence == "sure"


def test_a_rival_that_ran_only_a_smaller_batch_is_not_beaten():
    comparison = cpu_and_gpu(sweep(0.02, 0.01), sweep(0.005, 0.01, (1,)), (0.5, 0.6))
    assert_not_sure(comparison, "Test CPU", "NVIDIA A10G may do better: it was not run past batch 1")


def test_a_rival_that_unpacked_the_checkpoint_is_not_beaten():
    unpacked = Notice(code="unpacked_weights", message="", remedy="")
    comparison = cpu_and_gpu(sweep(0.01, 0), sweep(0.012, 0, warnings=[unpacked]), (0.5, 0.6))
    assert "NVIDIA A10G may do better: it ran the quantized checkpoint unpacked" in " ".join(
        comparison.answers[0].doubts + comparison.answers[0].caveats
    )


def test_a_rival_that_failed_is_not_beaten_but_one_that_does_not_fit_is():
    failed, too_small = (cpu_and_gpu([noisy_case()], [noisy_case(status=s, reason="no")]) for s in ("error", "oom"))
    assert_not_sure(failed, "Test CPU", "NVIDIA A10G has no usable result")
    assert too_small.answers[0].confidence == "unopposed"


def test_a_choice_whose_interval_passes_the_limit_is_not_sure():
    comparison = cpu_and_gpu([noisy_case(0.0395, between=0.05)], [noisy_case(0.01)], max_tpot="41ms")
    assert_not_sure(comparison, "Test CPU", "Test CPU may take 44.1 ms a token, which is past the limit")


def test_a_cheaper_rival_whose_interval_reaches_the_limit_is_named():
    cases = [noisy_case(0.04, between=0.05)], [noisy_case(0.01)]
    assert_not_sure(cpu_and_gpu(*cases, max_tpot="40ms"), "NVIDIA A10G", "Test CPU may be within the limits")
    far_over, costlier = cpu_and_gpu(*cases, max_tpot="20ms"), cpu_and_gpu(*cases, (50, 5), max_tpot="40ms")
    assert far_over.answers[0].confidence == costlier.answers[0].confidence == "unopposed"


def test_a_demand_is_not_sure_while_a_rival_has_no_price_or_no_known_capacity():
    cpu = [searched(9, 8, 10)]
    unpriced = cpu_and_gpu(cpu, [searched(400, 380, 510)], (0.25, None), demand=100)
    assert_not_sure(unpriced, "Test CPU", "NVIDIA A10G has no price")
    closed_loop = cpu_and_gpu(cpu, [served_case(server(), None)], demand=100)
    assert_not_sure(closed_loop, "Test CPU", "what NVIDIA A10G can hold is not known")


@pytest.mark.parametrize("prompts", [[100], [100, 200]])
def test_an_answer_by_speed_says_the_fastest_and_who_has_no_price(prompts):
    def one(gap, **fields):
        return machine(*(noisy_case(gap, prompt=each) for each in prompts), **fields)

    comparison = genbench.compare(one(0.02, price=0.05), one(0.01, target="cuda", price=50), one(0.2, target="neuron"))
    headline = Plain(comparison).headline
    assert "the fastest is NVIDIA A10G" in headline or headline.startswith("NVIDIA A10G is the fastest for both")
    assert headline.endswith("; Inferentia2 has no price, so the cheapest is not known.")


def test_the_quality_lost_stands_beside_a_quantized_choice():
    cases = noisy_case(0.02), noisy_case(0.015, quantization="int4", regret=0.6)
    plain = Plain(genbench.compare(machine(*cases, price=0.5)))
    assert plain.headline.endswith("per million output tokens, with 45% of quality lost.")
    assert plain.lines[0].cells["configuration"].endswith("at batch 1 (45% of quality lost)")


def test_each_machine_has_one_frontier_with_the_limit_and_the_choice():
    slower = noisy_case(0.2, first=0.01, rows=4, engine="eager")
    cpu, gpu = machine(*sweep(0.02, 1), slower, price=0.1), machine(*sweep(0.01, 0.2), target="cuda", price=0.6)
    comparison = genbench.compare(cpu, gpu, max_tpot=0.25)
    panel = Frontiers(comparison, report_colours(comparison)).panel(comparison.answers[0])
    sizes = [
        [[point.ranking.work.batch_size for point in part] for part in (each.points, each.beaten, each.outside)]
        for each in panel.series
    ]
    assert sizes == [[[1, 4, 16], [], []], [[1, 4], [4], [16]]]
    assert (panel.x.limit, panel.chosen.x.value) == (4, pytest.approx(1 / 0.042, rel=0.03))
    assert panel.chosen.y.value == comparison.answers[0].choice.value


def test_one_report_says_whether_quantizing_is_worth_it_with_samples_that_stay_text():
    cases = [noisy_case(gap, first=gap, quantization=q) for gap, q in ((0.02, "none"), (0.04, "int8"), (0.01, "int4"))]
    for case in cases:
        case.observed |= {"sample_prompt": "Once", "sample_output": f" <b>{case.variant.quantization}\x1b"}
    comparison = genbench.compare(machine(*cases, price=1))
    (found,) = comparison.quantizing
    assert [each.speed and each.speed.ratio for each in found.variants] == pytest.approx([None, 2, 0.5])
    text, page = comparison_text(comparison), comparison_page(comparison)
    assert all(
        "It gains speed for 0.10% of quality" in each and "Not for speed: 50% slower" in each for each in (text, page)
    )
    assert "<b>int4" in text and "&lt;b&gt;int4" in page and "\x1b" not in text + page


def test_variants_that_would_read_alike_are_told_apart():
    cases = noisy_case(dtype="float16"), noisy_case(dtype="bfloat16"), noisy_case(threads=1), noisy_case()
    plain = Plain(genbench.compare(machine(*cases)))
    assert len({plain.variant(case.variant) for case in cases}) == 4


def test_the_joint_figures_of_audio_and_a_vocoder_are_those_that_show_gives():
    files = [str(RELEASED / name) for name in ("audio.json", "vocoder.json")]
    comparison = genbench.compare(files)
    ((*_, rtfx, memory),) = comparison.joint[0].rows
    assert CliRunner().invoke(main, ["show", *files]).stdout.split()[-2:] == [rtfx, memory]
    assert f">{rtfx}</td>" in comparison_page(comparison).partition('id="joint"')[2]


def test_rows_are_those_of_export():
    def exported(*files):
        lines = CliRunner().invoke(main, ["export", "--format", "jsonl", *map(str, files)]).stdout.splitlines()
        return [json.loads(line) for line in lines]

    files = RELEASED / "text-one-thread.json", RELEASED / "text-two-threads.json"
    report = genbench.load_report(files[0])
    assert report.rows() == exported(files[0]) == pickle.loads(pickle.dumps(report)).rows()
    assert genbench.compare(*files).rows() == exported(*files) == genbench.compare(report, files[1]).rows()
    assert {row["usd_per_hour"] for row in genbench.compare(*files, price_per_hour=[7, None]).rows()} == {7, 0.1}
    assert report == genbench.Report.model_validate_json(report.model_dump_json())
    with pytest.raises(genbench.BadInput, match="read from JSON"):
        genbench.Comparison.model_validate_json(genbench.compare(*files).model_dump_json()).rows()


def test_dir_lists_the_api():
    assert {"run", "compare", "load_report", "Report", "Comparison"} <= {*dir(genbench)} and "api" not in dir(genbench)
    assert all(getattr(genbench, name) for name in dir(genbench))
