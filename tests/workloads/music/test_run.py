"""`genbench audio` on MusicGen checkpoints: transformers' own tokens, the rates, the check and the refusals."""

import json
import shutil
from unittest import mock

import pytest
import soundfile
import torch
from click.testing import CliRunner
from transformers import AutoTokenizer, MusicgenForConditionalGeneration

import genbench
from genbench.cli.main import main
from genbench.core.errors import BadInput
from genbench.plan.replay import recorded_plan
from genbench.plan.suites import load_suite
from genbench.report.audit import mismatches
from genbench.report.codec import dump_report
from genbench.report.metrics import compute_metrics
from genbench.targets.cpu.target import CpuTarget
from genbench.workloads.music import engines
from genbench.workloads.music.run import MusicWorkload
from genbench.workloads.music.spec import DEFAULT_PROMPT, MusicWork
from support.fake_gpu import replay_like_a_gpu
from support.in_process import use_workers_in_process
from support.kernels import needs_kernels, use_instructions
from support.musicgen import save_musicgen
from support.reports import machine
from support.running import case_config, plan, profile_of, resolve, run_cases
from support.tiny import edit_json

# 40 frames.
ASKED = {"workload": "audio", "duration": 0.8, "dtype": "float32", "top_k": 8}


@pytest.fixture(scope="module")
def mono(tmp_path_factory):
    return save_musicgen(tmp_path_factory.mktemp("models") / "mono")


@pytest.fixture(scope="module")
def stereo(tmp_path_factory):
    """In float16, as the published ones are."""
    return save_musicgen(tmp_path_factory.mktemp("models") / "stereo", 2, torch.float16)


def run(model, **flags):
    return run_cases(**ASKED | {"model": model, "engine": "eager", "no_check": False} | flags)


def clips_of(model, target=None, **flags):
    config = case_config(**ASKED | {"model": model} | flags)
    benchmark = MusicWorkload(config, flags["engine"], target or CpuTarget()).benchmark(config, flags["engine"])
    benchmark.prepare()
    benchmark.run(lambda: None)
    return benchmark.clips


def transformers_own(folder, rows, seed, **options):
    """As its manual has it. Returns the codes that its codec was given, and the waveforms."""
    model = MusicgenForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    inputs = AutoTokenizer.from_pretrained(folder)([DEFAULT_PROMPT] * rows, return_tensors="pt")
    torch.manual_seed(seed)
    with mock.patch.object(model.audio_encoder, "decode", wraps=model.audio_encoder.decode) as decode:
        waveforms = model.generate(inputs.input_ids, attention_mask=inputs.attention_mask, max_new_tokens=43, **options)
    by_channel = torch.stack([call.args[0][0] for call in decode.call_args_list], 2)
    return by_channel.flatten(1, 2).permute(2, 0, 1), waveforms


@pytest.mark.parametrize(("kind", "top_k", "scale"), [("mono", 1, 3), ("mono", 250, 1), ("stereo", 8, 2.5)])
def test_codes_and_waveforms_are_transformers_own(request, kind, top_k, scale):
    folder = request.getfixturevalue(kind)
    sampling = {"do_sample": False} if top_k == 1 else {"top_k": top_k}
    codes, waveforms = transformers_own(folder, 2, 5, guidance_scale=scale, **sampling)
    assert len(codes.unique()) > 8 and waveforms.shape == (2, 1 + (kind == "stereo"), 25_600)
    for engine in ("generate", "eager"):
        clips = clips_of(folder, engine=engine, batch_size=2, seed=5, top_k=top_k, guidance_scale=scale)
        assert torch.equal(clips.codes, codes)
        torch.testing.assert_close(clips.waveforms, waveforms)


@pytest.mark.slow
@pytest.mark.parametrize("as_a_graph", [False, True])
def test_the_compiled_step_gives_the_same_codes(stereo, traced_only, as_a_graph):
    target = CpuTarget()
    if as_a_graph:
        replay_like_a_gpu(target)
    assert torch.equal(clips_of(stereo, target, engine="compiled").codes, clips_of(stereo, engine="eager").codes)


def test_a_dtype_in_the_config_rounds_nothing(mono, tmp_path):
    edit_json(shutil.copytree(mono, tmp_path / "copy") / "config.json", dtype="bfloat16")
    assert torch.equal(*(clips_of(each, engine="eager").waveforms for each in (mono, tmp_path / "copy")))


