"""The format of optimum-neuron's old benchmark script: one file for each model and way of running it."""

import json
from collections.abc import Iterator

from genbench.report.metrics import measured
from genbench.report.schema import Case, Report
from genbench.spec.base import grouped


def documents(report: Report) -> Iterator[str]:
    """The format has no place for a status, so only `ok` text cases go in."""

    def setup(case: Case) -> tuple[object, ...]:
        return case.work.model, case.variant.model_dump_json(), json.dumps(case.observed.get("neuron_config"))

    for cases in grouped(
        (case for case in report.cases if case.status == "ok" and case.work.workload == "text"), setup
    ):
        document = {
            "neuron_config": cases[0].observed.get("neuron_config"),
            "results": list(map(_result, cases)),
            # Beyond the old format, which leaves these to the file's name.
            "model": cases[0].model.name,
            "variant": cases[0].variant.model_dump(),
        }
        yield json.dumps(document, indent=4) + "\n"


def _result(case: Case) -> dict[str, object]:
    first, gap, rate = (measured(case, name) for name in ("ttft_s", "tpot_s", "output_tokens_per_s"))
    assert first and rate and case.work.workload == "text"
    new = case.work.new_tokens
    return {
        "input_length": case.work.prompt_tokens,
        "batch_size": case.work.batch_size,
        "encoding_time": first.value,
        "new_tokens": new,
        # That script divides the time after the first token by all N, where tpot_s takes N - 1.
        "latency": 1000 * gap.value * (new - 1) / new if gap else 0.0,
        "throughput": rate.value,
    }
