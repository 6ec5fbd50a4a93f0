"""The engine that `compiled` is on a GPU, in Triton's interpreter, and its autotuner."""

from types import SimpleNamespace

import pytest
import torch

from genbench.core.errors import Unsupported
from genbench.engines import gpu
from genbench.engines.decoder import Decoder
from genbench.engines.gpu import Autotuner
from genbench.targets.cpu.target import CpuTarget
from support.count_loads import most_split
from support.fake_gpu import replay_like_a_gpu
from support.kernels import use_instructions
from support.running import check_here, run_cases
from support.tiny import randomize_vectors, save_checkpoint

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/engines/test_gpu.py runs these on the card")


@pytest.fixture
def like_an_ampere(monkeypatch):
    """Adjusts a worker's target. The kernels decide how weights are packed, so those change before any is loaded."""
    use_instructions(monkeypatch, None)
    monkeypatch.setattr(CpuTarget, "kernel_multiprocessors", lambda _: 4)
    return replay_like_a_gpu


@pytest.fixture
def untuned(monkeypatch):
    """The interpreter's times say nothing, so the first of our own kernels wins, with the most splits."""

    def choose(self, operation, candidates, layers, expected):
        chosen = most_split(candidates)
        assert self._fault(candidates[chosen], expected) is None
        self.rankings[operation] = {chosen: 1.0}
        return chosen

    monkeypatch.setattr(Autotuner, "choose", choose)


@interpreted
@pytest.mark.parametrize(
    ("family", "quantize", "rows", "config", "prefill_attention"),
    [
        ("qwen2", "int4", 1, {"num_hidden_layers": 1}, "flash_attention"),
        ("qwen3", "int8", 2, {"num_hidden_layers": 1}, "flash_attention"),
        ("mistral", "none", 1, {"num_hidden_layers": 2, "sliding_window": 2}, "Triton"),
        ("gemma2", "int8", 1, {"num_hidden_layers": 1, "attn_logit_softcapping": 2.0}, "Triton"),
    ],
)
@pytest.mark.slow
def test_it_gives_generates_tokens(
    tmp_path, like_an_ampere, untuned, family, quantize, rows, config, prefill_attention
):
    folder = save_checkpoint(tmp_path, family, edit=randomize_vectors, num_key_value_heads=1, **config)
    flags = {"quantize": quantize, "batch_size": rows, "prompt_tokens": 3, "new_tokens": 3}
    baseline, compiled = run_cases(model=folder, engine="generate,compiled", adjust_target=like_an_ampere, **flags)
    assert (compiled.status, compiled.warnings, compiled.observed["compiled_phases"]) == (
        "ok",
        [],
        ["prefill", "decode"],
    )
    assert compiled.observed["prefill_attention_kernel"] == prefill_attention
    assert compiled.output_token_ids == baseline.output_token_ids
    assert compiled.observed["step_weight_bytes"] == baseline.observed["step_weight_bytes"]
    (quality,) = [each.quality for each in check_here([compiled], folder)]
    assert (quality.verdict, quality.engine_regret_nats) == ("pass", 0)


@interpreted
def test_a_prefill_alone_is_tuned_too_and_races_no_decode_kernel(tmp_path, like_an_ampere, untuned):
    folder = save_checkpoint(tmp_path, edit=randomize_vectors, num_hidden_layers=1, num_key_value_heads=1)
    flags = {"prompt_tokens": 3, "new_tokens": 1, "adjust_target": like_an_ampere}
    baseline, case = run_cases(model=folder, engine="generate,auto", **flags)
    assert (case.variant.engine, case.fallbacks, case.observed["compiled_phases"]) == ("compiled", [], ["prefill"])
    assert case.output_token_ids == baseline.output_token_ids
    assert not any(name.startswith(("attention", "qkv, 1 x")) for name in case.observed["kernel_races_us"])


@interpreted
@pytest.mark.parametrize(("most_tokens", "engine"), [(3, "compiled"), (2, "eager")])
def test_a_prefill_alone_shrinks_to_fit_and_is_compiled_only_in_whole_rows(
    tmp_path, like_an_ampere, untuned, monkeypatch, most_tokens, engine
):
    honest = gpu.TritonDecoder.logits

    def short_of_memory(decoder, ids, *others):
        if ids.numel() > most_tokens:
            raise MemoryError
        return honest(decoder, ids, *others)

    monkeypatch.setattr(gpu.TritonDecoder, "logits", short_of_memory)
    folder = save_checkpoint(tmp_path, num_hidden_layers=1, num_key_value_heads=1)
    flags = {"batch_size": 2, "prompt_tokens": 3, "new_tokens": 1, "adjust_target": like_an_ampere}
    baseline, case = run_cases(model=folder, engine="generate,auto", **flags)
    assert (case.status, case.variant.engine, case.output_token_ids) == ("ok", engine, baseline.output_token_ids)


