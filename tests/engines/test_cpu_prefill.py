"""The fused prefill, the three ways to multiply, the race between them, and the threads that share the work."""

import os

import psutil
import pytest
import torch

from genbench.core.case import Compilation
from genbench.engines import cpu, cpu_step, races
from genbench.engines.cache import zeroed
from genbench.engines.cpu_step import CppStep, Method, largest_pass
from genbench.engines.loop import CompiledEngine
from genbench.engines.parts import Chunk
from genbench.kernels.cpu import gather_weights
from genbench.report.metrics import arithmetic_that_ran
from genbench.targets import host
from genbench.targets.cpu.target import CpuTarget
from support.families import SETTINGS, SWITCH, tiny_model
from support.kernels import BOTH_WIDTHS, needs_kernels, threads, use_instructions
from support.running import case_config, run_cases
from support.tiny import save_checkpoint

pytestmark = needs_kernels

# As in test_cpu_step.py, whose builds these share.
ODD = {"hidden_size": 160, "num_attention_heads": 5, "num_key_value_heads": 1, "vocab_size": 515}


def engine_for(folder, dtype="float32", quantize="none"):
    target, given = CpuTarget(), case_config(model=folder, dtype=dtype, quantize=quantize)
    return CompiledEngine(CompiledEngine.load(given, target).module, target)


def random_ids(rows, length):
    return torch.randint(128, (rows, length), generator=torch.Generator().manual_seed(0))


def fused(engine, ids, method):
    """The logits after a prefill of all but the last token, and after a step on that."""
    rows, length = ids.shape
    step = CppStep(engine._fused._kernel, zeroed(engine.cached.layout.allocate(rows, length)), length - 1)
    step.prefill_method = step.decode_method = method
    largest, tokens = step.prefill(ids[:, :-1])
    first = step.logits.clone()
    assert (largest.tolist(), tokens.tolist()) == tuple(each.tolist() for each in first.max(-1))
    step(ids[:, -1], length - 1)
    return torch.stack([first, step.logits], 1)


def error(engine, ids, method):
    expected = engine.model(ids, use_cache=False).logits[:, -2:].float()
    return ((fused(engine, ids, method) - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.parametrize("kind", SETTINGS)
def test_every_family_has_transformers_logits_after_a_long_prompt(kind, monkeypatch):
    monkeypatch.setattr(cpu_step, "_PASS_TOKENS", 100)
    engine = CompiledEngine(tiny_model(kind), CpuTarget())
    for method, rows, length in [(Method.BLOCKED, 2, max(150, SWITCH + 3)), (Method.LIBRARY, 23, 10)]:
        assert error(engine, random_ids(rows, length), method) < 5e-5


@pytest.mark.parametrize("instruction_set", BOTH_WIDTHS)
@pytest.mark.parametrize(
    ("dtype", "quantize", "limit"),
    [
        ("float32", "none", 1e-5),
        ("bfloat16", "none", 0.02),
        ("float16", "none", 0.003),
        ("float32", "int8", 0.04),
        ("bfloat16", "int4", 0.05),
    ],
)
@pytest.mark.slow
def test_every_method_is_right_in_every_format(tmp_path, monkeypatch, instruction_set, dtype, quantize, limit):
    use_instructions(monkeypatch, instruction_set)
    # An MLP so wide that its inputs pass in several stretches.
    config = ODD | {"intermediate_size": 2144, "tie_word_embeddings": quantize == "int8" or dtype == "float32"}
    engine = engine_for(save_checkpoint(tmp_path, initializer_range=0.05, **config), dtype, quantize)
    for method in Method:
        for rows, length in [(1, 2), (1, 230), (19, 4)]:
            assert error(engine, random_ids(rows, length), method) < limit, (method, rows, length)


@pytest.mark.parametrize("quantize", ["none", "int8"])
@pytest.mark.slow
def test_results_are_the_same_on_many_threads_and_on_counts_that_divide_nothing(tmp_path, quantize):
    engine = engine_for(save_checkpoint(tmp_path, tie_word_embeddings=True, **ODD), quantize=quantize)
    for method in (Method.STREAMED, Method.BLOCKED):
        for ids in (random_ids(1, 70), random_ids(13, 3)):
            with threads(1):
                expected = fused(engine, ids, method)
            for count in (7, 64, 97):
                with threads(count):
                    found = fused(engine, ids, method)
                assert torch.equal(found[:, 0], expected[:, 0])
                # A step splits its attention by the threads.
                assert (found - expected).norm() / expected.norm() < (1e-5 if quantize == "none" else 0.02)


@pytest.mark.parametrize(
    ("whole", "expected"), [((1, 128), (1, 128)), ((1, 2048), (1, 683)), ((32, 128), (6, 128)), ((7, 128), (4, 128))]
)
def test_a_prompt_is_cut_into_passes_of_about_one_size(whole, expected):
    assert largest_pass(Chunk(*whole)) == expected


@pytest.mark.parametrize("winner", ["torch's", "genbench's, blocked"])
def test_the_fastest_products_run_and_the_report_has_the_race(llama, monkeypatch, tmp_path, winner):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cpu, "_best_times", lambda calls: {name: 1.0 + (name != winner) for name in calls})
    products, multiply = [], cpu_step._multiply
    monkeypatch.setattr(cpu_step, "_multiply", lambda *given: (products.append(given[4]), multiply(*given)))
    baseline, case = run_cases(model=llama, engine="generate,compiled", batch_size=3, prompt_tokens=20)
    assert (case.status, case.warnings, case.output_token_ids) == ("ok", [], baseline.output_token_ids)
    assert (case.observed["prefill_products"], case.observed["decode_products"]) == (winner, winner)
    rankings = case.observed["kernel_races_us"]
    assert {name: next(iter(each)) for name, each in rankings.items()} == dict.fromkeys(
        ["prefill, 60 rows", "decode, 3 rows"], winner
    )
    assert ({60, 3} <= set(products)) == (winner == "torch's")

    monkeypatch.setattr(cpu, "_best_times", lambda _: pytest.fail("a later repeat raced again"))
    engine = engine_for(llama)
    engine.prepare(random_ids(3, 20), 4)
    assert engine.observed()["kernel_races_us"] == rankings


@pytest.fixture
def raced(monkeypatch, tmp_path):
    """The entrants of each race that runs. They are called, and genbench's blocked products win."""
    found = []

    def best_times(calls):
        found.append([name for name, call in calls.items() if not call()])
        return {name: 1.0 + (name != "genbench's, blocked") for name in calls}

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cpu, "_best_times", best_times)
    return found


