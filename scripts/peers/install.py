"""Installing the peers from their makers' packages. Each is done once, into the cache."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import snapshot_download

from genbench.core.base import digest
from genbench.targets.cache import cache_root, writable_folder
from genbench.targets.host import cpu_features

# optimum-benchmark 0.6.0 does not import under transformers 5.
PACKAGES = ("optimum-benchmark==0.6.0", "transformers==4.57.6", "cmake==3.31.6")
RUNTIMES = (
    *("openvino-genai==2026.4.1.0", "optimum-intel==2.4.0", "nncf==3.4.0", "transformers==5.15.1"),
    *("onnxruntime-genai==0.18.0", "onnxruntime==1.32.0", "onnx==1.24.0", "onnx-ir==1.2.0"),
)
# Its source package holds llama.cpp. Ready-made builds may lack this CPU's instructions, and then prove nothing.
LLAMA_VERSION = "0.3.38"
VERSIONS = [f"llama-cpp-python=={LLAMA_VERSION}", *(each for each in RUNTIMES if "-genai" in each)]
AIPERF = "aiperf==0.13.0"
# Variables change nothing outside these processes. OpenVINO's own `opt_in_out --opt_out` would report the opting out.
NO_TELEMETRY = dict.fromkeys(("OPENVINO_TELEMETRY_OPTOUT", "ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"), "1")
_PROGRAMS = ("llama-bench", "llama-batched-bench", "llama-quantize")
_OFF = ("BUILD_SHARED_LIBS", "LLAMA_OPENSSL", "LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_SERVER")


def folder() -> Path:
    return writable_folder(cache_root() / "peers")


def model_folder(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name).resolve()
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*"))


def peers_python() -> Path:
    return _on_top_of_this_environment(PACKAGES)


def runtimes_python() -> Path:
    """optimum-intel asks for torchvision, which no Llama needs, and which fails beside a CPU build of torch."""
    return _on_top_of_this_environment(RUNTIMES, without="torchvision")


def _on_top_of_this_environment(packages: tuple[str, ...], without: str | None = None) -> Path:
    """So that all sides run the same torch."""
    venv = folder() / f"venv-{digest([packages, sys.prefix])[-8:]}"
    if not (venv / "ready").exists():
        run(sys.executable, "-m", "venv", "--clear", venv)
        site = Path(sysconfig.get_path("purelib", "venv", {"base": venv}))
        (site / "beneath.pth").write_text(sysconfig.get_path("purelib"))
        run(venv / "bin/python", "-m", "pip", "install", f"torch=={version('torch')}", *packages)
        if without:
            run(venv / "bin/python", "-m", "pip", "uninstall", "--yes", without)
        (venv / "ready").touch()
    return venv / "bin/python"


def aiperf_program() -> Path:
    """In an environment of its own, since it pins much."""
    venv = folder() / f"venv-{digest([AIPERF, sys.base_prefix])[-8:]}"
    if not (venv / "ready").exists():
        run(sys.executable, "-m", "venv", "--clear", venv)
        run(venv / "bin/python", "-m", "pip", "install", AIPERF)
        (venv / "ready").touch()
    return venv / "bin/aiperf"


def llama_program(name: str) -> Path:
    home = folder() / f"llama-{LLAMA_VERSION}-{digest(sorted(cpu_features()))[-8:]}"
    if not (program := home / "build/bin" / name).exists():
        python, package = peers_python(), "llama-cpp-python"
        shutil.rmtree(home, ignore_errors=True)
        as_source = "--no-deps", "--no-binary", package, f"{package}=={LLAMA_VERSION}"
        run(python, "-m", "pip", "download", *as_source, "-d", home)
        with tarfile.open(next(home.glob("*.tar.gz"))) as archive:
            archive.extractall(home, filter="data")
        cmake, source = python.with_name("cmake"), next(home.glob("*/vendor/llama.cpp"))
        settings = "-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-D{each}=OFF" for each in _OFF)
        run(cmake, "-S", source, "-B", home / "build", *settings)
        run(cmake, "--build", home / "build", "--parallel", len(os.sched_getaffinity(0)), "--target", *_PROGRAMS)
    return program


def run(*command: object) -> None:
    words = list(map(str, command))
    print("Running", " ".join([Path(words[0]).name, *words[1:]]), file=sys.stderr)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(words, env=os.environ | NO_TELEMETRY, text=True, errors="replace", **pipes)
    if done.returncode:
        sys.exit(f"{done.stdout[-3000:]}\nThat command failed. Mend its cause, or leave its peer out with --peers.")