def test_only_the_frames_of_each_clip_count_as_audio(stereo):
    (case,) = run(stereo, batch_size=3)
    work, observed = case.work, case.observed
    assert (work.frame_rate, work.codebooks, work.channels, work.sample_rate) == (50, 8, 2, 32_000)
    assert (observed["steps"], observed["audio_frames"], observed["rows_with_guidance"]) == (43, 40, 6)
    # A layer reads 6 matrices of attention, 2 of its MLP and 3 norms. Then come a norm, the heads and 3 x 8 entries.
    assert observed["step_weight_bytes"] == 4 * (2 * (10 * 64**2 + 6 * 64) + 2 * 64 + 8 * 64**2 + 24 * 64)
    assert observed["step_kv_bytes"] == 4 * 2 * 2 * 64 * (6 * 22 + 3 * 9)
    case.samples[0].iterations[0].times_s = [0.01, 0.096, 0.2]
    expected = {"text_encoder_s": 0.01, "tokens_s": 0.086, "codec_s": 0.104, "decode_step_s": 0.002}
    expected |= {"rtfx": 4, "audio_s_per_s": 12}
    assert {name: compute_metrics(case)[name].value for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    "flags",
    [
        {"engine": "generate", "dtype": "bfloat16"},
        {"dtype": "float16"},
        {"random_weights": True},
        pytest.param({"quantize": "int8"}, marks=[needs_kernels, pytest.mark.slow]),
        {"quantize": "int4", "engine": "generate"},
    ],
    ids=str,
)
def test_a_right_variant_passes(mono, monkeypatch, flags):
    if flags.get("quantize") == "int4":
        use_instructions(monkeypatch, None)
    (case,) = run(mono, **flags)
    assert (case.status, case.quality.verdict) == ("ok", "pass")
    assert "unused_tensors" not in [each.code for each in case.warnings]
    assert case.model.random_weights or not case.quality.blind_to
    assert (case.quality.regret_nats is not None) == (case.observed["layers_quantized"] == 24) == ("quantize" in flags)


def no_guidance(monkeypatch):
    monkeypatch.setattr(engines, "guide", lambda logits, scale: logits.chunk(2)[0])


def wrong_delay(monkeypatch):
    for name, right in (("apply_delays", engines.apply_delays), ("remove_delays", engines.remove_delays)):
        monkeypatch.setattr(engines, name, lambda codes, delays, right=right: right(codes, delays[::-1]))


def dropped_cache(monkeypatch):
    right = engines.decode_step

    def step(model, codes, at, length, cache):
        for buffer in cache.own:
            buffer.zero_()
        return right(model, codes, at, length, cache)

    monkeypatch.setattr(engines, "decode_step", step)


def no_top_k(monkeypatch):
    monkeypatch.setattr(engines, "sample_top_k", lambda logits, _: torch.randint(64, logits.shape[:-1]))


@pytest.mark.parametrize("plant", [no_guidance, wrong_delay, dropped_cache, no_top_k])
def test_a_planted_fault_fails_the_check(mono, monkeypatch, plant):
    plant(monkeypatch)
    # The dtype with the widest limit.
    (case,) = run(mono, dtype="bfloat16")
    assert case.status == "invalid" and "that its weights give" in case.reason


def test_logits_that_overflow_are_a_failure_on_each_engine(mono, tmp_path):
    model = MusicgenForConditionalGeneration.from_pretrained(mono)
    model.decoder.lm_heads[1].weight.data *= 1e6
    model.save_pretrained(shutil.copytree(mono, tmp_path / "loud"))
    for case in run(tmp_path / "loud", dtype="float16", engine=["generate", "eager"]):
        assert case.status == "invalid" and "NaN or infinite at step 0" in case.reason


def test_unlike_work_never_pairs(mono, stereo):
    others = [{"prompt": "slow jazz"}, {"prompt": "fast jazz"}, {"guidance_scale": 2}, {"top_k": 9}, {"seed": 1}]
    others += [{"model": stereo}, {"random_weights": True}]
    same = [{}, {"prompt": DEFAULT_PROMPT, "frame_rate": 50, "codebooks": 4, "engine": "generate"}]
    works = [resolve(**ASKED | {"model": mono, "engine": "eager"} | flags).cases[0].work for flags in same + others]
    assert works[0] == works[1] and len({work.apart_from_batch() for work in works}) == 1 + len(others)


def test_a_large_batch_is_checked_on_fewer_steps():
    sizes = {"duration_s": 30, "frame_rate": 50, "codebooks": 4, "guidance_scale": 3, "top_k": 1}
    works = [MusicWork(model=None, input_hash=None, batch_size=rows, **sizes) for rows in (1, 64, 4096)]
    assert [work.checked_steps for work in works] == [1503, 128, 32]


def test_its_first_steps_alone_can_be_checked(stereo, monkeypatch):
    monkeypatch.setattr("genbench.workloads.music.spec._CHECKED_CODES", 1)
    (case,) = run(stereo)
    assert case.quality.verdict == "pass" and len(case.output_token_ids[0]) == 2 * 32 * 8


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ({"frame_rate": 25}, "--frame-rate is 25, and that of mono is 50"),
        ({"codebooks": 12}, "--codebooks is 12, and that of mono is 4"),
        ({"guidance": 2}, "--guidance is for a shape"),
        ({"prompt_tokens": 5}, "--prompt-tokens is for a shape"),
        ({"semantic_lead": 1}, "--semantic-lead is for a shape"),
        ({"model": "shape:2x4x64"}, "--top-k is for a checkpoint"),
        ({"guidance_scale": 0.5}, "from 1, which turns guidance off"),
        ({"prompt": " "}, "it is empty"),
        ({"prompt": "jazz " * 512}, "limit of 512 tokens"),
        ({"prompt": "jazz", "prompt_file": __file__}, "both give the prompt"),
    ],
)
def test_bad_input(mono, flags, phrase):
    with pytest.raises(BadInput, match=phrase):
        resolve(**ASKED | {"model": mono, "engine": "eager"} | flags)


