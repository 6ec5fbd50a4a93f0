"""`genbench audio`: the delay pattern, guidance, the engines and the rates."""

import csv
import io
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from genbench.comparison.export import to_csv, to_json_lines
from genbench.core.errors import BadInput
from genbench.models.codebooks import NO_CODE
from genbench.models.loader import LoadedModel
from genbench.report.audit import mismatches
from genbench.report.codec import load_report
from genbench.report.metrics import compute_metrics, find_price, output_cost
from genbench.runner.session import measure
from genbench.targets.cpu.target import CpuTarget
from genbench.workloads.audio import run as audio
from genbench.workloads.audio.run import (
    AudioBenchmark,
    AudioWorkload,
    apply_delays,
    apply_guidance,
    delays_of,
    remove_delays,
    sample_codes,
)
from support import reports
from support.buggy_engines import wrap_step
from support.fake_clock import Device, Scripted
from support.fake_gpu import replay_like_a_gpu
from support.kernels import needs_kernels, use_instructions
from support.running import ONCE, case_config, plan, resolve, run_cases
from support.warm_commands import warm_genbench

TINY = {"workload": "audio", "model": "shape:2x4x64", "prompt_tokens": 5, "duration": 0.4, "codebooks": 3}


def asked(**flags):
    return case_config(**TINY | {"engine": "eager", "dtype": "float32"} | flags)


def run(**flags):
    return run_cases(**TINY | {"engine": "eager"} | flags)


@given(st.integers(1, 9), st.integers(1, 5), st.integers(0, 3), st.integers(0, 4))
def test_the_delay_pattern_round_trips(frames, codebooks, lag, lead):
    sizes = {"codebooks": codebooks, "codebook_lag": lag, "semantic_lead": lead, "duration": frames, "frame_rate": 1}
    work = plan(**TINY | sizes).cases[0].work.unresolved()
    delays = delays_of(work)
    codes = torch.arange(frames * 2 * len(delays)).view(frames, 2, -1)
    steps = apply_delays(codes, delays)
    assert torch.equal(remove_delays(steps, delays), codes)
    assert len(steps) == work.steps == frames + (codebooks - 1) * lag + lead
    assert (steps != NO_CODE).sum() == codes.numel()
    # The last codebook's first code comes at the step that ttft_s is read from.
    assert (steps[:, 0, -1] != NO_CODE).nonzero()[0] == work.longest_delay


@pytest.mark.parametrize(
    ("flags", "frames", "steps"),
    [({}, 100, 111), ({"duration": "0.28s"}, 7, 18), ({"duration": 1, "frame_rate": 12.5, "semantic_lead": 4}, 13, 28)],
)
def test_the_steps_of_a_duration(flags, frames, steps):
    work = plan(workload="audio", model="shape:audio-3b", **flags).cases[0].work.unresolved()
    assert (work.frames, work.steps) == (frames, steps)


def test_guidance_matches_its_formula():
    conditional, unconditional, negative = logits = torch.randn(3, 2, 4, 7, generator=torch.Generator().manual_seed(0))
    plain = unconditional + 3 * (conditional - unconditional)
    assert torch.equal(apply_guidance(logits[:1]), conditional)
    torch.testing.assert_close(apply_guidance(logits[:2]), plain)
    torch.testing.assert_close(apply_guidance(logits), plain - (negative - unconditional))


def test_codes_are_drawn_in_proportion_to_their_chances():
    evenly = (torch.arange(1000) + 0.5) / 1000
    drawn = sample_codes(torch.tensor([0.1, 0.0, 0.6, 0.3]).log().expand(1000, 4), evenly)
    assert drawn.bincount().tolist() == [100, 0, 600, 300]


