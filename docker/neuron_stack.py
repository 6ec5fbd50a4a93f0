"""Fits genbench's packages to AWS's image while the Neuron image builds. Needs no device.

neuron_stack.py fit REQUIREMENTS    print the pins, less those that AWS's packages rule out
neuron_stack.py check               fail unless the stack is SDK 2.26.1's, is consistent, and imports
"""

import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# optimum-neuron 0.4.5 is written for these, and loads a compiled model only under the compiler that made it.
AWS_PINS = (
    "torch==2.8.0",
    "neuronx-cc==2.21.33363.0",
    "torch-neuronx==2.8.0.2.10.16998",
    "neuronx-distributed==0.15.22404",
    # AWS's Dockerfile leaves its patch release open. Reports and artifacts record the one that is there.
    "libneuronxla==2.2.*",
)
SYSTEM_PINS = {"aws-neuronx-runtime-lib": "2.28.23.0", "aws-neuronx-collectives": "2.28.27.0"}
# A build has no device, so torch_neuronx must be told the platform.
IMPORTS = """
import os
os.environ["NEURON_PLATFORM_TARGET_OVERRIDE"] = "trn1"
import optimum.neuron
import torch_neuronx, neuronx_distributed, neuronxcc
import optimum.neuron.models.inference.auto_models
from optimum.neuron import NeuronModelForCausalLM
from transformers import LlamaForCausalLM
"""


def installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def demands(roots: Iterable[str], skip: Collection[str] = ()) -> Iterator[tuple[str, Requirement]]:
    """Who requires what, from the roots down, but not through the packages in `skip`."""
    waiting, seen = [canonicalize_name(root) for root in roots], set(skip)
    while waiting:
        name = waiting.pop()
        if name not in seen and installed(name):
            seen.add(name)
            for needed in map(Requirement, metadata.requires(name) or ()):
                if needed.marker is None or needed.marker.evaluate({"extra": ""}):
                    yield name, needed
                    waiting.append(canonicalize_name(needed.name))


def fit(requirements: str) -> list[str]:
    """AWS's packages are not on PyPI, so no lock made there can know their bounds."""
    lines = (line.partition("#")[0].strip() for line in requirements.splitlines())
    pins = {canonicalize_name(Requirement(line).name): line for line in lines if line}
    if installed("protobuf"):  # The compiler's generated code needs the release that it came with.
        pins.pop(canonicalize_name("protobuf"), None)
    for name, needed in demands((Requirement(pin).name for pin in AWS_PINS), skip=pins):
        pin = pins.get(canonicalize_name(needed.name))
        if pin and not needed.specifier.contains(pin.partition("==")[2], prereleases=True):
            print(f"{name} needs {needed}: keeping {installed(needed.name)}, in place of {pin}.", file=sys.stderr)
            del pins[canonicalize_name(needed.name)]
    return list(pins.values())


def package_faults(roots: Iterable[str]) -> Iterator[str]:
    """As `pip check`, but only for what genbench loads: AWS's image also holds servers with bounds of their own."""
    pins = [Requirement(pin) for pin in AWS_PINS]
    wanted = [("the Neuron image", pin) for pin in pins] + list(demands([*roots, *(pin.name for pin in pins)]))
    for name, needed in wanted:
        version = installed(needed.name)
        if version is None or not needed.specifier.contains(version, prereleases=True):
            yield f"{name} needs {needed}, and finds {version or 'none'}"


def system_faults() -> Iterator[str]:
    for name, wanted in SYSTEM_PINS.items():
        query = ["dpkg-query", "--show", "--showformat=${Version}", name]
        version = subprocess.run(query, capture_output=True, text=True).stdout
        if version.partition("-")[0] != wanted:
            yield f"the Neuron image needs {name} {wanted}, and finds {version or 'none'}"
    for program in ("neuronx-cc", "g++"):
        if not shutil.which(program):
            yield f"{program} is not on PATH"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        yield "Python's headers are missing"


def check() -> None:
    if faults := [*package_faults(["genbench", "optimum-neuron"]), *system_faults()]:
        sys.exit("\n".join([*faults, "BASE must be AWS's PyTorch 2.8 inference image for Neuron SDK 2.26.1."]))
    if subprocess.run([sys.executable, "-c", IMPORTS]).returncode:
        sys.exit("The Neuron stack does not import: see the error above.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["fit", path]:
            print(*fit(Path(path).read_text()), sep="\n")
        case ["check"]:
            check()
        case _:
            sys.exit(__doc__)
