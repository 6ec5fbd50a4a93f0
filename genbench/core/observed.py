"""What a case's worker saw as it ran: the keys of `observed`, and the codes of its warnings."""

from enum import StrEnum, auto
from typing import Annotated

from pydantic import BeforeValidator, Field, JsonValue

from genbench.core.base import Data

# As a report holds it. An engine or a workload may add keys of its own, and their order is kept.
Observed = dict[str, JsonValue]
# A value of `prefill_products` and `decode_products`.
TORCH_PRODUCTS = "torch's"


class Observations(Data):
    """The keys of `observed` that are no single workload's. Each is absent where it does not apply."""

    compiled_phases: tuple[str, ...] = Field(default=(), description="The parts that ran as compiled code.")
    compiled_for_any_batch: bool = Field(default=False, description="Whether one compilation serves every batch size.")
    graphs_compiled: int | None = Field(default=None, description="How many graphs torch.compile made for the case.")
    decode_kernel: str | None = Field(default=None, description="The fused decode step that ran.")
    no_fused_step: str | None = Field(default=None, description="Why no fused decode step ran.")
    prefill_products: str | None = Field(default=None, description="On a CPU, whose matmuls the fused prefill used.")
    decode_products: str | None = Field(default=None, description="The same for the fused decode step.")
    cuda_graph: bool = Field(default=False, description="Whether the step was replayed as a CUDA graph.")
    decode_attention_length: int | None = Field(default=None, description="The positions that such a step attends to.")
    kernel_races_us: JsonValue = Field(default=None, description="The time of each kernel that the first rank tried.")
    prefill_chunks: int = Field(default=1, description="The pieces that the prompt was split into, to save memory.")
    padded_prompt_tokens: int | None = Field(default=None, description="The length that prefill was padded to.")
    padded_batch_size: int | None = Field(default=None, description="The rows that the batch was padded to.")
    batch_size_too_large: int | None = Field(default=None, description="For `max`: the least that ran out of memory.")

    interconnect: str | None = Field(default=None, description="What links the ranks of a tensor-parallel case.")
    rank_devices: tuple[str, ...] = Field(default=(), description="Each rank's GPU, by its UUID, or its CPUs.")
    rank_weights_bytes: tuple[int, ...] = Field(default=(), description="The weights that each rank holds.")

    quantization_kernel: str | None = Field(default=None, description="What multiplies by the quantized weights.")
    held_as: str | None = Field(default=None, description="The quantization whose layers took a checkpoint's codes.")
    kernel_dtype: str | None = Field(default=None, description="The type that it computes in, whatever --dtype is.")
    experts_kernel: str | None = Field(default=None, description="What runs a mixture's packed experts.")
    decode_experts_kernel: str | None = Field(default=None, description="What a compiled step runs them by instead.")
    tf32_matmul: bool = Field(default=False, description="Whether float32 matrix multiplications may use TF32.")
    tf32_cudnn: bool = Field(default=False, description="The same for cuDNN's convolutions.")
    cudnn_autotuning: bool = Field(default=False, description="Whether cuDNN timed its algorithms to choose one.")

    prefill_flops: int | None = Field(default=None, description="The arithmetic that prefill must do.")
    step_weight_bytes: int | None = Field(default=None, description="The weights that a decode step must read.")
    step_kv_bytes: int | None = Field(default=None, description="The KV cache that it must read, on average.")
    step_experts: float | None = Field(
        default=None, description="The distinct experts of a layer that its rows were routed to, on average."
    )
    uncounted: str | None = Field(default=None, description="Why bytes and FLOPs were not counted.")

    source_model: str | None = Field(default=None, description="The checkpoint that a compiled folder was made from.")
    neuron_config: JsonValue = Field(default=None, description="The settings that it was compiled with.")
    artifact_compile_s: float | None = Field(default=None, description="How long compiling it took.")

    server_version: str | None = Field(default=None, description="That of the server that genbench started.")
    server_command: tuple[str, ...] = Field(default=(), description="Its whole command line.")
    output_from_text: bool = Field(
        default=False, description="Whether a server gave text, and the ids are ours for it."
    )


def _check_types(observed: object) -> object:
    Observations.model_validate(observed)
    return observed


CheckedObserved = Annotated[Observed, BeforeValidator(_check_types, json_schema_input_type=Observations)]


class WarningCode(StrEnum):
    """A report from another version may have other codes, so a warning holds its code as a plain string."""

    # The timing.
    HIGH_SPREAD = auto()
    DRIFT = auto()
    FEWER_REPEATS = auto()
    REPEATS_DIFFERED = auto()
    PRECISION_NOT_REACHED = auto()
    UNPROVEN_GAIN = auto()
    UNSETTLED_LOAD = auto()
    # The machine.
    BUSY_HOST = auto()
    CPU_THROTTLED = auto()
    THROTTLED = auto()
    SHARED_DEVICE = auto()
    HOST_FAULT = auto()
    ABOVE_CEILING = auto()
    IDLE_DEVICES = auto()
    SMALL_SHARED_MEMORY = auto()
    # What was asked for.
    UNUSED_OPTION = auto()
    TOO_MANY_THREADS = auto()
    HUB_UNREACHABLE = auto()
    # The model.
    UNUSED_TENSORS = auto()
    RESTORED_WEIGHTS = auto()
    UNPACKED_WEIGHTS = auto()
    REPACKED_WEIGHTS = auto()
    PARTLY_QUANTIZED = auto()
    SOURCE_UNVERIFIED = auto()
    # The engine.
    NO_FUSED_STEP = auto()
    UNFUSED_ATTENTION = auto()
    HOST_SAMPLING = auto()
    PADDED_LENGTH = auto()
    PADDED_BATCH = auto()
    PADDED_HEADS = auto()
    COMPILER_VARIABLES = auto()
    UNTRIED_ON_HARDWARE = auto()
    SLOW_SERVER_BUILD = auto()
    KEY_WITHHELD = auto()
    # The input and the output.
    REPEATED_ROWS = auto()
    UNSTABLE_OUTPUT = auto()
    SKIPPED_STEPS = auto()
    LOSS_ROSE = auto()
