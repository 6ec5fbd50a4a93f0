"""--tensor-parallel, with real ranks over gloo."""

import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch

import genbench
from genbench.core.errors import Unsupported
from genbench.models.architecture import SHARDED_FAMILIES
from genbench.models.loader import draw
from genbench.report.codec import load_report
from genbench.targets.ranks import Ranks
from support.families import settings_of
from support.running import ONCE, resolve, run_cases
from support.tiny import randomize_vectors, save_checkpoint
from support.warm_workers import use_warm_workers, warm_command

TESTS = Path(__file__).parents[1]
# Widths that split unevenly, and with 4 ranks, fewer KV heads than ranks.
UNEVEN = {"hidden_size": 128, "intermediate_size": 224, "head_dim": 32, "vocab_size": 515}
COUNTS = ("prefill_flops", "step_weight_bytes", "step_kv_bytes")


@pytest.fixture
def run_ranks(monkeypatch):
    def run(**flags):
        once = {"warmup": 0, "iterations": 1, "repeats": 1, "no_ceilings": True, "no_check": True}
        sizes = {"dtype": "float32", "prompt_tokens": 12, "new_tokens": 10}
        with monkeypatch.context() as patch:
            use_warm_workers(patch)
            cases = genbench.run(**once | sizes | flags).cases
        assert [case.reason for case in cases] == [None] * len(cases)
        return cases

    return run


@pytest.mark.slow
@pytest.mark.processes
def test_2_and_4_ranks_give_one_ranks_tokens_and_each_holds_its_share(tmp_path, run_ranks):
    folder = save_checkpoint(tmp_path, edit=randomize_vectors, attention_bias=True, mlp_bias=True, **UNEVEN)
    (whole,) = run_cases(model=folder, engine="generate", batch_size=3)
    cases = run_ranks(model=folder, engine=["generate", "compiled"], tensor_parallel=[2, 4], batch_size=3)
    assert [(case.variant.tensor_parallel, case.variant.engine) for case in cases] == [
        (ranks, engine) for ranks in (2, 4) for engine in ("generate", "compiled")
    ]
    for case in cases:
        ranks, held = case.variant.tensor_parallel, case.observed["rank_weights_bytes"]
        assert (case.work, case.output_token_ids) == (whole.work, whole.output_token_ids)
        assert held == pytest.approx([whole.samples[0].weights_bytes / ranks] * ranks, rel=0.2)
        assert case.metrics["weights_bytes"].value == sum(held)
        assert case.metrics["peak_memory_bytes"].source.endswith(f"summed over {ranks} ranks")
        # Each rank reads every norm, and a KV head that two hold counts once.
        assert [case.observed[name] for name in COUNTS] == pytest.approx([whole.observed[n] for n in COUNTS], rel=0.02)
        assert case.variant.threads % ranks == 0 and len(case.observed["rank_devices"]) == ranks
    assert all("fused step" in case.observed["decode_kernel"] for case in cases[1::2])


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_shard_is_rounded_as_the_whole_is(tmp_path, run_ranks, quantize):
    folder = save_checkpoint(tmp_path, "qwen3", edit=randomize_vectors, tie_word_embeddings=True, **UNEVEN)
    flags = {"model": folder, "quantize": quantize, "engine": "compiled"}
    (whole,), (case,) = run_cases(**flags), run_ranks(**flags, tensor_parallel=2, no_check=False)
    assert (case.quality.verdict, case.output_token_ids) == ("pass", whole.output_token_ids)


@pytest.mark.slow
@pytest.mark.processes
def test_random_weights_are_the_same_model_in_shards(run_ranks):
    flags = {"model": "shape:2x4x128", "engine": "eager"}
    (whole,), (case,) = run_cases(**flags), run_ranks(**flags, tensor_parallel=2)
    assert case.output_token_ids == whole.output_token_ids
    assert case.quality.chosen_logits[0] == pytest.approx(whole.quality.chosen_logits[0], rel=1e-4)


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is interpreted only where there is no card")
def test_the_gpus_tuned_step_runs_in_shards(tmp_path, run_ranks, monkeypatch):
    pytest.importorskip("triton")
    folder = save_checkpoint(tmp_path, "qwen2", edit=randomize_vectors, num_hidden_layers=1, vocab_size=515)
    flags = {"model": folder, "prompt_tokens": 3, "new_tokens": 3}
    (whole,) = run_cases(**flags, engine="generate")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (TESTS / "support/gpu_site", TESTS, TESTS.parent))))
    (case,) = run_ranks(**flags, engine="compiled", tensor_parallel=2)
    assert case.observed.get("no_fused_step") is None
    assert (case.observed["compiled_phases"], case.output_token_ids) == (["prefill", "decode"], whole.output_token_ids)


