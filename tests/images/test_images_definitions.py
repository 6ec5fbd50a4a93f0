"""The images' definitions, and the Neuron build's own logic. Needs no engine."""

import importlib.util
import os
import re
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.engine import CHECKOUT

TARGETS = ("cpu", "cuda", "neuron")


def pins(target):
    lines = (CHECKOUT / f"docker/requirements-{target}.txt").read_text().splitlines()
    return dict(re.split("===?", line) for line in lines if line and not line.startswith("#"))


def test_the_cpu_and_cuda_images_differ_only_in_torch_and_what_it_brings():
    cpu, cuda = pins("cpu"), pins("cuda")
    assert {name for name in cpu if cuda.get(name) != cpu[name]} == {"torch"}
    assert all(re.fullmatch(r"nvidia-.*-cu12|cuda-.*|triton", name) for name in cuda.keys() - cpu.keys())


@pytest.mark.parametrize("target", TARGETS)
def test_every_image_has_the_same_entrypoint_mounts_and_labels(target):
    text = (CHECKOUT / f"docker/Dockerfile.{target}").read_text()
    assert text.endswith('ENTRYPOINT ["genbench"]\nCMD ["suite", "quick"]\n')
    assert dict(re.findall(r"\b(GENBENCH_\w+|HF_HOME)=(\S+)", text)) == {
        "GENBENCH_IMAGE": f"genbench:{target}",
        "GENBENCH_REVISION": "${REVISION}",
        "GENBENCH_TARGET": target,
        "GENBENCH_RESULTS": "/results",
        "GENBENCH_CACHE": "/cache",
        "HF_HOME": "/cache/huggingface",
    }
    assert re.findall(r"org\.opencontainers\.image\.(\w+)=", text) == ["title", "description", "revision"]


@pytest.mark.parametrize("target", TARGETS)
def test_every_image_pins_what_genbench_and_its_extras_require(target):
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    needed = [Requirement(each) for each in project["dependencies"]]
    # `pip check` does not look at extras. Only transformers 5 wants kernels.
    of_extra = (Requirement(each) for each in metadata.requires("transformers") if '"serving"' in each)
    names = {canonicalize_name(each.name) for each in (*needed, *of_extra)}
    assert names - pins(target).keys() <= ({"torch", "kernels"} if target == "neuron" else set())


def serving_stages():
    """The instructions of each, by its name. The last has none."""
    text = re.sub(r"(?m)^#.*\n", "", (CHECKOUT / "docker/Dockerfile.serve").read_text())
    return {"".join(re.findall(r"\A\S+ AS (\w+)", stage)): stage for stage in text.split("FROM ")[1:]}


@pytest.mark.parametrize(
    ("target", "base", "torch_from"),
    [
        ("cpu", r"ghcr\.io/ggml-org/llama\.cpp:server-b\d+", "cpu"),
        ("cuda", r"docker\.io/vllm/vllm-openai:v[\d.]+", "cuda"),
        ("neuron", r"public\.ecr\.aws/neuron/pytorch-inference-vllm-neuronx:[\d.]+-neuronx-\S+-sdk2\.28\S+", "cpu"),
    ],
)
def test_a_serving_image_starts_from_a_release_of_its_vendors(target, base, torch_from):
    stage = serving_stages()[target]
    assert re.match(rf"\${{BASE:-{base}}} AS", stage)
    assert re.findall(r"requirements-(\w+)\.txt", stage) == [torch_from]


