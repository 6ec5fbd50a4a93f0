"""The arithmetic of scripts/compare_peers.py's table. Running the peers takes an environment of their own."""

from importlib import import_module
from pathlib import Path

import pytest


@pytest.fixture
def cells(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    table = import_module("peers.table")

    def of(rounds, *, finished=True, **sizes):
        tools = {tool: {} for each in rounds for tool in each}
        names = {"model": "maker/model", "work": "decode-8", "format": "int4", "title": "decode"}
        row = table.Row(**names, tokens=8, rounds=rounds, settings=tools, outcomes=tools if finished else {}, **sizes)
        ceilings = {"bandwidth": [5e9, 10e9], "int8": [100e9]}
        samples = table.Samples(cpu="a CPU", threads=2, versions=[], ceilings=ceilings, rows=[row])
        titles, _, line = (each[2:-2].split(" | ") for each in table.report(samples).splitlines() if each[:1] == "|")
        return dict(zip(titles, line, strict=True))

    return of


def test_each_peer_is_judged_by_the_rounds_that_it_shared_with_genbench(cells):
    # The host was four times slower in the second heat, which must not hide the best peer.
    found = cells([{"genbench": 0.1, "openvino": 0.2}] * 2 + [{"genbench": 0.4, "onnxruntime": 0.3}] * 2, flops=1)
    assert (found["genbench"], found["OpenVINO"], found["ONNX Runtime"]) == ("40.0", "40.0", "26.7")
    assert found["over the best peer"] == "0.75 [0.75-0.75] ONNX Runtime"


@pytest.mark.parametrize(("flops", "share"), [(2e9, "50% of bandwidth"), (8e9, "80% of int8")])
def test_the_roofline_is_the_longer_of_the_two_times_at_the_best_ceilings(cells, flops, share):
    assert cells([{"genbench": 0.1}], flops=flops, step_bytes=5e8)["of the ceiling"] == share


def test_an_interrupted_row_is_marked_and_pairs_only_whole_rounds(cells):
    found = cells([{"genbench": 0.1, "llama.cpp": 0.2}, {"llama.cpp": 0.8}], finished=False, flops=1)
    assert (found["work"], found["over the best peer"]) == ("decode (unfinished)", "2.00 llama.cpp")
    assert found["of the ceiling"] == "-"
