"""Getting a model's config.json and nothing else of it, in a bounded time."""

import json
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from threading import Thread
from typing import Any, NamedTuple

from genbench.core.errors import BadInput, ModelUnavailable, Unsupported, summarize
from genbench.core.files import read_text
from genbench.core.plan import ModelRef
from genbench.core.shapes import NAMED_SHAPES, PREFIX, parse_shape
from genbench.models import stored_format
from genbench.models.architecture import Architecture, count_architecture
from genbench.models.checkpoint import ADAPTER_CONFIG, CONFIG, WEIGHT_FILES

# For all of a plan's models together.
HUB_PATIENCE_S = 8.0


class Model(NamedTuple):
    ref: ModelRef
    architecture: Architecture
    # The quantization that its checkpoint holds, and whether that has quantized its scales too.
    stored: str | None
    is_double_quantized: bool
    # False for a shape, and for a config that comes alone.
    has_weights: bool
    # That of `stored`, unless it is bitsandbytes'.
    format: stored_format.StoredFormat | None = None

    def quantization_for(self, asked: str | None) -> str:
        if self.stored and asked not in (None, self.stored):
            raise BadInput(
                f"{self.ref.name} is already quantized as {self.stored}, so it cannot run as {asked}. "
                "Drop --quantize, or name its unquantized checkpoint."
            )
        return self.stored or asked or "none"


def read_models(refs: Iterable[ModelRef], *, send_token: bool = True) -> dict[ModelRef, Model | BadInput]:
    """Each model, or why it cannot be counted. A Hub that hangs is left behind in its thread."""
    found: dict[ModelRef, Model | BadInput] = {}
    asked = list(dict.fromkeys(refs))

    def read(ref: ModelRef, *, online: bool) -> None:
        try:
            config = _hub_config(ref, send_token) if online else _local_config(ref)
            if config is not None:
                found[ref] = _count(ref, config)
        except BadInput as error:
            found[ref] = error

    for ref in asked:
        read(ref, online=False)
    if remote := [ref for ref in asked if ref not in found]:
        deadline = time.monotonic() + HUB_PATIENCE_S

        def read_all() -> None:
            for ref in remote:
                if time.monotonic() < deadline:
                    read(ref, online=True)

        fetching = Thread(target=read_all, daemon=True)
        fetching.start()
        fetching.join(HUB_PATIENCE_S)
    late = f"the Hub did not answer in {HUB_PATIENCE_S:g} s"
    return {ref: found.get(ref) or _unavailable(ref, late, "Check the network") for ref in asked}


def _local_config(ref: ModelRef) -> dict[str, Any] | None:
    """None for a Hub model that is not in the cache."""
    if ref.kind == "shape":
        return parse_shape(ref.name).config()
    if ref.path is None:
        from huggingface_hub import errors, try_to_load_from_cache

        try:
            cached = try_to_load_from_cache(ref.name, CONFIG, revision=ref.revision)
        except (errors.HFValidationError, OSError):
            return None
        return _parse(ref, read_text(Path(cached))) if isinstance(cached, str) else None
    path = Path(ref.path)
    if ref.kind == "file" and path.suffix.lower() != ".json":
        raise ModelUnavailable(f"{ref.name} is no {CONFIG}. Name the transformers checkpoint that it was made from.")
    if ref.kind == "folder" and not _holds(path, CONFIG):
        is_adapter = _holds(path, ADAPTER_CONFIG)
        remedy = "It is an adapter, so name its base model" if is_adapter else "Name a folder that has one"
        raise ModelUnavailable(f"{ref.path} has no {CONFIG} here. {remedy}.")
    return _parse(ref, read_text(path if ref.kind == "file" else path / CONFIG))


def _holds(folder: Path, name: str) -> bool:
    return os.access(folder / name, os.F_OK)


