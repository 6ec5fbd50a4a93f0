"""A device's ceilings, and the share of them that a case reaches."""

import pytest

from genbench import compare
from genbench.core.errors import Unsupported
from genbench.core.report import Ceiling
from genbench.kernels.cpu import build
from genbench.kernels.peaks import Peaks
from genbench.report.metrics import put_in_context
from genbench.report.migrations import share_of_dtype
from genbench.report.table import report_text
from genbench.runner import ceilings
from genbench.targets.cpu.target import CpuTarget
from support.fake_gpu import FakeCard, plug_in
from support.kernels import BOTH_WIDTHS, needs_kernels, threads, use_instructions
from support.reports import machine, noisy_case
from support.running import resolve


@pytest.fixture
def measure(monkeypatch):
    """Every pass takes an eighth of a second."""
    monkeypatch.setattr(ceilings, "buffer_bytes", lambda caches, available: 2**22)
    ticks = iter(range(10**6))
    return lambda *dtypes: ceilings.measure_ceilings(CpuTarget(), dtypes, 2, lambda: next(ticks) / 8)


def test_ceilings_are_bytes_and_flops_over_the_best_time(measure, general_path):
    bandwidth, products = measure("float32")
    assert (bandwidth.value, bandwidth.threads, bandwidth.kind) == (8 * 2**22, 2, "measured")
    assert (products.value, products.dtype) == (8 * 2 * 256**3, "float32")


@pytest.mark.parametrize("instruction_set", BOTH_WIDTHS)
def test_a_cpus_ceilings_are_its_vector_units_own(measure, monkeypatch, instruction_set):
    use_instructions(monkeypatch, instruction_set)
    with threads(3):
        bandwidth, *rates = measure("float32", "float16", "bfloat16", "int8")
    assert bandwidth.value == 8 * 2**22 and "stream read" in bandwidth.source
    lanes, has_pairs = instruction_set.lanes, "avx512_bf16" in instruction_set.features
    instructions = 3 * 64 * 2**15 * (12 if lanes == 8 else 16)
    assert [each.value / (8 * 2 * instructions * lanes) for each in rates] == [1, 1, 1 + has_pairs, 4]


@needs_kernels
def test_a_matmul_that_outruns_the_vector_units_is_the_ceiling(measure, monkeypatch):
    monkeypatch.setattr(Peaks, "multipliers", lambda *_: {"slow units": lambda: 1})
    (job,) = resolve(model="shape:1x1x64", engine="eager", threads=2, quantize="int4").ceiling_jobs
    _, int8 = measure(*job.dtypes)
    assert (int8.value, int8.dtype) == (8 * 2 * 256**3, "int8")


@needs_kernels
def test_ceilings_without_a_compiler_say_that_they_may_be_low(measure, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr("genbench.kernels.peaks.build", build.__wrapped__)
    assert ["could not be built" in each.source for each in measure("float32")] == [True, True]


@pytest.mark.parametrize(
    ("quantization", "scheme", "observed", "against"),
    [
        ("int8", "dynamic", {}, "int8"),
        ("int4", "dynamic", {}, "int8"),
        ("int4", "weight-only", {}, "float32"),
        ("bnb-nf4", None, {}, "float32"),
        ("bnb-nf4", None, {"kernel_dtype": "bfloat16"}, "bfloat16"),
        ("bnb-int8", None, {}, None),
        ("fp8", "row-wise", {}, "fp8"),
        ("stored-fp8", None, {}, None),
    ],
)
def test_a_share_of_flops_is_of_the_arithmetic_that_ran(quantization, scheme, observed, against):
    rates = {"float32": 1e11, "bfloat16": 2e11, "int8": 4e11, "fp8": 5e11}
    report = machine(noisy_case(quantization=quantization, quantization_scheme=scheme, observed=observed))
    report.environment.ceilings[1:] = [
        Ceiling(quantity="flops_per_s", value=rate, kind="measured", source=name, dtype=name)
        for name, rate in rates.items()
    ]
    put_in_context(report)
    (case,) = report.cases
    share = case.metrics["flops_utilization"]
    if against:
        assert share.value == pytest.approx(case.metrics["prefill_flops_per_s"].value / rates[against])
    else:
        assert f"the arithmetic of {quantization}" in share.reason
    assert case.metrics["bandwidth_utilization"].value and share_of_dtype(case, case, report.environment) == {}


def test_tf32_is_not_set_against_the_datasheets_float32():
    (case,) = machine(noisy_case(observed={"tf32_matmul": True}), target="cuda", ceilings=("datasheet",)).cases
    assert "none is known for TF32" in case.metrics["flops_utilization"].reason


def test_fp8_is_not_set_against_the_datasheets_bfloat16():
    ran = noisy_case(dtype="bfloat16", quantization="fp8", quantization_scheme="row-wise")
    (case,) = machine(ran, target="cuda", ceilings=("datasheet",)).cases
    assert "none is known for fp8" in case.metrics["flops_utilization"].reason


def test_a_released_share_of_the_dtype_is_shown_as_that_and_enters_no_comparison():
    report = machine(noisy_case(quantization="int8"))
    (case,) = report.cases
    case.variant.quantization_scheme = "dynamic"
    assert share_of_dtype(case, case, report.environment) == {"flops_utilization": case.metrics["flops_utilization"]}
    assert "not the arithmetic that ran" in report_text(report)
    assert "none is known for int8" in compare(report).rankings[0].entries[0].metrics["flops_utilization"].reason


def test_bandwidth_is_measured_well_past_the_caches_or_not_at_all():
    assert ceilings.buffer_bytes(caches=32 * 2**20, available=10**10) == 2**30
    assert ceilings.buffer_bytes(caches=384 * 2**20, available=10**11) == 3 * 2**30
    with pytest.raises(Unsupported, match="well past"):
        ceilings.buffer_bytes(caches=384 * 2**20, available=10**9)


def test_a_cpu_is_measured_for_each_thread_count_and_a_gpu_once_beside_its_datasheet(monkeypatch):
    flags = {"model": "shape:1x1x64", "engine": "eager", "threads": "1,2", "dtype": "float32,bfloat16"}
    cpu = resolve(**flags)
    assert [(job.threads, job.dtypes) for job in cpu.ceiling_jobs] == [(n, ["bfloat16", "float32"]) for n in (1, 2)]
    assert (cpu.environment.ceilings, "no datasheet" in cpu.environment.unknown["datasheet_ceilings"]) == ([], True)
    plug_in(monkeypatch, [FakeCard("GPU-a")])
    gpu = resolve(target="cuda", **flags)
    assert [job.threads for job in gpu.ceiling_jobs] == [None]
    assert {(each.kind, each.dtype): each.value for each in gpu.environment.ceilings}["datasheet", None] == 600e9


def test_a_share_names_its_ceiling_and_one_above_it_is_warned_of():
    usual, cached = machine(
        *(noisy_case(gap, between=0, within=0, rows=rows) for gap, rows in ((0.02, 1), (0.001, 2)))
    ).cases
    share = usual.metrics["bandwidth_utilization"]
    assert (share.value, share.ceiling) == (pytest.approx((1e8 + 1e5) / 0.02 / 2e10), "measured")
    assert usual.metrics["flops_utilization"].value == pytest.approx(1e10 / 0.2 / 2e11)
    assert (usual.warnings, [each.code for each in cached.warnings]) == ([], ["above_ceiling"])