@interpreted
@pytest.mark.slow
def test_one_graph_serves_every_length_and_reads_no_unused_cache(tmp_path, like_an_ampere, untuned, monkeypatch):
    """Two rows fill no tile, three heads share a KV head, and the steps cross from one tile of keys into the next."""
    sizes = {"hidden_size": 96, "intermediate_size": 32, "num_attention_heads": 3, "num_key_value_heads": 1}
    folder = save_checkpoint(tmp_path, edit=randomize_vectors, num_hidden_layers=1, **sizes)
    flags = {"model": folder, "batch_size": 2, "prompt_tokens": 31, "new_tokens": 4}
    (baseline,) = run_cases(engine="generate", **flags)
    monkeypatch.setattr(gpu, "zeroed", lambda cache: [each.fill_(torch.nan) for each in cache])
    (compiled,) = run_cases(engine="compiled", adjust_target=like_an_ampere, **flags)
    assert (compiled.status, compiled.observed["compiled_phases"]) == ("ok", ["prefill", "decode"])
    assert compiled.observed["decode_attention_kernel"] == "Triton, tiles of 32 in 2"
    assert compiled.output_token_ids == baseline.output_token_ids


@interpreted
@pytest.mark.parametrize(
    ("part", "phase"), [((Decoder, "rotations"), "replayed step"), ((gpu, "prompt_attention"), "prefill")]
)
@pytest.mark.slow
def test_a_step_that_strays_gives_way_to_the_general_path(
    tmp_path, like_an_ampere, untuned, traced_only, monkeypatch, part, phase
):
    honest = getattr(*part)
    monkeypatch.setattr(*part, lambda *arguments: torch.stack([*honest(*arguments)]).roll(1, -1))
    folder = save_checkpoint(tmp_path, num_hidden_layers=1, num_key_value_heads=1)
    flags = {"prompt_tokens": 3, "new_tokens": 2, "adjust_target": like_an_ampere}
    baseline, compiled = run_cases(model=folder, engine="generate,compiled", **flags)
    assert (compiled.observed["decode_kernel"], compiled.output_token_ids) == (
        "torch.compile",
        baseline.output_token_ids,
    )
    assert [(each.code, phase in each.remedy) for each in compiled.warnings] == [("no_fused_step", True)]


@interpreted
@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.slow
def test_another_family_multiplies_a_batch_by_its_codes(tmp_path, like_an_ampere, traced_only, quantize):
    flags = {"quantize": quantize, "batch_size": 2, "new_tokens": 2, "adjust_target": like_an_ampere}
    baseline, general = run_cases(
        model=save_checkpoint(tmp_path, "gpt2", n_layer=1), engine="generate,compiled", **flags
    )
    assert (general.output_token_ids, general.warnings) == (baseline.output_token_ids, [])
    assert "Triton" in general.observed["quantization_kernel"] and baseline.warnings[0].code == "restored_weights"


@pytest.fixture
def tune(monkeypatch, tmp_path):
    """Candidates that take this many seconds on a clock of their own."""
    clock, target = SimpleNamespace(now=0.0), CpuTarget()
    monkeypatch.setattr(gpu, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    replay_like_a_gpu(target)

    def candidate(seconds, value):
        def run(layer):
            clock.now += seconds
            return torch.full((3,), 1 / value)

        return run

    def run(**candidates):
        tuner = Autotuner(target, torch.float32)
        tuner.choose("matmul", {name: candidate(*each) for name, each in candidates.items()}, 2, torch.ones(3))
        return tuner.rankings["matmul"], tuner.all_cached

    return run


def test_the_fastest_right_kernel_wins_and_the_losers_are_named(tune):
    result, _ = tune(slow=(3, 1), wrong=(1, 0.5), nan=(1, torch.nan), broken=(1, 0), fast=(2, 1))
    assert list(result.items())[:3] == [("fast", 2e6), ("slow", 3e6), ("wrong", "100.0% off the reference")]
    assert "off the reference" in result["nan"] and result["broken"].startswith("failed: ZeroDivisionError")
    with pytest.raises(Unsupported, match="no kernel takes matmul"):
        tune(wrong=(1, 2))


def test_a_repeat_keeps_the_winner_for_as_long_as_it_is_right(tune):
    assert tune(a=(1, 1), b=(2, 1)) == ({"a": 1e6, "b": 2e6}, False)
    assert tune(a=(3, 1), b=(2, 1)) == ({"a": 1e6, "b": 2e6}, True)
    assert tune(a=(1, 2), b=(2, 1)) == ({"b": 2e6, "a": "50.0% off the reference"}, False)
