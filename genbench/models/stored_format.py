"""What a checkpoint's `quantization_config` says of compressed-tensors, fp8, AWQ, GPTQ and MXFP4. Needs no torch."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, PositiveInt, ValidationError

# Those of genbench's int4 share a scale, so a stored group must be a multiple of it.
_INT4_GROUP = 32
_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
# By the bits and the group.
_MICROSCALED = {(4, 16): "nvfp4", (4, 32): "mxfp4", (8, 32): "mxfp8"}


class StoredFormat(NamedTuple):
    method: str
    # The variant's quantization.
    label: str
    # As stored, with its scales. None if that differs by layer.
    bytes_per_weight: float | None = None
    # Which of genbench's own layouts takes its codes as they are, if any.
    layout: str | None = None
    # The lengths, along either side of a matrix, that share a scale.
    spans: tuple[int, ...] = ()
    # GPTQ's first format stores each zero point less one.
    lowers_zeros: bool = False
    # Activation order: the inputs that share a scale are scattered, and differently in each matrix.
    scatters_groups: bool = False
    # Whether it names the head or the table of embeddings, which most leave plain.
    takes_tables: bool = False
    # Why genbench's engines cannot read it.
    problem: str | None = None

    @property
    def experts_only(self) -> bool:
        return self.method == "mxfp4"

    def held_as(self, has_fp8: bool, has_experts: bool) -> str:
        """The quantization whose layers hold it, or "none" where it is unpacked to the dtype."""
        # No layer of experts takes fp8, or reorders its inputs.
        if has_experts and (self.layout == "fp8" or self.scatters_groups):
            return "none"
        return self.layout if self.layout and (has_fp8 or self.layout != "fp8") else "none"


def settings_of(config: dict[str, Any]) -> Any:
    """The `quantization_config`, which a multimodal model may keep with its text model's."""
    text = config.get("text_config")
    inner = text.get("quantization_config") if isinstance(text, dict) else None
    # llm-compressor's earlier key. vLLM reads it, and transformers would take the codes for plain weights.
    early = config.get("compression_config")
    is_quantized = isinstance(early, dict) and early.get("config_groups")
    return config.get("quantization_config") or inner or (early if is_quantized else None)