@pytest.mark.parametrize("has_onednn", [False, True])
def test_torch_races_on_codes_only_with_onednn(llama, monkeypatch, raced, has_onednn):
    monkeypatch.setattr(cpu, "_has_onednn_bfloat16", lambda: has_onednn)
    engine_for(llama, quantize="int8").prepare(random_ids(1, 8), 2)
    assert ["torch's" in each for each in raced] == [has_onednn]


@pytest.mark.parametrize("damage", [b"", b"\0\xff", b"[1]", b"{}", b'{"another kernel": 1}'])
def test_a_damaged_race_is_run_again(llama, raced, tmp_path, damage):
    engine_for(llama).prepare(random_ids(1, 8), 2)
    (saved,) = tmp_path.glob("races/*.json")
    whole = saved.read_bytes()
    saved.write_bytes(damage)
    engine_for(llama).prepare(random_ids(1, 8), 2)
    assert (len(raced), saved.read_bytes()) == (2, whole)


def test_another_cpu_does_not_take_this_ones_race(llama, monkeypatch, raced):
    engine_for(llama).prepare(random_ids(1, 8), 2)
    monkeypatch.setattr(races, "cpu_features", lambda: {"amx_bf16"})
    engine_for(llama).prepare(random_ids(1, 8), 2)
    assert len(raced) == 2


def test_racing_changes_neither_the_memory_held_nor_the_builds_label(llama, monkeypatch, raced):
    build, found = cpu_step.build, []
    cached = Compilation(time_s=0.01, cache="cached")
    monkeypatch.setattr(cpu_step, "build", lambda *given, **named: build(*given, **named)._replace(compilation=cached))
    for _ in range(2):
        engine, ids = engine_for(llama), random_ids(2, 200)
        label = engine.prepare(ids, 2).cache
        engine.parts.prefill(ids)
        found.append((label, len(engine.parts.step._scratch)))
    assert len(raced) == 2 and found[0] == found[1] and label == "cached"


def test_quantized_weights_that_torch_multiplies_are_said_to_run_in_bfloat16(llama, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cpu, "_has_onednn_bfloat16", lambda: True)
    monkeypatch.setattr(cpu, "_best_times", lambda calls: {name: 1.0 + (name != "torch's") for name in calls})
    (case,) = run_cases(model=llama, engine="compiled", quantize="int8")
    assert (case.status, arithmetic_that_ran(case, "measured")) == ("ok", "bfloat16")
    assert "torch's in bfloat16" in case.observed["quantization_kernel"]


def test_a_prefill_alone_is_fused_too(llama):
    baseline, case = run_cases(model=llama, engine="generate,auto", new_tokens=1)
    assert (case.variant.engine, case.observed["compiled_phases"]) == ("compiled", ["prefill"])
    assert case.output_token_ids == baseline.output_token_ids


def test_a_wrong_prefill_is_refused(llama, monkeypatch, traced_only):
    prefill = CppStep.prefill
    monkeypatch.setattr(CppStep, "prefill", lambda self, prompt: prefill(self, prompt.flip(1)))
    engine = engine_for(llama)
    engine.prepare(random_ids(1, 2), 2)
    assert "other logits" in engine.observed()["no_fused_step"]


def test_a_failure_in_torchs_product_is_raised(llama, monkeypatch):
    engine = engine_for(llama)
    monkeypatch.setattr(cpu_step, "_multiply", lambda *_: torch.empty(2**60))
    with pytest.raises(RuntimeError) as raised:
        fused(engine, random_ids(2, 4), Method.LIBRARY)
    assert CpuTarget().is_out_of_memory(raised.value)


@pytest.mark.skipif(len(set(map(frozenset, host.cpu_shares(2)))) < 2, reason="needs two cores")
def test_a_helping_thread_stays_on_its_cores_and_the_caller_is_let_go(llama):
    engine, allowed = engine_for(llama), host.allowed_cpus()
    with threads(2):
        fused(engine, random_ids(1, 4), Method.STREAMED)
        places = [os.sched_getaffinity(each.id) for each in psutil.Process().threads()]
    assert host.cpu_shares(2)[1] in places and host.allowed_cpus() == allowed


def test_placing_weights_on_several_nodes_keeps_them_whole(monkeypatch):
    monkeypatch.setattr(host, "numa_nodes", lambda: 2)
    model = torch.nn.Sequential(torch.nn.Linear(4099, 1031), torch.nn.Linear(3, 1))
    before = [each.detach().clone() for each in model.parameters()]
    with threads(5):
        gather_weights(model, CpuTarget().kernel_instructions(), lambda: None)
    assert all(torch.equal(*pair) for pair in zip(before, model.parameters(), strict=True))
    assert len({each.untyped_storage().data_ptr() for each in model.parameters()}) == 2
