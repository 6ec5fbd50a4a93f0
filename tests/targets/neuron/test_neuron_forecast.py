"""What is said of Neuron with no torch, against what optimum-neuron and a run do."""

import re

import pytest

from genbench.estimation.forecast import local_forecast
from genbench.models.architecture import COUNTED_FAMILIES
from genbench.models.info import by_artifact
from genbench.targets.neuron.limits import ARCHITECTURES
from genbench.targets.neuron.target import import_toolchain
from support.running import plan, resolve

pytestmark = pytest.mark.neuron


def test_the_architectures_are_optimum_neurons():
    import_toolchain()
    from optimum.neuron.models.auto_model import get_neuron_model_class

    def is_known(family):
        try:
            return bool(get_neuron_model_class(family, "text-generation", "inference"))
        except ValueError:
            return False

    # It has Llama 4 too, but gets that wrong.
    assert set(filter(is_known, COUNTED_FAMILIES)) == {*ARCHITECTURES, "llama4_text"}


@pytest.mark.parametrize(
    "flags",
    [
        {"prompt_tokens": "10,90,100,200", "batch_size": "1,2,max", "engine": "generate,auto,eager"},
        {"inc_length": 10, "max_length": 45, "cores": "1,2,3", "quantize": "none,int8"},
        {"prompt_tokens": "10,90,400", "sequence_length": 256, "dtype": "auto,bfloat16,float32"},
    ],
)
def test_a_forecast_counts_the_cases_and_compiles_of_the_run(flags):
    runnable = resolve(model="shape:2x4x64", **flags).runnable
    said = " ".join(local_forecast(plan(model="shape:2x4x64", **flags)))
    assert "this machine (1 x Inferentia2" in said
    assert int(re.search(r"Measuring (\d+) case", said)[1]) == len(runnable)
    assert int(re.search(r"needs (\d+) compile", said)[1]) == len(by_artifact(e.case_config for e in runnable.values()))