def test_each_kind_of_model_is_sent_to_its_own_command(mono, llama):
    with pytest.raises(BadInput, match="`genbench audio`"):
        resolve(model=mono)
    with pytest.raises(BadInput, match=r"a llama model, not a whole MusicGen.*`genbench text`"):
        resolve(workload="audio", model=llama)


def test_the_hub_is_asked_for_one_copy_of_the_weights_and_only_for_a_case_that_can_run(
    mono, tmp_path, hub, monkeypatch
):
    melody = shutil.copytree(mono, tmp_path / "melody")
    edit_json(melody / "config.json", model_type="musicgen_melody")
    hub.publish("meta/melody", melody)
    hub.publish("meta/small", mono)
    refusals = {
        "--duration of at most 2.5.": {"duration": 2.51},
        "a longer --duration": {"duration": 0.04},
        "Use int8 or int4": {"quantize": "bnb-nf4"},
        "MusicGen Melody": {"model": "meta/melody"},
    }
    for _ in hub.serve_this_process(monkeypatch):
        for phrase, flags in refusals.items():
            (case,) = run(**{"model": "meta/small"} | flags)
            assert case.status == "unsupported" and phrase in case.reason
        assert not hub.weight_downloads()
        assert [case.quality.verdict for case in run("meta/small", duration=[0.06, 2.5])] == ["pass"] * 2
    assert len(hub.weight_downloads()) == 1 and not any(path.endswith(".bin") for _, path in hub.requests)


def test_random_weights_need_only_the_config(mono, tmp_path):
    shutil.copy(mono / "config.json", tmp_path)
    first, second = (clips_of(tmp_path, engine=name, random_weights=True) for name in ("generate", "eager"))
    assert torch.equal(first.codes, second.codes) and first.waveforms.std() > 0.01
    with pytest.raises(BadInput, match="no tokenizer to read a prompt"):
        resolve(**ASKED, model=tmp_path, engine="eager", random_weights=True, prompt="jazz")


def test_a_profile_has_each_part(mono):
    found = profile_of(**ASKED, model=mono, engine="eager").profile
    assert [table.name for table in found.tables] == ["text encoder", "tokens", "codec"] and "8 of 40" in found.note


def test_a_suite_of_shapes_takes_a_checkpoint_and_its_flags(mono):
    flags = {"model": [plan(workload="audio", model=mono).cases[0].work.model], "guidance_scale": [2.0]}
    assert {(case.work.workload, case.work.guidance_scale) for case in load_suite("audio-quick").plan(flags).cases} == {
        ("music", 2)
    }


def test_a_typed_prompt_can_be_replayed_from_the_report_alone(mono, tmp_path):
    report = machine()
    report.plan = plan(workload="audio", model=mono, prompt="slow jazz, 'größer'")
    (tmp_path / "r.json").write_text(dump_report(report))
    assert [*recorded_plan(genbench.load_report(tmp_path / "r.json")).prompts.values()] == ["slow jazz, 'größer'"]


@pytest.mark.slow
def test_a_report_is_heard_verified_resumed_replayed_and_compared(stereo, tmp_path, monkeypatch):
    def command(words):
        done = CliRunner().invoke(main, words.split(), catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    use_workers_in_process(monkeypatch)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.txt").write_text("piano\n")
    once = "--duration 0.2 --engine generate,eager --warmup 0 --iterations 1 --repeats 1 --no-ceilings"
    command(f"audio --model {stereo} --prompt-file p.txt {once} --output a.json")
    report = genbench.load_report(tmp_path / "a.json")
    assert [case.quality.verdict for case in report.cases] == ["pass"] * 2 and not mismatches(report)
    assert "piano" not in (tmp_path / "a.json").read_text() and report.cases[0].quality.chosen_logits is None
    samples, rate = soundfile.read(tmp_path / report.recordings[0].files[0])
    assert (samples.shape, rate) == ((6400, 2), 32_000) and (samples[:, 0] != samples[:, 1]).any()
    assert command("verify a.json").count("pass") >= 2
    cut = json.loads((tmp_path / "a.json").read_text())
    (tmp_path / "cut.json").write_text(json.dumps(cut | {"status": "interrupted", "cases": cut["cases"][:1]}))
    command("resume cut.json")
    assert [case.quality.verdict for case in genbench.load_report(tmp_path / "cut.json").cases] == ["pass"] * 2
    command("replay a.json --output b.json")
    assert "rtfx" in {
        row["metric"] for row in json.loads(command("compare a.json b.json --json --html c.html"))["comparisons"]
    }
    assert "s of stereo" in (tmp_path / "c.html").read_text()
    assert "| guidance_scale |" in command("export a.json --format markdown")
