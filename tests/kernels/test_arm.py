"""The NEON kernels under qemu, against torch's arithmetic on the same weights."""

import subprocess

import pytest
import torch
from torch.nn.functional import linear

from genbench.engines.cache import zeroed
from genbench.engines.cpu_step import CppStep, Method, StepKernel
from genbench.engines.families import describe_decoder
from genbench.engines.loop import CompiledEngine
from genbench.models.integer import DynamicLinear
from genbench.models.quantizer import OwnQuantizer
from genbench.targets.cpu.target import CpuTarget
from genbench.targets.host import I8MM, NEON
from genbench.workloads.vocoder.engines import CppKernel, activate
from support.arm import CORES, Emulator, build_driver, needs_qemu
from support.kernels import restored, rounded_in_groups, threads, use_instructions
from support.running import case_config
from support.tiny import save_checkpoint

pytestmark = [needs_qemu, pytest.mark.slow]


def name_of(value):
    return getattr(value, "name", str(value))


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("arm"))


@pytest.fixture
def emulator(driver, monkeypatch, instruction_set):
    torch.manual_seed(0)
    use_instructions(monkeypatch, instruction_set)
    # Under qemu a thread that spins takes the time of the one that it waits for.
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    with threads(3):
        yield Emulator(driver, monkeypatch, CORES[instruction_set])


def own_layer(weight, bits, instruction_set, dtype, bias=None):
    return DynamicLinear(weight, bias, bits, torch.empty(0, dtype=dtype), instruction_set)


@pytest.mark.parametrize(("instruction_set", "dtype"), [(NEON, torch.float32), (I8MM, torch.bfloat16)], ids=name_of)
class TestLinear:
    @pytest.mark.parametrize("bits", [8, 4])
    def test_it_is_exact_for_streamed_and_blocked_rows(self, emulator, instruction_set, dtype, bits):
        for rows, outputs, inputs in [(1, 1, 1), (1, 61, 130), (7, 45, 33), (9, 5, 31), (14, 37, 1060), (195, 18, 70)]:
            weight, x = torch.randn(outputs, inputs), torch.randn(rows, inputs).to(dtype)
            bias = torch.nn.Parameter(torch.randn(outputs).to(dtype), requires_grad=False)
            found = own_layer(weight, bits, instruction_set, dtype, bias)(x)
            expected = linear(rounded_in_groups(x), restored(weight, bits), bias.double())
            torch.testing.assert_close(found.double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-4)

    @pytest.mark.parametrize("bits", [8, 4])
    @pytest.mark.parametrize("rows", [4, 12])
    def test_the_largest_codes_do_not_overflow_and_no_nan_is_hidden(self, emulator, instruction_set, dtype, bits, rows):
        weight, x = torch.tensor([[1.0], [-1], [1]]).repeat(1, 64), torch.tensor([[3.0], [-3]]).repeat(rows // 2, 64)
        weight[:, ::32] = 0
        weight[2, 7] = x[2, 35] = torch.nan
        x[3, 1] = torch.inf
        found, expected = own_layer(weight, bits, instruction_set, dtype)(x.to(dtype)).float(), linear(x, weight)
        finite = expected.isfinite()
        assert torch.equal(found.isfinite(), finite)
        torch.testing.assert_close(found[finite], expected[finite], rtol=0.01, atol=0)


@pytest.mark.parametrize("instruction_set", [I8MM], ids=name_of)
def test_the_i8mm_build_needs_i8mm_for_many_rows(emulator, instruction_set):
    layer, emulator.core = own_layer(torch.randn(8, 32), 8, I8MM, torch.bfloat16), CORES[NEON]
    assert layer(torch.randn(1, 32).bfloat16()).isfinite().all()
    with pytest.raises(subprocess.CalledProcessError, match="SIGILL"):
        layer(torch.randn(12, 32).bfloat16())


@pytest.mark.parametrize(
    ("instruction_set", "dtype", "quantize", "limit"),
    [(NEON, "float32", "none", 1e-5), (I8MM, "bfloat16", "int4", 0.05)],
    ids=name_of,
)
def test_a_prefill_and_a_step_have_transformers_logits(emulator, tmp_path, instruction_set, dtype, quantize, limit):
    sizes = {"hidden_size": 160, "num_attention_heads": 5, "num_key_value_heads": 1, "vocab_size": 515}
    folder = save_checkpoint(tmp_path, initializer_range=0.05, tie_word_embeddings=True, **sizes)
    target, given = CpuTarget(), case_config(model=folder, dtype=dtype, quantize=quantize)
    with pytest.MonkeyPatch.context() as patch:
        # It would start qemu for every layer.
        patch.setattr(OwnQuantizer, "_check_runs", lambda *_: None)
        model = CompiledEngine.load(given, target).module
        use_instructions(patch, None)
        portable = CompiledEngine.load(given, target).module
        layout = CompiledEngine(portable, target).cached.layout
    kernel = StepKernel(describe_decoder(model, layout.windows), instruction_set)
    for method, rows, length in [(Method.STREAMED, 1, 6), (Method.BLOCKED, 1, 70), (Method.BLOCKED, 5, 3)]:
        ids = torch.randint(515, (rows, length))
        step = CppStep(kernel, zeroed(layout.allocate(rows, length)), length - 1)
        step.prefill_method = step.decode_method = method
        runs = (lambda: step.prefill(ids[:, :-1]), lambda: step(ids[:, -1], length - 1))  # noqa: B023
        for run, expected in zip(runs, portable(ids, use_cache=False).logits[:, -2:].float().unbind(1), strict=True):
            assert torch.equal(run()[1], step.logits.argmax(-1))
            assert ((step.logits - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < limit, (method, rows)


@pytest.mark.parametrize(
    ("instruction_set", "dtype", "limit"), [(NEON, torch.float32, 1e-5), (I8MM, torch.float16, 1e-3)], ids=name_of
)
def test_the_vocoders_activation_equals_the_portable_one(emulator, instruction_set, dtype, limit):
    fused = CppKernel(instruction_set, dtype)
    for length, channels in [(1, 1), (7, 3), (97, 4), (200, 9)]:
        x, constants = (3 * torch.randn(2, length, channels)).to(dtype), map(torch.randn, (channels, channels, 12, 12))
        constants = [0.4 * each for each in constants]
        expected = activate(x.float(), *constants)
        assert (fused(x, *constants) - expected).abs().max() / expected.abs().max() < limit