def _hub_config(ref: ModelRef, send_token: bool) -> dict[str, Any]:
    """One request with no retry, which leaves the cache as it is."""
    from huggingface_hub import constants, errors, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    if constants.HF_HUB_OFFLINE:
        raise _unavailable(ref, "it is not in the cache, and HF_HUB_OFFLINE is set", "Unset that")
    token = "set HF_TOKEN to a token that may read it"
    try:
        url = hf_hub_url(ref.name, CONFIG, revision=ref.revision)
        headers = build_hf_headers(token=None if send_token else False)
        response = get_session().get(url, headers=headers, timeout=HUB_PATIENCE_S)
        hf_raise_for_status(response)
    except errors.GatedRepoError:
        remedy = f"Accept its terms at https://huggingface.co/{ref.name} and {token}"
        raise _unavailable(ref, "it is gated", remedy) from None
    except errors.RevisionNotFoundError:
        raise _unavailable(ref, f"it has no revision {ref.revision!r}", "Use one that it has") from None
    except errors.EntryNotFoundError:
        remedy = "For an adapter or a GGUF model, name the checkpoint that it was made from"
        raise _unavailable(ref, f"it has no {CONFIG}", remedy) from None
    except Exception as error:  # The client has errors of its own, and its transport's.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            why = "the Hub has no such model, or refuses it" + (f" (HTTP {status})" if status else "")
            raise _unavailable(ref, why, f"Check the spelling; if it is gated or private, {token}") from None
        why = f"the Hub answered with HTTP {status}" if status else f"the Hub did not answer ({summarize(error, 80)})"
        raise _unavailable(ref, why, "Try again later" if status else "Check the network") from None
    return _parse(ref, response.text)


def _unavailable(ref: ModelRef, why: str, remedy: str) -> ModelUnavailable:
    name = ref.name.lower().rpartition("/")[2]
    shape = next((each for each in NAMED_SHAPES if re.search(rf"\b{re.escape(each)}\b", name)), None)
    other = f"{PREFIX}{shape} as the model, which has its sizes" if shape else f"a copy of its {CONFIG}, or a shape"
    return ModelUnavailable(f"cannot get the config of {ref.name}: {why}. {remedy}. Or name {other}.")


def _parse(ref: ModelRef, text: str) -> dict[str, Any]:
    try:
        if not isinstance(config := json.loads(text), dict):
            raise ValueError("it is not an object")
    except (ValueError, RecursionError) as error:
        raise ModelUnavailable(f"the {CONFIG} of {ref.name} is not valid JSON ({error}). Mend it.") from None
    return config


def _count(ref: ModelRef, config: dict[str, Any]) -> Model:
    try:
        architecture = count_architecture(config)
    except Unsupported as why:
        raise ModelUnavailable(f"cannot count {ref.name}: {why}. Measure it with `genbench text`.") from None
    held, form = stored_format.settings_of(config) or {}, stored_format.read(config)
    stored = form.label if form else _bnb_format(held) if isinstance(held, dict) else None
    unknown = "genbench does not count those settings" if held and not stored else None
    if obstacle := _why_uncounted(form) if form else unknown:
        method = held.get("quant_method") if isinstance(held, dict) else None
        raise ModelUnavailable(
            f"cannot count {ref.name}: its weights are stored as {method or 'an unnamed format'!s:.40}, and "
            f"{obstacle}. Name its unquantized checkpoint, with --quantize."
        )
    is_alone = ref.path is not None and not any(_holds(Path(ref.path), name) for name in WEIGHT_FILES)
    is_double = bool(held.get("bnb_4bit_use_double_quant"))
    return Model(ref, architecture, stored, is_double, not (ref.random_weights or is_alone), form)


def _why_uncounted(form: stored_format.StoredFormat) -> str | None:
    if form.problem or form.bytes_per_weight is None:
        return form.problem or "its layers differ in their bits"
    return "its head or its embeddings are quantized too" if form.takes_tables else None


def _bnb_format(held: dict[str, Any]) -> str | None:
    """Only where it took the layers that --quantize would."""
    if held.get("llm_int8_skip_modules") not in (None, ["lm_head"]):
        return None
    if held.get("load_in_4bit") and (kind := held.get("bnb_4bit_quant_type", "fp4")) in ("nf4", "fp4"):
        return f"bnb-{kind}"
    return "bnb-int8" if held.get("load_in_8bit") else None
