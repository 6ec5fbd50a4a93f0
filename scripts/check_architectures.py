#!/usr/bin/env python3
"""Run a tiny checkpoint of every causal and multimodal architecture that transformers knows, and check its numbers.

Each goes through the real supervisor, engines and output check. Its tokens and counts are then held to the model that
the checkpoint was saved from. It exits 1 unless each is `ok`, or `unsupported` with a reason.
"""

import argparse
import gc
import json
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

sys.path.append(str(Path(__file__).parent.parent / "tests"))

import families_page
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import genbench
from genbench.core.case import Case
from genbench.core.errors import BadInput, summarize
from genbench.core.observed import WarningCode
from support.in_process import use_workers_in_process
from support.models import inspected
from support.shrunk import CAUSAL, WRAPPERS, save_shrunk, shrunk_config
from support.tiny import make_tokenizer

PROMPT_TOKENS, NEW_TOKENS = 12, 8
LIMIT_S = 600
# In float32 a right token's logit is the largest, but for the order of additions.
MOST_REGRET_NATS = 1e-3
COUNT_TOLERANCE = 0.03
# By its name, then its class.
INNER_TOWER = re.compile(r"(vqmodel|image_encoder|visual_projection|embed_tokens_extend) |MllamaCross")
FINE = ("ok", "unsupported")
# Of a refusal that is about the architecture, and not about this checkpoint.
REMEDIES = ("Name a causal language model.", "Use `genbench audio`.")


class Result(NamedTuple):
    name: str
    # Or `unshrunk`, which is this script's fault, `wrong`, or a case's own status.
    status: str
    reason: str = ""
    architecture: str = ""
    # By engine: why it did not run.
    refusals: dict[str, str] = {}
    uncounted: str = ""
    decode_kernel: str = ""


