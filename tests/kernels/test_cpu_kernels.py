"""genbench's own kernels against float64 arithmetic, in both vector widths where this CPU has them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import linear

from genbench.core.errors import Unsupported
from genbench.kernels import cpu
from genbench.models.integer import DynamicLinear, WeightOnlyLinear
from genbench.targets import host
from genbench.targets.cpu.target import CpuTarget
from genbench.targets.host import AVX2, BF16, I8MM, NEON, VNNI, best_instruction_set
from support.kernels import BOTH_WIDTHS, needs_kernels, restored, rounded_in_groups, threads

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# The features in /proc/cpuinfo.
GRAVITON1 = "fp asimd evtstrm aes pmull sha1 sha2 crc32 cpuid"
GRAVITON2 = f"{GRAVITON1} atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp ssbs"
GRAVITON3 = f"{GRAVITON2} jscvt fcma sha3 sha512 sve asimdfhm dit uscat ilrcpc flagm svei8mm svebf16 i8mm bf16 dgh rng"
GRAVITON4 = f"{GRAVITON3} sb sve2 sveaes svepmull svebitperm svesha3 flagm2 frint"


def own_layer(weight, bits, instruction_set, bias=None, dtype=torch.float32):
    return DynamicLinear(weight, bias, bits, torch.empty(0, dtype=dtype), instruction_set)


@pytest.mark.parametrize(("bits", "steps"), [(8, 254), (4, 15)])
def test_a_weight_moves_by_at_most_half_a_step(bits, steps):
    weight = torch.randn(9, 64, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1] = 0, 0.25
    span = 2 * weight.abs().amax(1, keepdim=True)
    assert ((restored(weight, bits) - weight).abs() <= 0.505 * span / steps).all()


@pytest.mark.parametrize("instruction_set", BOTH_WIDTHS)
@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=40)
@given(
    bits=st.sampled_from([8, 4]),
    rows=st.integers(1, 70),
    outputs=st.integers(1, 150),
    inputs=st.integers(1, 130),
    count=st.integers(1, 5),
    biased=st.booleans(),
)
def test_the_matmul_is_exact_for_any_sizes_and_threads(
    instruction_set, dtype, bits, rows, outputs, inputs, count, biased
):
    torch.manual_seed(0)
    weight, x = torch.randn(outputs, inputs), torch.randn(rows, inputs).to(dtype)
    bias = torch.nn.Parameter(torch.randn(outputs).to(dtype), requires_grad=False) if biased else None
    with threads(count):
        found = own_layer(weight, bits, instruction_set, bias, dtype)(x)
    expected = linear(rounded_in_groups(x), restored(weight, bits), bias.double() if biased else None)
    torch.testing.assert_close(found.double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-4)


@pytest.mark.parametrize("instruction_set", BOTH_WIDTHS)
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_codes_do_not_overflow(instruction_set, bits, sign):
    weight = torch.ones(2, 64) * torch.tensor([[1], [-1]])
    weight[:, ::32] = 0
    found = own_layer(weight, bits, instruction_set)(torch.full((1, 64), 3.0 * sign))
    assert found.tolist() == [pytest.approx([186 * sign, -186 * sign], rel=1e-3)]


@pytest.mark.parametrize("instruction_set", BOTH_WIDTHS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_rounding_hides_no_nan(instruction_set, dtype, bits, poison):
    weight, x = torch.randn(5, 40), torch.randn(3, 40).to(dtype)
    weight[2, 7] = x[1, 35] = poison
    x[2] = 0
    finite = own_layer(weight, bits, instruction_set, dtype=dtype)(x).isfinite()
    assert finite.tolist() == [[True, True, False, True, True], [False] * 5, [True, True, False, True, True]]


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("rows", [1, 3])
def test_the_portable_layer_multiplies_by_the_same_weights(bits, rows):
    weight, bias, x = torch.randn(7, 50), torch.nn.Parameter(torch.randn(7)), torch.randn(rows, 1, 50)
    layer = WeightOnlyLinear(weight, bias, bits, torch.empty(0))
    expected = linear(x, restored(weight, bits).float(), bias)
    for run in (layer, torch.compile(layer, backend="eager", fullgraph=True, dynamic=False)):
        torch.testing.assert_close(run(x), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("instruction_set", BOTH_WIDTHS)
def test_a_tied_table_is_read_back_from_the_tiles(instruction_set):
    weight, ids = torch.randn(37, 50), torch.tensor([[0, 36], [17, 8]])
    torch.testing.assert_close(own_layer(weight, 8, instruction_set).look_up(ids), restored(weight, 8)[ids].float())


@pytest.mark.parametrize(
    ("capability", "features", "expected"),
    [
        ("AVX512", BF16.features, BF16),
        ("AVX512", VNNI.features, VNNI),
        ("AVX512", VNNI.features[:-1], AVX2),
        ("AVX2", BF16.features, AVX2),
        ("DEFAULT", BF16.features, None),
        ("DEFAULT", GRAVITON1.split(), None),
        ("DEFAULT", GRAVITON2.split(), NEON),
        ("SVE256", GRAVITON3.split(), I8MM),
        ("SVE128", GRAVITON4.split(), I8MM),
        ("DEFAULT", GRAVITON4.split(), I8MM),
    ],
)
def test_no_instruction_is_used_that_the_cpu_or_torch_rules_out(capability, features, expected):
    assert best_instruction_set(capability, features) == expected


def test_the_kernels_can_be_turned_off_on_arm_too(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    monkeypatch.setattr(host, "cpu_features", GRAVITON2.split)
    monkeypatch.delenv("ATEN_CPU_CAPABILITY", raising=False)
    assert CpuTarget().kernel_instructions() == NEON
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    assert CpuTarget().kernel_instructions() is None


@needs_kernels
class TestBuilding:
    @pytest.fixture
    def build(self, tmp_path, monkeypatch):
        monkeypatch.setenv("GENBENCH_CACHE", str(tmp_path / "cache"))
        return lambda dtype=torch.float32: cpu.build.__wrapped__("linear.cpp", CpuTarget().kernel_instructions(), dtype)

    def broken_compiler(self, tmp_path, monkeypatch, complaint):
        script = tmp_path / "c++"
        script.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exit\necho "{complaint}" >&2\nexit 1\n')
        script.chmod(0o755)
        monkeypatch.setenv("CXX", str(script))

    @pytest.mark.slow
    def test_it_is_built_once_for_each_dtype(self, build):
        builds = [build(), build(), build(torch.float16)]
        assert [each.compilation.cache for each in builds] == ["cold", "cached", "cold"]

    def test_a_compiler_that_refuses_is_named_and_leaves_nothing_behind(self, build, tmp_path, monkeypatch):
        self.broken_compiler(tmp_path, monkeypatch, "error: no such option")
        with pytest.raises(Unsupported, match=r"c\+\+ cannot build .*no such option.*Set CXX"):
            build()
        assert not list(tmp_path.glob("cache/*/*"))

    @pytest.mark.parametrize("fault", ["No space left on device", "virtual memory exhausted", "out of memory"])
    def test_a_full_host_is_no_reason_for_a_slower_path(self, build, tmp_path, monkeypatch, fault):
        self.broken_compiler(tmp_path, monkeypatch, f"fatal error: {fault}")
        with pytest.raises(OSError, match=fault):
            build()