def read(config: dict[str, Any]) -> StoredFormat | None:
    """From a whole config.json. None for plain weights, and for other methods, such as bitsandbytes'."""
    settings = settings_of(config)
    if not isinstance(settings, dict) or (method := str(settings.get("quant_method")).lower()) not in _METHODS:
        return None
    prefix, parse = _METHODS[method]
    try:
        # Some tools write null for what they leave at its default.
        found = parse({key: value for key, value in settings.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        return StoredFormat(method, prefix, problem=f"its quantization_config has a bad {place:.80} ({first['msg']})")
    if config.get("expert_dtype") == "fp4":
        return found._replace(bytes_per_weight=None, problem="its experts are in fp4, in a layout of their own")
    return found


def is_label(quantization: str) -> bool:
    return any(f"{quantization}-".startswith(f"{prefix}-") for prefix, _ in _METHODS.values())


class _Integers(BaseModel):
    """AWQ's and GPTQ's settings."""

    bits: PositiveInt = 4
    # -1 for a scale for each output.
    group_size: PositiveInt | Literal[-1] = 128
    zero_point: bool = True
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    lm_head: bool = False
    # By a pattern of names: other settings for those layers, or none for layers that stay plain.
    dynamic: dict[str, dict[str, Any]] = {}

    def format(self, method: str, *marks: str) -> StoredFormat:
        group = max(0, self.group_size)
        is_mixed = any(each.keys() & {"bits", "group_size"} for each in self.dynamic.values())
        words = [method, f"w{self.bits}a16", f"g{group}" if group else "channel", *marks, *["mixed"] * is_mixed]
        # A float16 scale and a zero point for each group.
        size = self.bits / 8 + ((2 + self.bits / 8) / group if group else 0)
        layout = "int4" if self.bits == 4 and group % _INT4_GROUP == 0 and not is_mixed else None
        return StoredFormat(method, "-".join(words), None if is_mixed else size, layout, (group,) if group else ())


def _awq(settings: dict[str, Any]) -> StoredFormat:
    parsed, version = _Integers(**settings), str(settings.get("version", settings.get("format", "gemm"))).lower()
    found = parsed.format("awq")
    if version != "gemm":
        return found._replace(problem=f"it is in AWQ's {version!r:.40} layout, and only 'gemm' is read")
    if parsed.bits != 4 or not parsed.zero_point:
        return found._replace(problem="only AWQ in 4 bits with zero points is read")
    return found


def _gptq(settings: dict[str, Any]) -> StoredFormat:
    parsed, version = _Integers(**settings), str(settings.get("checkpoint_format", settings.get("format", "gptq")))
    is_scattered = parsed.desc_act and parsed.group_size > 0 and not parsed.static_groups
    found = parsed.format("gptq", *["asym"] * (not parsed.sym), *["actorder"] * is_scattered)
    version = "marlin" if settings.get("is_marlin_format") else version.lower()
    if version not in ("gptq", "gptq_v2"):
        return found._replace(problem=f"it is in the {version!r:.40} layout, and only 'gptq' and 'gptq_v2' are read")
    widths = [parsed.bits, *(each.get("bits", parsed.bits) for each in parsed.dynamic.values())]
    if any(each not in (2, 4, 8) for each in widths) or settings.get("pack_dtype", "int32") != "int32":
        return found._replace(problem="only GPTQ in 2, 4 or 8 bits, packed into int32, is read")
    return found._replace(lowers_zeros=version == "gptq", scatters_groups=is_scattered, takes_tables=parsed.lm_head)


class _Fp8(BaseModel):
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None


def _fp8(settings: dict[str, Any]) -> StoredFormat:
    if (block := _Fp8(**settings).weight_block_size) is None:
        static = "-static" if settings.get("activation_scheme") == "static" else ""
        return StoredFormat("fp8", f"stored-fp8-tensor{static}", 1, "fp8")
    label = "stored-fp8" if block == (128, 128) else f"stored-fp8-{_block_name(block)}"
    return StoredFormat("fp8", label, 1 + 4 / (block[0] * block[1]), spans=block)


def _block_name(block: tuple[int, int]) -> str:
    return "block" + "x".join(map(str, dict.fromkeys(block)))


def _mxfp4(_: dict[str, Any]) -> StoredFormat:
    return StoredFormat("mxfp4", "mxfp4", 1 / 2 + 1 / 32)


def _mxfp8(_: dict[str, Any]) -> StoredFormat:
    return StoredFormat("mxfp8", "mxfp8", 1 + 1 / 32, spans=(32,))


class _Rounding(BaseModel):
    """Of the weights, the activations or the KV cache, in compressed-tensors."""

    num_bits: PositiveInt = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: PositiveInt | Literal[-1] | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    dynamic: bool | str = False
    actorder: bool | str | None = None

    @property
    def name(self) -> str:
        return f"{'fp' if self.type == 'float' else ''}{self.num_bits}"


class _Group(BaseModel):
    targets: list[str] = []
    weights: _Rounding | None = None
    input_activations: _Rounding | None = None


class _Compressed(BaseModel):
    config_groups: dict[str, _Group] = {}
    format: str = "dense"
    kv_cache_scheme: _Rounding | None = None
    sparsity_config: dict[str, Any] = {}
    transform_config: dict[str, Any] = {}


def _compressed(settings: dict[str, Any]) -> StoredFormat:
    parsed = _Compressed(**settings)
    schemes = [_scheme(each.weights, each.input_activations) for each in parsed.config_groups.values() if each.weights]
    names, sizes, layouts = (
        {getattr(each, key) for each in schemes} for key in ("label", "bytes_per_weight", "layout")
    )
    label = f"ct-{'+'.join(sorted(names)) or 'plain'}"
    label += f"-kv{parsed.kv_cache_scheme.name}" if parsed.kv_cache_scheme else ""
    problem = next((each.problem for each in schemes if each.problem), None)
    if parsed.sparsity_config.get("format", "dense") != "dense":
        label, problem = f"{label}-sparse", "its weights are stored as sparse"
    elif parsed.transform_config:
        label, problem = f"{label}-rotated", "it rotates its activations or weights (transform_config)"
    elif not schemes or parsed.format == "dense":
        problem = "its weights are not stored compressed"
    elif parsed.format not in _COMPRESSED_FORMATS:
        problem = f"it is in the {parsed.format!r:.40} layout"
    size, layout = (each.pop() if len(each) == 1 else None for each in (sizes, layouts))
    spans = tuple(span for each in schemes for span in each.spans)
    is_scattered = any(each.scatters_groups for each in schemes)
    targets = " ".join(target for each in parsed.config_groups.values() if each.weights for target in each.targets)
    takes_tables = any(word in targets.lower() for word in ("lm_head", "embed"))
    found = StoredFormat("compressed-tensors", label, size, layout, spans, problem=problem)
    return found._replace(scatters_groups=is_scattered, takes_tables=takes_tables)


def _scheme(weights: _Rounding, inputs: _Rounding | None) -> StoredFormat:
    """One group of layers, named as llm-compressor's presets are."""
    bits, is_float, block = weights.num_bits, weights.type == "float", weights.block_structure
    group = max(0, weights.group_size or 0)
    microscaled = _MICROSCALED.get((bits, group)) if is_float else None
    activations = f"a{inputs.name if inputs else 16}"
    if is_float:
        words = [(microscaled or weights.name) + ("" if inputs and inputs.name == weights.name else activations)]
    else:
        words = [f"w{bits}{activations}"]
    if not microscaled:
        whole = "channel" if weights.strategy == "channel" or weights.group_size else "tensor"
        words += [_block_name(block) if block else f"g{group}" if group else whole]
    is_scattered = weights.actorder in (True, "group", "dynamic")
    words += ["asym"] * (not weights.symmetric) + ["actorder"] * is_scattered
    words += ["static"] * bool(inputs and not inputs.dynamic)
    scale_bytes = (1 if microscaled else 2) + (0 if weights.symmetric else bits / 8)
    size = bits / 8 + (scale_bytes / (block[0] * block[1]) if block else scale_bytes / group if group else 0)
    layout = None
    if bits == 4 and not (is_float or block or group % _INT4_GROUP):
        layout = "int4"
    elif bits == 8 and weights.symmetric and not (block or group):
        layout = "fp8" if is_float else "int8"
    is_read = (bits == 8 or microscaled) if is_float else bits <= 8
    problem = None if is_read else f"its weights are {words[0]}"
    spans = block or ((group,) if group else ())
    return StoredFormat("", "-".join(words), size, layout, spans, scatters_groups=is_scattered, problem=problem)


# By quant_method: how its labels start, and its parser.
_METHODS: dict[str, tuple[str, Callable[[dict[str, Any]], StoredFormat]]] = {
    "compressed-tensors": ("ct", _compressed),
    "fp8": ("stored-fp8", _fp8),
    "mxfp8": ("mxfp8", _mxfp8),
    "awq": ("awq", _awq),
    "gptq": ("gptq", _gptq),
    "mxfp4": ("mxfp4", _mxfp4),
}