def test_a_serving_image_leaves_the_servers_stack_alone_and_resets_how_it_starts():
    stages = serving_stages()
    last = stages[""]
    assert set(re.findall(r"(\S*pip) (?:install|check)", "".join(stages.values()))) == {"/opt/genbench/bin/pip"}
    assert "system-site-packages" not in last
    for stage in (last, stages["cuda"], stages["neuron"]):
        assert not re.search(r"PATH=|apt-get", stage)
    assert last.endswith('HEALTHCHECK NONE\nENTRYPOINT ["genbench"]\nCMD ["suite", "serve-quick"]\n')
    assert "LLAMA_ARG_HOST=127.0.0.1" in stages["cpu"] and "VLLM_NO_USAGE_STATS=1" in last
    variables = r"\b(GENBENCH_\w+|HF_HOME)=(\S+)"
    plain = dict(re.findall(variables, (CHECKOUT / "docker/Dockerfile.cpu").read_text()))
    own = {"GENBENCH_IMAGE": "genbench:${TARGET}-serve", "GENBENCH_TARGET": "${TARGET}"}
    assert dict(re.findall(variables, last)) == plain | own


@pytest.mark.parametrize("target", TARGETS)
def test_the_build_script_gives_a_serving_image_its_target_and_its_name(target):
    command = [CHECKOUT / "scripts/build-image", "echo", f"{target}-serve"]
    line = subprocess.run(command, capture_output=True, text=True, env={"PATH": os.environ["PATH"]}).stdout
    assert line.startswith(
        f"build --file docker/Dockerfile.serve --build-arg TARGET={target} --tag genbench:{target}-serve "
    )
    assert "BASE" not in line


def test_the_build_script_names_a_platform_and_takes_no_base_of_another():
    def build(engine):
        environment = {"PATH": os.environ["PATH"], "BUILD_PLATFORM": "linux/arm64"}
        command = [CHECKOUT / "scripts/build-image", engine, "cpu"]
        return subprocess.run(command, capture_output=True, text=True, env=environment)

    assert build("echo").stdout.endswith(" --platform=linux/arm64 .\n")
    refused = build("/absent/local-engine")
    assert refused.returncode == 2 and "set BASE too" in refused.stderr


@pytest.fixture
def stack():
    spec = importlib.util.spec_from_file_location("neuron_stack", CHECKOUT / "docker/neuron_stack.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def install(stack, tmp_path, monkeypatch):
    """Puts a package's metadata first on the path. AWS's packages start at their pins, with a build suffix."""
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])

    def write(name, version, *requires):
        folder = tmp_path / f"{name.replace('-', '_')}-0.dist-info"
        folder.mkdir(exist_ok=True)
        lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requires)]
        (folder / "METADATA").write_text("\n".join(lines))

    for pin in stack.AWS_PINS:
        name, version = pin.replace("*", "12677.0").split("==")
        write(name, f"{version}+abc123")
    return write


def test_a_pin_gives_way_only_to_a_bound_of_the_stack_that_runs(stack, install, capsys):
    install("neuronx-cc", "2.21.33363.0", "Graphs~=2.6", "helper", "web", "arrays<1; extra == 'old'", "arrays<2")
    install("graphs", "2.8")
    install("helper", "1", "solver<=1.12")
    install("web", "1", "sockets<2")  # It is replaced, and its bounds with it.
    install("a-server", "1", "arrays<1")
    fitted = stack.fit("# A comment.\narrays==1.26\ngraphs==3.6\nsockets==2.8\nsolver==1.17\nweb==2\n")
    assert fitted == ["arrays==1.26", "sockets==2.8", "web==2"]
    assert "neuronx-cc needs Graphs~=2.6: keeping 2.8, in place of graphs==3.6" in capsys.readouterr().err


def test_the_check_names_a_wrong_sdk_and_unmet_needs_but_not_an_unused_servers(stack, install):
    install("ours", "1", "torch>=2.8")
    install("a-server", "1", "torch<2")
    assert list(stack.package_faults(["ours"])) == []
    install("torch", "2.9.0")
    install("ours", "1", "never-installed")
    assert list(stack.package_faults(["ours"])) == [
        "the Neuron image needs torch==2.8.0, and finds 2.9.0",
        "ours needs never-installed, and finds none",
    ]


def test_the_neuron_pins_leave_awss_packages_alone(stack):
    assert not pins("neuron").keys() & {pin.partition("==")[0] for pin in stack.AWS_PINS}
