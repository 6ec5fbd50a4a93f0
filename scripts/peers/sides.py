"""Usage: sides.py TOOL PATH FORMAT THREADS. One tool of compare_peers.py, in a process of its own.

It answers each line of JSON with one. A job starts a piece of work, and each `null` after it asks for one timed turn.
The model stays loaded, unless the next job has other settings. Imports are local, since the tools share no environment.
"""

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Clock = Callable[[], float]
Rows = list[list[int]]


@dataclass
class Job:
    rows: int
    prompt_tokens: int
    # Timed in each turn. A prefill has none.
    steps: int
    # After one to warm up.
    turns: int
    # Of the one generation that all of a decoding job's turns are parts of.
    new_tokens: int
    settings: dict[str, Any]
    # genbench makes them, and the peers get the same.
    prompts: Rows | None = None


class Side:
    def __init__(self, path: str, kind: str, threads: int, settings: dict[str, Any]) -> None:
        self.path, self.kind, self.threads, self.settings = path, kind, threads, settings
        self.load()

    def load(self) -> None:
        pass

    def generate(self, job: Job, new_tokens: int, stamp: Clock) -> list[int]:
        """Greedily, past any EOS. It stamps as it starts and after each step, and gives the first row's tokens."""
        raise NotImplementedError

    def run(self, job: Job) -> dict[str, Any]:
        return {"tokens": self._decode(job) if job.steps else self._prefill(job)}

    def _prefill(self, job: Job) -> list[int]:
        stamps: list[float] = []

        def stamp() -> float:
            stamps.append(time.perf_counter())
            return stamps[-1]

        for turn in range(1 + job.turns):
            stamps.clear()
            tokens = self.generate(job, 1, stamp)
            answer(stamps[1] - stamps[0] if turn else None)
        return tokens[:1]

    def _decode(self, job: Job) -> list[int]:
        """One generation, which stands still between its turns, so that the prompt is paid for once.

        A turn starts with an untimed step, which wakes the threads.
        """
        stamps: list[float] = []

        def stamp() -> float:
            stamps.append(now := time.perf_counter())
            turns, steps = divmod(len(stamps) - 2, 1 + job.steps)
            if turns > 0 and steps == 0:
                answer((now - stamps[-1 - job.steps]) / job.steps if turns > 1 else None)
            return now

        tokens = self.generate(job, job.new_tokens, stamp)
        assert len(tokens) == len(stamps) - 1 == job.new_tokens, "the generation ended early"
        return tokens


class Genbench(Side):
    """A worker's own session, `compiled` engine and timing of an iteration."""

    def load(self) -> None:
        from genbench.runner.worker import Worker

        self._worker = Worker(lambda _: None)

    def run(self, job: Job) -> dict[str, Any]:
        from genbench.plan.sweep import OPTIONS, build_plan
        from genbench.runner.protocol import CaseSetup, Failed, ResolveJob
        from genbench.workloads.text.prompts import build_prompts

        flags = {"model": self.path, "target": "cpu", "engine": "compiled", "threads": self.threads}
        flags |= {"quantize": self.kind, **job.settings} if self.kind.startswith("int") else {"dtype": self.kind}
        flags |= {"batch_size": job.rows, "prompt_tokens": job.prompt_tokens, "new_tokens": job.new_tokens}
        plan = build_plan("peers", [{name: OPTIONS[name].read([str(value)], Path()) for name, value in flags.items()}])
        if isinstance(resolved := self._worker.run(ResolveJob(plan=plan, trust_remote_code=False)), Failed):
            sys.exit(resolved.describe())
        if (case := resolved.cases[0]).id not in resolved.runnable:
            sys.exit(case.reason)
        config = resolved.runnable[case.id].case_config
        setup = CaseSetup(target="cpu", case_config=config, threads=self.threads, engines=["compiled"])
        self._session = self._worker.session(setup)
        with self._session._benchmark(setup, "compiled") as self._benchmark:
            self._benchmark.prepare()
            answer(build_prompts(config).rows)
            found, outcome = super().run(job), self._benchmark.outcome()
        if doubts := [each.message for each in outcome.warnings if each.code == "no_fused_step"]:
            sys.exit(doubts[0])
        if outcome.quality.verdict == "fail":
            sys.exit(outcome.quality.reason)
        tokens = outcome.output_token_ids[0][: job.new_tokens if job.steps else 1]
        return found | {"tokens": tokens, "observed": outcome.observed, "dtype": config.dtype}

    def generate(self, job: Job, new_tokens: int, stamp: Clock) -> list[int]:
        from genbench.runner.session import _time_one

        _time_one(self._benchmark, self._session.target, stamp)
        return self._benchmark.outcome().output_token_ids[0] if job.steps else []


