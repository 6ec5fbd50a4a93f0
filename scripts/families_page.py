"""docs/families.md, from the code's own tables and what check_architectures.py found on a CPU."""

from collections.abc import Mapping
from pathlib import Path

import transformers
from transformers.models.auto import modeling_auto

from genbench.core.base import grouped
from genbench.engines.families import FAMILIES
from genbench.models import wrappers
from genbench.targets.neuron.limits import ARCHITECTURES

PAGE = Path(__file__).parent.parent / "docs" / "families.md"
CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
NAMES = sorted({*CAUSAL, *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})
_ORDER = ("tuned", "general", "unsupported", "not checked")

_TEXT = """\
# Model families

Find the `model_type` of your model's `config.json` in this table of the causal and multimodal architectures of
transformers {version}. Only the `cpu` column was run, on a tiny checkpoint of each in float32. The other two follow
from genbench's rules for those targets.

- *tuned*: genbench's own [decode step](engines.md#engines), or on Neuron the vendor's own model. Some sizes and
  settings rule it out, as experts or Mamba layers do in `granitemoehybrid`, and the report then says why.
- *general*: transformers' own model, on the first engine that takes it.
- *unsupported*: refused, with the reason.

A multimodal model runs its text model alone. One that can hold any text model, such as `llava`, is listed by its
default one.

| `model_type` | cpu | cuda | neuron |
|---|---|---|---|
{rows}

This command checks each architecture's tokens, parameters, bytes and FLOPs, and writes this page:

```sh
scripts/check_architectures.py --results results/architectures.jsonl --write-page
```
"""


def is_tuned(name: str) -> bool:
    if not CAUSAL.get(name, "").endswith("ForCausalLM"):
        config = transformers.AutoConfig.for_model(name)
        name = wrappers.unwrap(config, {}, []).model_type if wrappers.is_wrapper(config) else name
    return CAUSAL.get(name, "").removesuffix("ForCausalLM") in FAMILIES


def page(statuses: Mapping[str, str]) -> str:
    """`statuses` are check_architectures.py's, by model type."""

    def cells(name: str) -> tuple[str, str, str]:
        own = "unsupported" if statuses.get(name) == "unsupported" else "not checked"
        if statuses.get(name) == "ok":
            own = "tuned" if is_tuned(name) else "general"
        # One rule chooses the C++ step and the Triton one.
        return own, own, "tuned" if name in ARCHITECTURES else "unsupported"

    by_name = {name: cells(name) for name in NAMES}
    groups = sorted(grouped(NAMES, by_name.get), key=lambda names: list(map(_ORDER.index, by_name[names[0]])))
    rows = (f"| {', '.join(f'`{name}`' for name in names)} | {' | '.join(by_name[names[0]])} |" for names in groups)
    return _TEXT.format(version=transformers.__version__, rows="\n".join(rows))
