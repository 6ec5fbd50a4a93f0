"""`transformers serve`, the baseline that comes with genbench."""

import sys
from pathlib import Path

import transformers

from genbench.core.errors import Unsupported
from genbench.core.plan import VariantRequest
from genbench.models.served_folder import served_folder
from genbench.workloads.base import Announce
from genbench.workloads.serve.servers.base import (
    NO_KEY,
    OWN_ADDRESS,
    OWN_MODEL,
    Demand,
    Program,
    Settings,
    power_of_two,
    setting,
)

# On a CPU. Its own defaults are a GPU's: most of the memory, and batches whose mask alone takes long to fill.
_BLOCK_TOKENS, _BATCH_TOKENS, _LEAST_TOKENS_EACH = 32, 256, 256


class Transformers(Program):
    name = "transformers"
    refused = {
        OWN_ADDRESS: "--host --port --enable-cors",
        OWN_MODEL: "--force-model",
        NO_KEY: "--api-key",
        "Use genbench's --dtype": "--dtype",
        "Use genbench's --quantize": "--quantization",
        "Use genbench's --target": "--device",
        "Use genbench's --trust-remote-code": "--trust-remote-code --no-trust-remote-code",
    }

    @classmethod
    def is_installed(cls) -> bool:
        return True

    def _settle(self, asked: VariantRequest, demand: Demand) -> None:
        if not self.target.runs_torch:
            raise Unsupported("transformers does not run on this device. Use its serving image, which has vLLM.")
        if not Path(transformers.__file__).with_name("cli").joinpath("serving/completion.py").exists():
            raise Unsupported(
                f"the server of transformers {self.version()} has no /v1/completions. "
                "Upgrade it to the latest 5.x, or install vLLM or llama.cpp."
            )
        self.refuse_gguf()
        self.refuse_sharding(asked)
        if (held := self.model.checkpoint_quantization) not in (None, "bnb-int8"):
            raise Unsupported(
                f"transformers' server does not run a checkpoint that is stored as {held}. "
                "Install vLLM or use this target's serving image, or name the unquantized checkpoint."
            )
        # Its 4 bits quantize their scales too, and compute in float32, which genbench's bnb-nf4 does not.
        if self.variant.quantization not in ("none", "bnb-int8"):
            raise Unsupported(
                f"transformers' server does not run {self.variant.quantization}. Use --quantize bnb-int8 or none; "
                "llama.cpp runs int8 and int4, and vLLM fp8 and quantized checkpoints."
            )
        if not self.target.computes_on_threads:
            # Its own choice: waking more costs a step more than they save.
            self.variant.threads = asked.threads or 1

    def version(self) -> str:
        return str(transformers.__version__)

    def prepare(self, demand: Demand, announce: Announce) -> None:
        if self.model.source.adapter:
            announce("compiling", "merging the adapter")
        self.served_name()
        announce("loading", f"starting {self.name}")

    def served_name(self) -> str:
        # It looks for a named architecture among its own classes alone.
        return str(served_folder(self.model, architectures=None))

    def _fixed_words(self) -> list[str]:
        words = [sys.executable, "-P", "-m", "transformers.cli.transformers", "serve", self.served_name()]
        words += ["--device", str(self.target.device), "--dtype", str(self.variant.dtype)]
        if self.variant.is_quantized and not self.model.checkpoint_quantization:
            words += ["--quantization", "bnb-8bit"]
        return words + ["--trust-remote-code"] * self.case_config.trust_remote_code

    def settings(self, demand: Demand) -> Settings:
        """It has no flag for its prefix cache, which is always on."""
        settings = setting("--continuous-batching --no-continuous-batching")
        if not self.target.computes_on_threads:
            return settings
        block = self.given_number(("--cb-block-size",)) or _BLOCK_TOKENS
        tokens_each = max(_LEAST_TOKENS_EACH, power_of_two(demand.longest + block))
        return (
            settings
            | setting("--cb-block-size", block)
            | setting("--cb-num-blocks", self.host_slots(demand, tokens_each) * tokens_each // block)
            | setting("--cb-max-batch-tokens", _BATCH_TOKENS)
        )