class WeightsRead(TorchDispatchMode):
    """The bytes of parameters that operators are handed. Of a table, they are the entries that were looked up."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._storages = {each.untyped_storage().data_ptr() for each in model.parameters()}
        self._chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
        self.parts: dict[object, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        looks_up = func.overloadpacket in (torch.ops.aten.embedding, torch.ops.aten.index, torch.ops.aten.index_select)
        for each in () if func.is_view else args:
            if isinstance(each, torch.Tensor) and each.untyped_storage().data_ptr() in self._storages:
                # Llama 4 multiplies by every expert, and the work needs only the chosen ones.
                needed = each[: self._chosen] if func is torch.ops.aten.bmm.default else each
                self.parts[each.data_ptr(), looks_up] = output.nbytes if looks_up else needed.nbytes
        return output


def logits_of(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits


def head_of(model: Any) -> Any:
    return model.get_output_embeddings() or model.get_decoder().get_output_embeddings()


def text_parameters(model: Any) -> int:
    """All but those that only an image or a sound would reach."""
    parts = [model.get_decoder(), head_of(model)] if hasattr(model.config, "text_config") else [model]
    towers = (part for name, part in model.named_modules() if INNER_TOWER.search(f"{name} {type(part).__name__}"))
    idle = {each for tower in towers for each in tower.parameters()}
    return sum(each.numel() for each in {each for part in parts for each in part.parameters()} - idle)


def prefill_flops(model: Any, row: torch.Tensor) -> tuple[int, int]:
    """The least and the most: without batched products, and with them, which attend to masked positions too."""
    with FlopCounterMode(display=False) as counter:
        logits_of(model, row)
    counts = counter.get_flop_counts()["Global"]
    most = sum(counts.values()) - 2 * (row.shape[1] - 1) * head_of(model).weight.numel()
    return most - counts.get(torch.ops.aten.bmm, 0) - counts.get(torch.ops.aten.baddbmm, 0), most


def faults(case: Case, model: Any) -> Iterator[str]:
    """Of a case that is `ok`."""
    prompts, outputs = torch.tensor(case.prompt_token_ids), torch.tensor(case.output_token_ids)
    parameters, observed = text_parameters(model), case.observations
    if case.quality.verdict != "pass":
        yield f"its output is {case.quality.verdict}: {case.quality.reason}"
    yield from (each.message for each in case.warnings if each.code == WarningCode.UNUSED_TENSORS)
    if case.model.parameters != parameters:
        yield f"it counts {case.model.parameters} parameters, not {parameters}"
    if case.variant.is_quantized or case.model.random_weights:
        return
    logits = logits_of(model, torch.cat([prompts, outputs[:, :-1]], 1))[:, -NEW_TOKENS:]
    if (regret := float((logits.amax(-1) - logits.gather(-1, outputs[..., None])[..., 0]).max())) > MOST_REGRET_NATS:
        yield f"a token has a regret of {regret:.2g} nats under the saved model"
    if observed.prefill_flops:
        least, most = (len(prompts) * each for each in prefill_flops(model, prompts[:1]))
        if not least * (1 - COUNT_TOLERANCE) <= observed.prefill_flops <= most * (1 + COUNT_TOLERANCE):
            yield f"it counts {observed.prefill_flops} FLOPs of prefill, not {least} to {most}"
    if observed.step_weight_bytes and len(prompts) == 1:
        with WeightsRead(model) as read:
            logits_of(model, prompts[:, -1:])
        if abs(observed.step_weight_bytes / (touched := sum(read.parts.values())) - 1) > COUNT_TOLERANCE:
            yield f"it counts {observed.step_weight_bytes} bytes of weights a step, not {touched}"


def check(name: str, folder: Path, flags: dict[str, Any]) -> Result:
    model, unshrunk = None, ""
    (folder / "config.json").write_text(json.dumps({"model_type": name}))
    try:
        (config := shrunk_config(name)).save_pretrained(folder)
        logits_of(candidate := save_shrunk(config, folder), torch.arange(2, 2 + PROMPT_TOKENS)[None])
        model = candidate
    except Exception as error:
        traceback.print_exc()
        unshrunk = summarize(error, 200)
    make_tokenizer().save_pretrained(folder)
    once = {"warmup": 0, "iterations": 1, "repeats": 1, "no_ceilings": True, "keep_prompts": True, "threads": 1}
    sizes = {"prompt_tokens": PROMPT_TOKENS, "new_tokens": NEW_TOKENS, "dtype": "float32", "target": "cpu"}
    try:
        if model is None:
            # genbench may yet refuse it from its config, as it should if text alone cannot run it.
            inspected(folder, random_weights=True)
            return Result(name, "unshrunk", unshrunk)
        cases = genbench.run(model=folder, **once, **sizes, **flags).cases
    except BadInput as refusal:
        reason = str(refusal).replace(f"{folder.parent}/", "")
        if reason.endswith(REMEDIES):
            return Result(name, "unsupported", reason)
        return Result(name, "error", reason) if model else Result(name, "unshrunk", unshrunk)
    ran = [case for case in cases if case.status == "ok"]
    status, reason = ("ok", "") if ran else ("unsupported", cases[0].reason)
    if failed := next((case for case in cases if case.status not in FINE), None):
        status, reason = failed.status, f"on {failed.variant.engine}: {failed.reason}"
    elif found := dict.fromkeys(fault for case in ran for fault in faults(case, model)):
        status, reason = "wrong", "; ".join(found)
    refusals = {case.variant.engine: str(case.reason) for case in cases if ran and case.status == "unsupported"}
    refusals |= {each.engine: each.reason for case in cases for each in case.fallbacks}
    uncounted = next((case.observations.uncounted or "" for case in ran), "")
    kernel = next(filter(None, (case.observations.decode_kernel for case in ran)), "")
    return Result(name, status, str(reason), cases[0].model.architecture or "", refusals, uncounted, kernel)


def check_forked(name: str, flags: dict[str, Any], *, verbose: bool) -> Result:
    """The libraries are imported once, and a crash or a leak costs one architecture."""

    def work() -> None:
        with open(os.devnull, "w") as sink, pytest.MonkeyPatch.context() as patch:  # noqa: PTH123
            for stream in () if verbose else (1, 2):
                os.dup2(sink.fileno(), stream)
            use_workers_in_process(patch)
            (folder := Path(scratch, name)).mkdir()
            try:
                sender.send(check(name, folder, flags))
            except Exception as error:
                traceback.print_exc()
                sender.send(Result(name, "error", summarize(error)))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as scratch, receiver:
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        sender.close()
        result = Result(name, "error", f"its process died, or took over {LIMIT_S} s")
        with suppress(EOFError):
            result = receiver.recv() if receiver.poll(LIMIT_S) else result
        child.kill()
        child.join()
    return result


def warm_up() -> None:
    transformers.logging.disable_progress_bar()
    # A forked child would wait for its parent's threads.
    torch.set_num_threads(1)
    for module in ("genbench.workloads.text.run", "genbench.workloads.reference", "genbench.engines.loop"):
        import_module(module)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        use_workers_in_process(patch)
        check("llama", Path(folder), {"engine": "generate", "batch_size": 1})
    gc.collect()
    gc.freeze()


def read_results(path: Path) -> dict[str, Result]:
    """A later line replaces an earlier one."""
    results = [Result(**json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []
    return {each.name: each for each in results}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types to run again; by default, all that are not yet fine")
    parser.add_argument("--results", type=Path, required=True, help="a .jsonl file, to write and to resume from")
    parser.add_argument("--engine", default="generate,eager", help="`auto` and `compiled` pay for torch.compile")
    parser.add_argument("--quantize", default="none")
    parser.add_argument("--batch-size", default="1", help="a step's bytes are compared only at 1")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="show tracebacks")
    parser.add_argument("--write-page", action="store_true", help="write docs/families.md from the results")
    arguments = parser.parse_args()
    flags = {name: getattr(arguments, name) for name in ("engine", "quantize", "batch_size", "random_weights")}
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    known, results = CAUSAL | WRAPPERS, read_results(arguments.results)
    if unknown := set(arguments.names).difference(known):
        parser.error(f"transformers has no causal or multimodal architecture named {min(unknown)}")
    if names := arguments.names or [each for each in known if each not in results or results[each].status not in FINE]:
        warm_up()
    for name in names:
        results[name] = result = check_forked(name, flags, verbose=arguments.verbose)
        with arguments.results.open("a") as file:
            print(json.dumps(result._asdict()), file=file)
        print(f"{name:32} {result.status:12} {result.reason}", flush=True)
    for title, group in (("causal", set(CAUSAL)), ("other multimodal", set(WRAPPERS) - set(CAUSAL))):
        counts = Counter(each.status for each in results.values() if each.name in group)
        print(f"Of {len(group)} {title} architectures:", ", ".join(f"{n} {each}" for each, n in counts.most_common()))
    if arguments.write_page:
        families_page.PAGE.write_text(families_page.page({each.name: each.status for each in results.values()}))
    return int(any(each.status not in FINE for each in results.values()))


if __name__ == "__main__":
    sys.exit(main())