class OpenVino(Side):
    """The pipeline that LLMPipeline wraps by default, which can be stepped. Its other one, SDPA, was never faster."""

    _BLOCK = 32
    # Left to itself, it would grow its cache within timed steps.
    _blocks = 300

    def load(self) -> None:
        import openvino_genai as genai

        scheduler, self._pipeline = genai.SchedulerConfig(), None
        scheduler.enable_prefix_caching = False
        scheduler.num_kv_blocks, scheduler.max_num_seqs = self._blocks, self._blocks
        scheduler.max_num_batched_tokens = self._blocks * self._BLOCK
        properties = self.settings | {"INFERENCE_NUM_THREADS": self.threads, "PERFORMANCE_HINT": "LATENCY"}
        self._pipeline = genai.ContinuousBatchingPipeline(self.path, scheduler, "CPU", properties)

    def run(self, job: Job) -> dict[str, Any]:
        if (blocks := job.rows * ((job.prompt_tokens + job.new_tokens) // self._BLOCK + 2)) > self._blocks:
            self._blocks = blocks
            self.load()
        return super().run(job)

    def generate(self, job: Job, new_tokens: int, stamp: Clock) -> list[int]:
        import numpy as np
        import openvino as ov
        import openvino_genai as genai

        config = genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
        prompts, tokens = [ov.Tensor(np.array([row])) for row in job.prompts], []
        stamp()
        handles = [self._pipeline.add_request(at, prompt, config) for at, prompt in enumerate(prompts)]
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
            assert all(each.can_read() for each in handles), "a step left out some rows"
            (first,), *_ = [each.read().values() for each in handles]
            tokens += first.generated_ids
            stamp()
        return tokens


class OnnxRuntime(Side):
    def load(self) -> None:
        import onnxruntime_genai as og

        os.environ["ORT_GQA_DISABLE_FLASH_ATTENTION"] = str(int(not self.settings["flash_attention"]))
        config = og.Config(self.path)
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": self.threads}}}}))
        self._model = og.Model(config)

    def generate(self, job: Job, new_tokens: int, stamp: Clock) -> list[int]:
        import numpy as np
        import onnxruntime_genai as og

        length, search = job.prompt_tokens + new_tokens, og.GeneratorParams(self._model)
        search.set_search_options(batch_size=job.rows, min_length=length, max_length=length)
        search.set_search_options(do_sample=False, repetition_penalty=1.0)
        if chunk := self.settings["chunk_size"]:
            search.set_search_options(chunk_size=chunk)
        # This allocates the KV cache, which genbench does not time either.
        generator, prompts, tokens = og.Generator(self._model, search), np.array(job.prompts, np.int32), []
        stamp()
        generator.append_tokens(prompts)
        for _ in range(new_tokens):
            generator.generate_next_token()
            tokens.append(int(generator.get_next_tokens()[0]))
            stamp()
        return tokens


class LlamaCpp(Side):
    """Its own programs, on their own clock. They feed random tokens, and choose none."""

    _SHORT_PROMPT = 512

    def run(self, job: Job) -> dict[str, Any]:
        if job.steps and job.prompt_tokens > self._SHORT_PROMPT:
            self._decode_at_depth(job)
        else:
            answer(None)
            for turn in range(job.turns):
                answer(self._batched_bench(job, turn))
        return {}

    def _command(self, program: str, flags: str) -> list[str]:
        chosen = (str(word) for pair in self.settings.items() for word in pair)
        files = Path(os.environ["LLAMA_PROGRAMS"], program), "-m", Path(self.path, "model.gguf")
        return [*map(str, files), "-t", str(self.threads), *chosen, *flags.split()]

    def _batched_bench(self, job: Job, turn: int) -> float:
        """It maps its file in a moment, so each turn has a new process.

        Its first size is the warm-up. It would lose its last lines as it exits, so it is given more to do, and killed.
        """
        if job.steps:
            prompt = job.prompt_tokens + (1 + turn) * (1 + job.steps)
            # The rows get copies of one prompt's cache, which spares the untimed prefills.
            sizes = f"-npp {prompt} -pps --no-kv-unified -ntg 2{f',{job.steps}' * 100}"
        else:
            prompt = job.prompt_tokens
            sizes = f"-ntg 0 -npp {min(prompt, self.settings['-ub'])}{f',{prompt}' * 100}"
        # Its own warm-up needs a context of some size, which it pads to this anyway.
        flags = f"{sizes} -npl {job.rows} -c {job.rows * max(256, prompt + job.steps + 1)} --output-format jsonl"
        with subprocess.Popen(self._command("llama-batched-bench", flags), stdout=subprocess.PIPE, text=True) as bench:
            # With no steps it prints a rate of nan, which is not JSON.
            results = (json.loads(re.sub("-?nan", "null", line)) for line in bench.stdout if line.startswith("{"))
            _, result = next(results), next(results)
            bench.kill()
        return result["t_tg"] / job.steps if job.steps else result["t_pp"]

    def _decode_at_depth(self, job: Job) -> None:
        """llama-bench keeps a prompt's cache from test to test. It is stopped in the second's delay before each."""
        tests = ",".join(map(str, [1, *[job.steps] * job.turns]))
        flags = f"-p 0 -d {job.prompt_tokens} -n {tests} -r 1 --delay 1 -o jsonl"
        with subprocess.Popen(self._command("llama-bench", flags), stdout=subprocess.PIPE, text=True) as bench:
            try:
                for turn in range(1 + job.turns):
                    result = json.loads(bench.stdout.readline())
                    bench.send_signal(signal.SIGSTOP)
                    answer(1 / result["avg_ts"] if turn else None)
                    bench.send_signal(signal.SIGCONT)
            finally:
                bench.kill()


def answer(value: object) -> Any:
    """Sleeps until the next request, and gives it."""
    print(json.dumps(value), file=_channel, flush=True)
    if not (line := sys.stdin.readline()):
        sys.exit()
    return json.loads(line)


def main(tool: str, path: str, kind: str, threads: str) -> None:
    sides = {"genbench": Genbench, "llama.cpp": LlamaCpp, "openvino": OpenVino, "onnxruntime": OnnxRuntime}
    side, request = None, answer(None)
    while True:
        job = Job(**request)
        if side is None or side.settings != job.settings:
            side = None  # Memory may not hold both.
            side = sides[tool](path, kind, int(threads), job.settings)
        request = answer(side.run(job))


if __name__ == "__main__":
    # Libraries print too, so the real standard output is kept for the answers.
    _channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    main(*sys.argv[1:])
