"""`genbench estimate` and `genbench.estimate`."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

import genbench
from genbench.cli.main import main
from genbench.core.errors import BadInput
from genbench.core.report import Ceiling
from genbench.report.codec import dump_report
from genbench.targets import AWS_INSTANCES
from support.architectures import DEEPSEEK_V3, LLAMA_2_7B, MISTRAL, MIXTRAL, TINY, save_config
from support.reports import machine, noisy_case
from support.running import assert_refused, strict_json
from support.running import genbench as command

LLAMA_8B, LLAMA_70B = "shape:llama-3.1-8b", "shape:llama-3.3-70b"
CHAT = {"prompt_tokens": 1024, "new_tokens": 256}
KEYS = [
    *("instance_type", "quantization", "devices", "fits", "weights_bytes", "kv_bytes_per_token", "max_batch_size"),
    *("min_ttft_s", "min_tpot_s", "min_usd_per_million_tokens", "ruled_out"),
]
# Of Llama-3.1-8B in 16 bits: all its weights, those that a step reads, and a token's keys and values.
WEIGHTS, READ, TOKEN = 2 * 8_030_261_248, 2 * (8_030_261_248 - 128_256 * 4096), 2 * 32 * 2 * 1024


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine.sock")


def invoke(line):
    return CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)


def rows(model=LLAMA_8B, **options):
    return {row["instance_type"]: row for row in genbench.estimate(model, **CHAT | options)["estimates"]}


def test_the_command_and_the_function_give_a_row_for_each_instance_and_quantization():
    flags = "--prompt-tokens 1024 --new-tokens 256 --max-ttft 1s --max-tpot 40ms --quantize none,int4"
    printed = strict_json(invoke(f"estimate --model {LLAMA_8B} {flags} --json").stdout)
    assert printed == genbench.estimate(LLAMA_8B, **CHAT, max_ttft=1, max_tpot="40ms", quantize=["none", "int4"])
    assert all(list(row) == KEYS for row in printed["estimates"])
    found = [(row["quantization"], row["instance_type"]) for row in printed["estimates"]]
    assert found == [(kind, name) for kind in ("none", "int4") for name in AWS_INSTANCES]


def test_an_a10g_by_hand():
    row = rows()["g5.xlarge"]
    assert (row["fits"], row["devices"], row["weights_bytes"], row["kv_bytes_per_token"]) == (True, 1, WEIGHTS, TOKEN)
    assert row["max_batch_size"] == (22_888 * 2**20 - WEIGHTS) // (1280 * TOKEN)
    assert row["min_tpot_s"] == pytest.approx((READ + 1152 * TOKEN) / 600e9, rel=1e-5)
    body, head, pair = 32 * (2 * 4096 * 5120 + 3 * 4096 * 14_336), 128_256 * 4096, 32 * 4 * 4096
    prefill = 2 * (1024 * body + head) + pair * 1024 * 1025 / 2
    assert row["min_ttft_s"] == pytest.approx(prefill / 70e12)
    request_s = (prefill + 255 * (2 * (body + head) + pair * 1152)) / 70e12
    assert row["min_usd_per_million_tokens"] == pytest.approx(1.006 / 3600 * request_s / 256 * 1e6)


def test_a_limit_on_tpot_limits_the_batch_and_so_the_cost():
    free, tight = (rows(max_tpot=limit)["g5.xlarge"]["min_usd_per_million_tokens"] for limit in (None, 0.027))
    batch = (0.027 * 600e9 - READ) / (1152 * TOKEN)
    assert free < tight == pytest.approx(1.006 / 3600 * 0.027 / batch * 255 / 256 * 1e6, rel=1e-3)


def test_a_machine_is_ruled_out_only_if_all_its_devices_miss():
    found = rows(max_ttft=1, max_tpot=0.04)
    assert "each later token takes at least 50.5 ms (limit 40)" in found["g6.xlarge"]["ruled_out"]
    assert found["g6.xlarge"]["fits"] and found["g6.xlarge"]["min_usd_per_million_tokens"] is None
    assert "the first token takes at least" in found["c7a.4xlarge"]["ruled_out"]
    four = found["g6.12xlarge"]
    assert (four["ruled_out"], four["devices"]) == (None, 1)
    assert four["min_tpot_s"] == pytest.approx(found["g6.xlarge"]["min_tpot_s"] / 4)


def test_a_bound_is_the_best_over_every_number_of_devices():
    best = rows(max_tpot=0.04)["g6.48xlarge"]
    pinned = [rows(max_tpot=0.04, tensor_parallel=count)["g6.48xlarge"] for count in (2, 4, 8)]
    for key in KEYS[7:10]:
        assert best[key] == min(row[key] for row in pinned)
    assert [row["devices"] for row in pinned] == [2, 4, 8]
    assert "--tensor-parallel of 1, 2, 4, 8" in rows(tensor_parallel=3)["g6.48xlarge"]["ruled_out"]


def test_a_large_model_takes_the_fewest_devices_that_hold_it():
    found = rows(LLAMA_70B)
    names = ("g5.48xlarge", "g6e.12xlarge", "p5.48xlarge", "p5en.48xlarge", "inf2.24xlarge", "g5.12xlarge")
    assert [found[name]["devices"] for name in names] == [8, 4, 2, 1, None, None]
    small = found["g5.xlarge"]
    assert (small["fits"], small["max_batch_size"], small["min_tpot_s"]) == (False, 0, None)
    assert "141.53 GB" in small["ruled_out"] and "24.00 GB" in small["ruled_out"]
    # Its 8 KV heads do not split over 12 cores.
    assert "at most 4 of the 6 devices" in found["inf2.24xlarge"]["ruled_out"]
    assert rows(LLAMA_70B, quantize="int4")["g6e.xlarge"]["devices"] == 1


def test_what_a_machine_cannot_run_is_ruled_out_with_the_reason(tmp_path):
    fp8 = rows(quantize="fp8")
    assert "Ada" in fp8["g5.xlarge"]["ruled_out"] and "Ada" in fp8["c7i.4xlarge"]["ruled_out"]
    assert "no quantized" in fp8["inf2.xlarge"]["ruled_out"] and fp8["g6.xlarge"]["ruled_out"] is None
    assert "bfloat16" in rows(quantize="fp8", dtype="float16")["g6.xlarge"]["ruled_out"]
    (alone,) = genbench.estimate(save_config(tmp_path / "alone", MISTRAL), instance_type="inf2.xlarge")["shortlist"]
    assert alone["command"] is None and "no mistral architecture" in alone["cautions"][0]
    served = genbench.estimate(
        save_config(tmp_path / "whole", MISTRAL, with_weights=True), instance_type="inf2.8xlarge"
    )
    assert "Only a server" in served["shortlist"][0]["cautions"][0]


def test_quantized_weights_may_use_the_faster_arithmetic():
    plain, int8, nf4 = (rows(quantize=kind) for kind in ("none", "int8", "bnb-nf4"))
    for name in ("g6.xlarge", "c7i.4xlarge"):
        assert int8[name]["min_ttft_s"] == pytest.approx(plain[name]["min_ttft_s"] / 2)
        assert nf4[name]["min_ttft_s"] == pytest.approx(plain[name]["min_ttft_s"])


def test_a_window_bounds_the_cache_and_experts_bound_the_read(tmp_path):
    window = save_config(tmp_path / "window", MISTRAL)
    short, long = (rows(window, prompt_tokens=count)["g6e.xlarge"] for count in (8000, 30_000))
    assert (short["max_batch_size"], short["min_tpot_s"]) == (long["max_batch_size"], long["min_tpot_s"])
    routed = rows(save_config(tmp_path / "routed", MIXTRAL, with_weights=True), tensor_parallel=2)["p4de.24xlarge"]
    assert routed["min_tpot_s"] == pytest.approx((2 * 12_748_853_248 + 1152 * TOKEN) / (2 * 2039e9), rel=1e-5)
    latent = rows(save_config(tmp_path / "latent", DEEPSEEK_V3, with_weights=True))
    assert [name for name, row in latent.items() if row["fits"]] == ["p6-b200.48xlarge"]


def test_one_new_token_has_no_tpot_to_miss():
    row = rows(new_tokens=1, max_tpot=1e-6)["g5.xlarge"]
    assert (row["min_tpot_s"], row["ruled_out"]) == (None, None) and row["min_usd_per_million_tokens"] > 0


def test_the_shortlist_is_by_cost_and_has_each_target():
    found = genbench.estimate(LLAMA_8B, **CHAT)
    costs = [each["min_usd_per_million_tokens"] for each in found["shortlist"]]
    assert costs == sorted(costs)
    assert costs[0] <= 1.25 * min(
        row["min_usd_per_million_tokens"] for row in found["estimates"] if not row["ruled_out"]
    )
    assert {AWS_INSTANCES[each["instance_type"]].target for each in found["shortlist"]} == {"cpu", "cuda", "neuron"}


def shortlisted(model=LLAMA_8B, **options):
    return genbench.estimate(model, **CHAT | options)["shortlist"]


def flag(entry, name):
    words = shlex.split(entry["command"])
    return words[words.index(name) + 1]


@pytest.mark.parametrize("quantize", ["none", "fp8", "bnb-int8"])
def test_fit_and_bounds_are_a_servers_with_or_without_weights(tmp_path, quantize):
    alone, whole = (save_config(tmp_path / str(has), MIXTRAL, with_weights=has) for has in (False, True))
    found = rows(alone, quantize=quantize)
    assert found == rows(whole, quantize=quantize) and found["p5.48xlarge"]["ruled_out"] is None
    (entry,) = shortlisted(alone, quantize=quantize, instance_type="p5.48xlarge")
    assert entry["command"] is None and "a folder that has the weights" in entry["cautions"][-1]
    assert ("--quantize but none and fp8" in entry["cautions"][-1]) == (quantize == "bnb-int8")
    text = invoke(f"estimate --model {alone} --quantize {quantize} --instance-type p5.48xlarge").stdout
    assert "cannot measure this" in text and "genbench compare" not in text


def test_a_servers_fp8_takes_the_experts(tmp_path):
    whole = save_config(tmp_path / "whole", MIXTRAL, with_weights=True)
    plain, fp8 = (rows(whole, quantize=kind)["p5.48xlarge"] for kind in ("none", "fp8"))
    assert (plain["devices"], fp8["devices"]) == (2, 1)
    for key in ("weights_bytes", "min_tpot_s"):
        assert fp8[key] == pytest.approx(plain[key] / 2, rel=0.03)
    assert " serve " in shortlisted(whole, quantize="fp8", instance_type="p5.48xlarge")[0]["command"]


def test_a_text_line_climbs_a_ladder_of_batches():
    (gpu,), (chip,) = (shortlisted(instance_type=name) for name in ("g6e.xlarge", "inf2.8xlarge"))
    assert (flag(gpu, "--batch-size"), flag(chip, "--batch-size")) == ("1,4,8,16,32,64,128", "1,16,64")


def test_only_whole_copies_count():
    four_of_six, eight_of_twelve = (
        shortlisted(cores=8, instance_type=name)[0] for name in ("inf2.24xlarge", "inf2.48xlarge")
    )
    assert eight_of_twelve["max_tokens_per_s"] == pytest.approx(3 * four_of_six["max_tokens_per_s"])
    cost = 6.49063 / 3600 / four_of_six["max_tokens_per_s"] * 1e6
    assert four_of_six["min_usd_per_million_tokens"] == pytest.approx(cost)


def test_the_shortlist_ends_with_the_comparison_and_names_a_limit_that_serve_adds(cached_model):
    line = f"estimate --model {cached_model} --prompt-tokens 1024 --max-tpot 80ms"
    assert invoke(line).stdout.split("\n")[-2].strip() == "genbench compare results/*.json --max-tpot 80ms"
    found = genbench.estimate(cached_model, **CHAT, max_tpot=0.08, instance_type="c7a.4xlarge")
    assert any("serve's own --max-ttft 2000ms," in note for note in found["notes"])
    assert "miss serve's own limit: the first token" in found["shortlist"][0]["cautions"][0]
    both = genbench.estimate(cached_model, max_ttft=1, max_tpot=0.08)
    assert both["compare"].endswith("--max-ttft 1000ms --max-tpot 80ms") and "serve's own" not in str(both)


def test_a_host_too_small_to_compile_is_measured_on_its_sibling():
    entry = shortlisted(max_ttft=1, max_tpot=0.04)[0]
    assert (entry["instance_type"], flag(entry, "--instance-type")) == ("inf2.xlarge", "inf2.8xlarge")
    (caution,) = entry["cautions"]
    forecast = invoke(f"kube render quick --model {LLAMA_8B} --instance-type inf2.xlarge").stderr
    assert re.findall(r"[\d.]+ GB", caution) == ["32.12 GB", "12.88 GB"] and "REPORT=0.7582" in caution
    assert "the run has 12.88 GB" in " ".join(forecast.split())


def test_with_no_sibling_of_its_size_it_is_compiled_elsewhere():
    (entry,) = shortlisted(instance_type="trn1.2xlarge")
    assert flag(entry, "--instance-type") == "trn1.2xlarge" and "--cache-claim" in entry["cautions"][0]
    _, name, *words = shlex.split(entry["cautions"][0].split("`")[1])
    assert name == "neuron-compile" and words == shlex.split(entry["command"])[3:]
    assert main.get_command(None, name).make_context(name, words).params["instance_type"] == "trn1.2xlarge"


def test_a_small_gain_on_paper_buys_no_more_shards_and_no_dearer_machine(tmp_path):
    limits = {"max_ttft": 1, "max_tpot": 0.04}
    assert max(entry["usd_per_hour"] for entry in shortlisted(**limits)) < 10
    (wide,) = shortlisted(LLAMA_70B, instance_type="p5en.48xlarge", **limits)
    key = "min_usd_per_million_tokens"
    costs = {count: rows(LLAMA_70B, tensor_parallel=count, **limits)["p5en.48xlarge"][key] for count in (2, 4, 8)}
    assert wide[key] == min(costs.values())
    assert wide["devices"] == min(count for count, cost in costs.items() if cost <= 1.25 * wide[key]) < 8
    # SmolLM2-135M's heads, which split over 1 or 12 cores.
    heads = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536}
    small = shortlisted(save_config(tmp_path / "small", LLAMA_2_7B | heads), target="neuron")[0]
    assert (small["instance_type"], flag(small, "--cores")) == ("inf2.xlarge", "1")


@pytest.fixture
def cached_model(tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--owner--model"
    save_config(repository / "snapshots" / ("a" * 40), LLAMA_2_7B)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return "owner/model"


def commands_in(text):
    return [
        line.strip()
        for line in text.replace("\\\n", "").splitlines()
        if line.strip().startswith(("genbench kube", "genbench docker"))
    ]


@pytest.mark.parametrize(
    ("model", "kinds"),
    [*((model, "none,int4,fp8") for model in (LLAMA_8B, LLAMA_70B, "owner/model")), ("owner/model", "none,fp8")],
)
def test_each_line_of_the_shortlist_plans_a_run_of_its_row(model, kinds, cached_model):
    flags = f"--model {model} --prompt-tokens 1024 --new-tokens 256 --max-ttft 3 --max-tpot 80ms --quantize {kinds}"
    shortlist = json.loads(invoke(f"estimate {flags} --json").stdout)["shortlist"]
    lines = commands_in(invoke(f"estimate {flags}").stdout)
    assert len(lines) > 5 and list(map(shlex.split, lines)) == [shlex.split(each["command"]) for each in shortlist]
    for entry in shortlist:
        done = invoke(entry["command"].replace("genbench kube run", "kube render"))
        assert done.exit_code == 0 and "fit in every case" in done.stderr, done.stderr
        assert ("too small" in done.stderr) == ("neuron-compile" in str(entry["cautions"]))
        pod = yaml.safe_load(done.stdout)["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        node = pod["nodeSelector"]["node.kubernetes.io/instance-type"]
        assert node == entry["instance_type"] or f"this line is for {node}" in entry["cautions"][-1]
        assert int(container["resources"]["limits"].get("nvidia.com/gpu", entry["devices"])) == entry["devices"]
        cases = plan_of(container["args"]).cases
        is_served = "int4" not in kinds
        assert {case.work.workload for case in cases} == {"serve" if is_served else "text"}
        assert [case.work.batch_size > 1 for case in cases] == [False, *[True] * (len(cases) - 1)]
        for work, variant in ((case.work, case.variant) for case in cases):
            assert (work.model.name, work.prompt_tokens, work.new_tokens) == (model, 1024, 256)
            assert (variant.quantization or "none", variant.engine) == (entry["quantization"], "auto")
            assert (variant.tensor_parallel or -(-(variant.cores or 1) // 2)) == entry["devices"]
            assert not is_served or (work.rate, work.max_ttft_s, work.max_tpot_s) == ("max", 3, 0.08)


def plan_of(arguments):
    plans = []
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("genbench.cli.main._run", lambda plan, *_: plans.append(plan))
        done = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return plans[0]


@pytest.mark.parametrize("with_weights", [True, False])
def test_a_folder_is_mounted_into_a_container(tmp_path, with_weights):
    folder = save_config(tmp_path / "my model", LLAMA_2_7B, with_weights=with_weights)
    named = folder if with_weights else folder / "config.json"
    (entry,) = genbench.estimate(named, instance_type="c7i.4xlarge", max_tpot=0.1)["shortlist"]
    done = invoke(entry["command"].replace("genbench docker run", "docker run --dry-run"))
    words = shlex.split(done.stdout)
    assert done.exit_code == 0 and any(str(folder) in word and "/model" in word for word in words)
    inside = words[words.index("genbench:cpu-serve" if with_weights else "genbench:cpu") + 1 :]
    work = plan_of([str(folder) if word == "/model" else word for word in inside]).cases[0].work
    assert (work.workload, work.model.random_weights) == (("serve", False) if with_weights else ("text", True))


def test_a_model_that_a_job_would_have_no_room_for_takes_the_whole_machine():
    (entry,) = genbench.estimate("shape:qwen2.5-7b", instance_type="c7i.2xlarge")["shortlist"]
    assert entry["command"].startswith("genbench docker run") and "fill 99%" in entry["cautions"][0]


@pytest.mark.parametrize("model", [LLAMA_8B, LLAMA_70B, "shape:2x2x64", "shape:1024x128x131072"])
def test_the_text_says_what_it_is_and_fits_100_columns(model):
    text = invoke(f"estimate --model {model} --max-tpot 40ms --quantize none,bnb-nf4,fp8").stdout
    assert max(map(len, text.splitlines())) <= 100 and "bounds, not measurements" in text
    assert all(text.count(name) >= 3 for name in AWS_INSTANCES)
    assert ("Every machine is ruled out" in text) == ("1024x" in model)


def test_an_estimate_never_enters_compare(tmp_path):
    (tmp_path / "bounds.json").write_text(invoke(f"estimate --model {LLAMA_8B} --json").stdout)
    with pytest.raises(BadInput, match=r"bounds\.json"):
        genbench.compare("bounds.json")


def test_it_imports_no_torch():
    script = (
        "import sys; from genbench.cli.main import main;"
        "main(['estimate', '--model', 'shape:llama-3.1-8b'], standalone_mode=False);"
        "import genbench; genbench.estimate('shape:llama-3.1-8b');"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def saved(name, report):
    with open(name, "w") as file:  # noqa: PTH123
        file.write(dump_report(report))
    return name


def test_reports_add_their_machines_with_their_measured_ceilings():
    saved("desk.json", machine(noisy_case(), price=0.1))
    saved(
        "rack.json",
        machine(noisy_case(), target="cuda", ceilings=("measured", "datasheet"), details={"visible_gpus": 2}),
    )
    line = "estimate --model shape:llama-3.2-1b --instance-type g5.xlarge --from desk.json rack.json"
    found = json.loads(invoke(f"{line} --json").stdout)
    listed, desk, rack = found["estimates"]
    assert [row["instance_type"] for row in found["estimates"]] == ["g5.xlarge", "desk.json", "rack.json"]
    # The CPU has no bfloat16, and the cards measured 400 GB/s where their datasheet says 600.
    assert desk["weights_bytes"] == 2 * listed["weights_bytes"]
    assert desk["min_tpot_s"] == pytest.approx(2 * listed["min_tpot_s"] * 600e9 / 2e10)
    assert rack["min_tpot_s"] == pytest.approx(listed["min_tpot_s"] * 600e9 / (2 * 400e9))
    assert desk["min_usd_per_million_tokens"] > 0 and rack["min_usd_per_million_tokens"] is None
    assert any("rack.json has no price" in note for note in found["notes"])
    assert [each["command"].split()[1] for each in found["shortlist"]] == ["kube", "docker", "docker"]
    priced = json.loads(invoke(f"{line} --price-per-hour rack=2 --json").stdout)
    assert priced["estimates"][2]["min_usd_per_million_tokens"] > 0
    options = {"instance_type": "g5.xlarge", "reports": ["desk.json", "rack.json"], "price_per_hour": [None, 2]}
    assert priced == genbench.estimate("shape:llama-3.2-1b", **options)
    assert max(map(len, invoke(line).stdout.splitlines())) <= 100


def test_a_rate_that_a_report_lacks_gives_no_cost():
    found = genbench.estimate("shape:llama-3.2-1b", reports=machine(noisy_case(), price=1), quantize="int8")
    assert found["estimates"][-1]["min_usd_per_million_tokens"] is None and found["estimates"][-1]["min_tpot_s"] > 0
    assert "No peak rate for int8 is known for report 1" in found["notes"][-1]
    assert "ran it" not in found["notes"][-1]


def test_ceilings_of_some_cores_hold_for_that_many_threads():
    report = Path(__file__).parents[1] / "contract/reports/text-one-thread.json"
    found = genbench.estimate("shape:llama-3.2-1b", reports=report, instance_type="g5.xlarge")
    assert any("measured on 1 of its 2 cores" in note for note in found["notes"])
    listed, own = found["shortlist"]
    assert flag(own, "--threads") == "1" and "--threads" not in listed["command"]


@pytest.mark.parametrize(("step_bytes", "bytes_per_s"), [(10**9, 5e10), (10**8, 2e9)])
def test_a_case_above_the_ceiling_raises_it_unless_a_cache_may_have_served_it(step_bytes, bytes_per_s):
    from genbench.report.metrics import compute_metrics

    case = noisy_case(gap=0.02, between=0, within=0)
    case.observed |= {"step_weight_bytes": step_bytes, "step_kv_bytes": 0}
    case.metrics = compute_metrics(case)
    report = machine(case)
    report.environment.ceilings = [Ceiling(quantity="bytes_per_s", value=2e9, kind="measured", source="a busy host")]
    row = genbench.estimate("shape:llama-3.2-1b", reports=report)["estimates"][-1]
    assert row["min_tpot_s"] == pytest.approx(row["weights_bytes"] / bytes_per_s, rel=0.01)


def test_a_neuron_report_takes_its_chips_datasheet():
    found = rows(reports=machine(noisy_case(cores=2), target="neuron", ceilings=("datasheet",)))
    assert found["report 1"]["min_tpot_s"] == found["inf2.xlarge"]["min_tpot_s"]


def test_a_report_with_no_machine_or_no_ceilings_is_refused_by_name():
    endpoint = machine(noisy_case())
    endpoint.environment = endpoint.environment.model_copy(update={"target": "endpoint", "host": None, "devices": []})
    for name, report, why in (("api.json", endpoint, "endpoint"), ("bare.json", machine(ceilings=()), "no measured")):
        done = invoke(f"estimate --model {LLAMA_8B} --from {saved(name, report)}")
        assert done.exit_code == 2 and name in done.stderr and why in done.stderr


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("", "no model was named"),
        (LLAMA_8B, "Put --model before"),
        (f"--model {LLAMA_8B} --model {LLAMA_70B}", "takes one"),
        ("--model shape:nothing", "shape:llama-3.1-8b"),
        (f"--model {LLAMA_8B} --prompt-tokens 200000", "context length of 131072"),
        (f"--model {LLAMA_8B} --new-tokens 0", "--new-tokens"),
        (f"--model {LLAMA_8B} --max-tpot soon", "--max-tpot"),
        (f"--model {LLAMA_8B} --quantize int3", "--quantize"),
        (f"--model {LLAMA_8B} --instance-type g5.large", "g5.xlarge"),
        (f"--model {LLAMA_8B} --instance-type g5 --target cpu", "leaves out"),
        (f"--model {LLAMA_8B} --from missing.json", "missing.json"),
        (f"--model {LLAMA_8B} --price-per-hour 1", "number of prices"),
    ],
)
def test_bad_input_is_refused(flags, phrase):
    done = invoke(f"estimate {flags}")
    assert (done.exit_code, done.stdout) == (2, "") and phrase in done.stderr


def test_the_function_names_its_own_arguments():
    with pytest.raises(BadInput, match="Lower prompt_tokens or new_tokens"):
        genbench.estimate(LLAMA_8B, prompt_tokens=200_000)
    with pytest.raises(BadInput, match="Did you mean max_tpot"):
        genbench.estimate(LLAMA_8B, max_tpt=1)


def test_an_architecture_that_it_cannot_count_is_refused_by_name(tmp_path):
    folder = save_config(tmp_path / "hybrid", TINY["llama"] | {"model_type": "jamba"})
    assert_refused(command(f"estimate --model {folder}", cold=True), "hybrid", "jamba", "genbench text")