@pytest.mark.parametrize(
    ("path", "quantize", "limit"),
    [
        ("eager", "none", 1e-5),
        pytest.param("fused", "none", 1e-5, marks=[needs_kernels, pytest.mark.slow]),
        pytest.param("fused", "int8", 0.03, marks=[needs_kernels, pytest.mark.slow]),
        pytest.param("general", "none", 1e-5, marks=pytest.mark.slow),
        pytest.param("graphed", "none", 1e-5, marks=pytest.mark.slow),
    ],
)
def test_cached_decoding_equals_a_full_forward_pass(monkeypatch, traced_only, path, quantize, limit):
    given, target, seen = asked(batch_size=2, semantic_lead=2, quantize=quantize), CpuTarget(), []
    if path in ("general", "graphed"):
        use_instructions(monkeypatch, None)
    if path == "graphed":
        replay_like_a_gpu(target)
    engine = "eager" if path == "eager" else "compiled"
    benchmark = AudioWorkload(given, engine, target).benchmark(given, engine)
    benchmark.prepare()
    monkeypatch.setattr(audio, "apply_guidance", lambda logits: seen.append(logits.clone()) or apply_guidance(logits))
    benchmark.run(lambda: None)
    assert ("fused step" in benchmark.outcome().observed.get("decode_kernel", "")) == (path == "fused")
    # Guidance rows are cost, never output.
    assert (
        benchmark.codes.shape == (10, 2, 4) and benchmark.codes.max() < NO_CODE and len(benchmark.codes.unique()) > 60
    )

    model, fed = (
        benchmark._model.module,
        apply_delays(benchmark.codes, [0, 2, 3, 4])[:-1].transpose(0, 1).repeat(3, 1, 1),
    )
    table = model.get_input_embeddings()
    codes = sum(table.weight[32_000 + 2049 * stream + fed[..., stream]] for stream in range(4))
    expected = model(inputs_embeds=torch.cat([table.weight[benchmark._ids], codes], 1), use_cache=False).logits[:, 4:]
    found = torch.stack(seen, 2).view(expected.shape)
    assert (found - expected).norm() < limit * expected.norm()


def test_the_rates_on_a_fake_clock():
    (case,) = resolve(workload="audio", model="shape:1x1x64", batch_size=2, engine="eager").cases
    device = Device()
    engine = Scripted(None, device)
    engine.logits = torch.zeros(6, 12 * 2048)
    given = asked(model="shape:1x1x64", batch_size=2, duration=4, codebooks=12, prompt_tokens=128)
    benchmark = AudioBenchmark(given, engine, LoadedModel(None, 0, {}, []), "it has no model")
    timings = measure(benchmark, device, 1, 2, lambda _: None, lambda: device.now)
    case.samples, case.status = [reports.repeat(*timings.iterations)], "ok"
    case.metrics = compute_metrics(case)
    # 200 ms to the first of 111 steps, and 20 ms to each other.
    expected = {"e2e_s": 2.4, "ttft_s": 0.42, "prefill_s": 0.2, "decode_step_s": 0.02, "steps_per_s": 111 / 2.4}
    expected |= {"frames_per_s": 200 / 2.4, "rtfx": 4 / 2.4, "audio_s_per_s": 8 / 2.4}
    assert {name: case.metrics[name].value for name in expected} == pytest.approx(expected)
    environment = reports.report().environment.model_copy(update={"price": find_price(2, None)})
    assert output_cost(case, environment).value == pytest.approx(2 * 2.4 / 8)


def test_every_guidance_row_counts_as_cost():
    one, three = (run(guidance=rows)[0].observed for rows in (1, 3))
    assert [three[name] / one[name] for name in ("kv_cache_bytes", "prefill_flops", "rows_with_guidance")] == [3] * 3
    assert one["audio_frames"] == three["audio_frames"] == 10


@pytest.mark.parametrize("kind", ["int4", "bnb-nf4"])
def test_it_is_quantized_as_text_models_are(kind):
    plain, case = run(quantize=f"none,{kind}")
    assert (case.status, case.work) == ("ok", plain.work) and case.observed["layers_quantized"] >= 14
    assert case.metrics["weights_bytes"].value < plain.metrics["weights_bytes"].value


