"""The timing loop and the text trial, on a fake clock and a fake device."""

import pytest

from genbench.models.loading import LoadedModel
from genbench.report.regret import NOT_SCORED_YET
from genbench.runner.measure import measure
from genbench.workloads.text import TextTrial
from support import reports
from support.fake_clock import Device, Scripted
from support.running import survey

NO_MODEL = LoadedModel(module=None, weights_bytes=0, observed={}, warnings=[])


@pytest.fixture(scope="module")
def assignment():
    (runnable,) = survey(model="shape:1x1x64", prompt_tokens=100, new_tokens=11, engine="generate").runnable.values()
    return runnable.assignment


def timed(assignment, **script):
    device = Device()
    engine = Scripted(None, device)
    vars(engine).update(script)
    return measure(
        TextTrial(assignment, engine, NO_MODEL, "it has no model"), device, 1, 3, lambda _: None, lambda: device.now
    )


def totals(iterations):
    return [iteration.times_s[-1] for iteration in iterations]


def test_each_rate_has_its_own_denominator(assignment):
    metrics = reports.case(reports.repeat(*timed(assignment).iterations)).metrics
    rates = [metrics[f"{name}_tokens_per_s"].value for name in ("prefill", "decode", "output")]
    assert rates == pytest.approx([500, 50, 27.5])


def test_the_clock_waits_for_the_device(assignment):
    first = timed(assignment, lag=0.1).iterations[0]
    assert (first.times_s[0], first.times_s[-1]) == pytest.approx((0.3, 0.4 + 11 * 0.1))


def test_the_first_two_calls_are_never_samples(assignment):
    timings = timed(assignment, slow_calls=(1, 2))
    assert totals(timings.iterations) == pytest.approx([0.4] * 3)
    assert totals(timings.warmup) == pytest.approx([50.4])


def test_an_iteration_that_compiles_is_warm_up_and_is_run_again(assignment):
    timings = timed(assignment, compiling_calls=(4,))
    assert totals(timings.iterations) == pytest.approx([0.4] * 3)
    assert totals(timings.warmup) == pytest.approx([0.4, 50.4])


def test_endless_compiling_is_an_error(assignment):
    with pytest.raises(RuntimeError, match="compiles again"):
        timed(assignment, compiling_calls=range(100))


def test_an_engine_that_stops_early_is_an_error(assignment):
    with pytest.raises(RuntimeError, match="gave 9 tokens, not 1 rows of 11"):
        timed(assignment, missing_tokens=2)


def test_an_engine_with_no_logits_is_left_to_be_judged_by_its_tokens(assignment):
    trial = TextTrial(assignment, Scripted(None, Device()), NO_MODEL, "it has no model")
    trial.run(lambda: None)
    quality = trial.outcome().quality
    assert (quality.reason, quality.chosen_logits) == (NOT_SCORED_YET, None)
