#!/usr/bin/env python3
"""Time genbench's engines, bare transformers and optimum-benchmark on the same work, and print one table.

All of them stay loaded and take turns, one generation each, so that a host's drift hits them alike. Run nothing else
meanwhile. The first run installs optimum-benchmark into genbench's cache.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import IO, Any, NamedTuple

from peers import install

from genbench.core.statistics import over_repeats
from genbench.targets.host import cpu_name, default_threads, describe_host

BASELINE = "genbench generate float32"
VARIANTS = (
    ("generate", "float32", "none"),
    ("eager", "float32", "none"),
    ("compiled", "float32", "none"),
    ("compiled", "bfloat16", "none"),
    ("compiled", "float32", "int8"),
    ("compiled", "float32", "int4"),
)


class Program(NamedTuple):
    name: str
    python: Path
    # A function of peers/programs.py, and its own arguments.
    runner: str
    arguments: dict[str, str]


def programs_for(peers: list[str]) -> list[Program]:
    here, found = Path(sys.executable), []
    if "optimum-benchmark" in peers:
        found.append(Program("optimum-benchmark float32", install.peers_python(), "optimum_benchmark", {}))
    if "transformers" in peers:
        found.append(Program("transformers float32", here, "bare_transformers", {}))
    for engine, dtype, quantize in VARIANTS:
        name = f"genbench {engine} {dtype if quantize == 'none' else quantize}"
        found.append(Program(name, here, "genbench", {"engine": engine, "dtype": dtype, "quantize": quantize}))
    return found


def run_in_turns(programs: list[Program], work: dict[str, Any], log: IO[str]) -> dict[str, dict[str, Any]]:
    """One repeat, in fresh processes."""
    script, children, results = Path(install.__file__).with_name("programs.py"), {}, {}

    def wait_for(name: str) -> None:
        if not (line := children[name].stdout.readline()):
            sys.exit(f"{name} failed. See {log.name}.")
        results[name] = json.loads(line)

    try:
        for each in programs:
            command = [each.python, script, each.runner, json.dumps([work, each.arguments])]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            children[each.name] = subprocess.Popen(command, text=True, **pipes)
            wait_for(each.name)
        for turn in range(work["rounds"]):
            for name in list(children)[:: -1 if turn % 2 else 1]:
                print(file=children[name].stdin, flush=True)
                wait_for(name)
    finally:
        for child in children.values():
            child.terminate()
            child.wait()
    return results


def table(programs: list[Program], repeats: list[dict[str, dict[str, Any]]], work: dict[str, Any]) -> str:
    def typical(name: str, figure: str) -> float:
        return statistics.geometric_mean(statistics.median(each[name][figure]) for each in repeats)

    def ratio(figure: str, above: str, below: str) -> str:
        pairs = (zip(each[above][figure], each[below][figure], strict=True) for each in repeats)
        found = over_repeats([statistics.median(a / b for a, b in rounds) for rounds in pairs])
        return f"{found.value:.2f}" + (f" [{found.ci95[0]:.2f}-{found.ci95[1]:.2f}]" if found.ci95 else "")

    def own(name: str, figure: str, scale: float) -> str:
        return f"{typical(name, figure) * scale:.0f}" if figure in repeats[0][name] else ""

    titles = "run", "decode tokens/s", "over `generate`", "first token ms", "over `generate`'s"
    rows = [(*titles, "bandwidth used %", "weights MB", "peak MB"), ("---",) * 8]
    rows += [
        (
            name,
            f"{work['batch_size'] / typical(name, 'tpot_s'):.1f}",
            ratio("tpot_s", BASELINE, name) if name != BASELINE else "",
            own(name, "ttft_s", 1e3),
            ratio("ttft_s", name, BASELINE) if name != BASELINE else "",
            own(name, "bandwidth_share", 100),
            own(name, "weights_bytes", 1e-6),
            own(name, "peak_memory_bytes", 1e-6),
        )
        for name, *_ in programs
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    known = ["transformers", "optimum-benchmark"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A Llama: a Hub id or a folder.")
    parser.add_argument("--peers", nargs="*", choices=known, default=known)
    counts = {"prompt-tokens": 128, "new-tokens": 64, "batch-size": 1, "rounds": 5, "repeats": 3}
    for flag, default in (counts | {"threads": default_threads(describe_host())}).items():
        parser.add_argument(f"--{flag}", type=int, default=default, help="(default: %(default)s)")
    work = vars(parser.parse_args())
    peers, name = work.pop("peers"), work.pop("model")
    if min(work.values()) < 1 or work["new_tokens"] < 2:
        parser.error("every count must be at least 1, and --new-tokens at least 2")
    model = install.model_folder(name)
    programs, repeats = programs_for(peers), []
    meter = Program("bandwidth", Path(sys.executable), "bandwidth", {})
    with (install.folder() / "programs.log").open("w") as log:
        for repeat in range(work["repeats"]):
            print(f"Repeat {repeat + 1} of {work['repeats']}", file=sys.stderr)
            repeats.append(results := run_in_turns([*programs, meter], work | {"model": str(model)}, log))
            for each in (each for each in results.values() if "step_bytes" in each):
                pairs = zip(each["tpot_s"], results["bandwidth"]["bytes_per_s"], strict=True)
                each["bandwidth_share"] = [each["step_bytes"] / tpot / ceiling for tpot, ceiling in pairs]
    ceilings = [rate / 1e9 for each in repeats for rate in each["bandwidth"]["bytes_per_s"]]
    print(f"{name} on {cpu_name()}:", ", ".join(f"{flag.replace('_', ' ')} {value}" for flag, value in work.items()))
    print(f"Measured bandwidth: {min(ceilings):.0f} to {max(ceilings):.0f} GB/s\n")
    print(table(programs, repeats, work))
    exact = [each[f"genbench {engine} float32"]["tokens"] for each in repeats for engine in ("generate", "compiled")]
    if any(tokens != exact[0] for tokens in exact):
        sys.exit("compiled gave other tokens than generate in float32.")


if __name__ == "__main__":
    main()