def test_a_nan_makes_the_case_invalid(monkeypatch):
    def poisoned(step, cache, tokens, position):
        logits, tokens = step(tokens, position)
        logits[5, 77] = torch.nan if position == 9 else logits[5, 77]
        return logits, tokens

    wrap_step(monkeypatch, poisoned)
    (case,) = run(batch_size=2)
    assert case.status == "invalid" and "stream 1" in case.reason and "step 5" in case.reason


def test_what_it_cannot_run_is_unsupported():
    baseline, long = (resolve(**TINY | flags).cases[0] for flags in ({"engine": "generate"}, {"duration": 3000}))
    assert (baseline.status, long.status) == ("unsupported",) * 2
    assert "does not run this workload" in baseline.reason and "65,536 positions" in long.reason


@pytest.mark.parametrize(("name", "billions"), [("audio-3b", 2.9), ("audio-7b", 6.7)])
def test_the_named_shapes(name, billions):
    (case,) = resolve(workload="audio", model=f"shape:{name}", codebooks=8).cases
    assert case.model.parameters / 1e9 == pytest.approx(billions, abs=0.12)


def test_the_streams_are_part_of_the_model_and_the_duration_is_not():
    base, longer, more = (asked(**flags).model.identity for flags in ({}, {"duration": 2}, {"semantic_lead": 1}))
    assert base == longer != more


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ({"model": ["shape:2x4x64", "owner/name"]}, "a run of its own"),
        ({"model": "shape:llama-3.1-8b"}, "for `genbench text`"),
        ({"workload": "text", "model": "shape:audio-3b", "duration": None, "codebooks": None}, "`genbench audio`"),
        ({"new_tokens": 5}, "--new-tokens does not apply to the audio workload"),
        ({"guidance": 4}, "from 1 to 3"),
        ({"duration": "0"}, "from 0.001"),
        ({"frame_rate": "nan"}, "from 0.001"),
    ],
)
def test_bad_input(flags, phrase):
    with pytest.raises(BadInput, match=phrase):
        plan(**{name: value for name, value in (TINY | flags).items() if value is not None})


@pytest.mark.processes
@pytest.mark.slow
def test_a_real_out_of_memory_skips_only_the_cases_that_are_larger_on_every_axis(tmp_path):
    # The cache of 20,000 streams takes 3 TB.
    suite = tmp_path / "sweep.yaml"
    suite.write_text(
        """defaults: {workload: audio, model: "shape:2x2x64", prompt_tokens: 2, codebooks: 1, dtype: float32}
runs:
  - {duration: 0.2, batch_size: 1}
  - {duration: [2000, 2500], batch_size: [20000, 30000]}
  - {duration: 0.04, batch_size: 2}
  - {duration: 2500, batch_size: 19999}
  - {duration: 2000, batch_size: 20000, dtype: bfloat16}
"""
    )
    done = warm_genbench(f"suite {suite} --engine eager {ONCE} --output {tmp_path}/r.json")
    assert done.returncode == 0, done.stderr
    report = load_report(tmp_path / "r.json")
    statuses = ["ok", "oom", "skipped", "skipped", "skipped", "ok", "oom", "oom"]
    assert [case.status for case in report.cases] == statuses
    assert "2000 s" in report.cases[2].reason and "batch 20000" in report.cases[2].reason and not mismatches(report)

    named = [(tmp_path / "r.json", report)]
    rows = list(csv.DictReader(io.StringIO(to_csv(named))))
    lines = [json.loads(line) for line in to_json_lines(named).splitlines()]
    assert {(row["device"], row["layers"], row["heads"], row["width"]) for row in rows} == {
        (report.environment.devices[0].name, "2", "2", "64")
    }
    assert [(line["duration_s"], line["rtfx"] is None) for line in lines[:2]] == [(0.2, False), (2000, True)]