@pytest.mark.slow
@pytest.mark.processes
def test_torch_compile_takes_a_shard(tmp_path, run_ranks):
    # The kernels have no ReLU.
    config = {"hidden_activation": "relu", "num_hidden_layers": 1, "sliding_window": 64}
    folder = save_checkpoint(tmp_path, "gemma2", edit=randomize_vectors, **config)
    (whole,), (case,) = run_cases(model=folder, engine="generate"), run_ranks(model=folder, tensor_parallel=2)
    assert (case.observed["decode_kernel"], case.output_token_ids) == ("torch.compile", whole.output_token_ids)


@pytest.mark.slow
@pytest.mark.processes
def test_every_family_that_is_listed_gives_one_ranks_tokens(tmp_path, run_ranks):
    others = [family for family in SHARDED_FAMILIES if family not in ("llama", "qwen3")]
    folders = [
        save_checkpoint(tmp_path / each, each, edit=randomize_vectors, **settings_of(each, **UNEVEN)) for each in others
    ]
    wholes = run_cases(model=folders, engine="generate")
    cases = run_ranks(model=folders, engine="compiled", tensor_parallel=2)
    assert all("fused step" in case.observed["decode_kernel"] for case in cases)
    assert [case.output_token_ids for case in cases] == [whole.output_token_ids for whole in wholes]


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.parametrize(
    ("blow", "status", "phrase"),
    [(signal.SIGKILL, "error", "rank 1 was killed"), (signal.SIGSTOP, "timeout", "passed the limit")],
    ids=["killed", "hung"],
)
def test_when_one_rank_fails_all_end(llama, tmp_path, blow, status, phrase):
    flags = f"text --model {llama} --engine eager --tensor-parallel 2 {ONCE} --iterations 99999 --timeout 6"
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    command = [*warm_command(environment), *flags.split(), "--output", str(tmp_path / "r.json")]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, env=environment, text=True
    ) as run:
        next(line for line in run.stderr if "iteration 1 " in line)
        ranks = [each for each in psutil.Process().children(recursive=True) if _is_worker_in(each, tmp_path)]
        ranks.sort(key=lambda each: (each.create_time(), each.pid))
        listening = {end.laddr.ip for each in ranks for end in each.net_connections("tcp")}
        ranks[1].send_signal(blow)
        run.communicate()
    (case,) = load_report(tmp_path / "r.json").cases
    assert (run.returncode, case.status, len(ranks), listening) == (1, status, 2, {"127.0.0.1"})
    assert phrase in case.reason
    deadline = time.monotonic() + 10
    while any(each.is_running() for each in ranks) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(each.is_running() for each in ranks)
    assert not list(tmp_path.glob("*/store"))


def _is_worker_in(process, folder):
    """By its log, since a forked worker has its server's command line."""
    try:
        return os.readlink(f"/proc/{process.pid}/fd/1").startswith(str(folder))  # noqa: PTH115
    except OSError:
        return False


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ({"model": "shape:smollm2-135m", "tensor_parallel": 2}, "Use a --tensor-parallel of: 1, 3, 9."),
        ({"model": "shape:1x2x64", "tensor_parallel": 2, "quantize": "bnb-nf4"}, "bnb-nf4 weights cannot be sharded"),
        ({"model": "shape:1x2x64", "tensor_parallel": 2, "threads": 3}, "Make --threads a multiple of 2."),
    ],
)
def test_what_cannot_be_sharded_is_unsupported_before_it_loads(flags, phrase):
    (case,) = resolve(**flags).cases
    assert (case.status, case.variant.tensor_parallel) == ("unsupported", 2) and phrase in case.reason


def test_another_family_is_refused_with_those_that_can(tmp_path):
    (case,) = resolve(model=save_checkpoint(tmp_path, "gpt2"), tensor_parallel=2, prompt_tokens=4, new_tokens=4).cases
    assert case.status == "unsupported" and "only llama, " in case.reason


@pytest.mark.parametrize(("name", "parameters"), [("llama-3.3-70b", 70_553_706_496), ("qwen3-32b", 32_762_123_264)])
def test_the_large_shapes_have_their_published_sizes(name, parameters):
    assert resolve(model=f"shape:{name}").cases[0].model.parameters == parameters


@pytest.mark.parametrize("rows", [slice(0, 10), slice(200, 700), slice(600, 2000), slice(700, 701)])
def test_some_rows_of_a_random_matrix_are_those_of_the_whole(rows):
    like, cpu = torch.empty(1001, 777, device="meta"), torch.device("cpu")
    assert draw(like, "key", cpu, rows=rows).equal(draw(like, "key", cpu)[rows])


@pytest.mark.parametrize(("own", "other", "reason"), [("", "no compiler", "no compiler"), ("mine", "", "mine")])
def test_a_rank_that_cannot_build_its_step_takes_the_others_with_it(monkeypatch, own, other, reason):
    said = []
    monkeypatch.setattr(Ranks, "exchange", lambda _, value: said.append(value) or [value, other])
    with pytest.raises(Unsupported, match=reason), Ranks(0, 2).together():
        if own:
            raise Unsupported(own)
    assert said == [own]
