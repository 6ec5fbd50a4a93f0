"""What each workload is judged by: which of its metrics rank it, price it, and fill its tables."""

from dataclasses import dataclass, field, replace

from genbench.report.columns import COLUMNS
from genbench.spec.case import Work

_SHARES = {"bandwidth_utilization": "decode_bytes_per_s", "flops_utilization": "prefill_flops_per_s"}


@dataclass(frozen=True)
class Yardstick:
    # Of the whole batch, from start to end.
    rate: str
    rate_words: str
    short_rate_words: str
    cost: str
    cost_words: str
    short_cost_words: str
    # How much of the rate's unit the cost is for.
    cost_per: float
    energy: str
    # The plain engines, which the others are set against. optimum-neuron's is both the plain and the tuned one.
    stock_engines: tuple[str, ...]
    # A report's table always has these.
    columns: tuple[str, ...]
    # A comparison shows these beside the rate, and the ratios of these.
    figures: tuple[str, ...]
    ratios: dict[str, str]
    headings: dict[str, str] = field(default_factory=dict)
    # The time that the rate is over.
    time: str = "e2e_s"
    # Each share of a ceiling, and the metric that it is of.
    shares: dict[str, str] = field(default_factory=_SHARES.copy)

    @property
    def where_measured(self) -> tuple[str, ...]:
        return "device_memory_bytes", "compile_s", "compile_payback_tokens", *self.shares, self.energy, self.cost

    def heading(self, name: str) -> str:
        return self.headings.get(name) or COLUMNS[name].heading


TEXT = Yardstick(
    rate="output_tokens_per_s",
    rate_words="output tokens/s",
    short_rate_words="tokens/s",
    cost="usd_per_million_tokens",
    cost_words="per million output tokens",
    short_cost_words="per M tokens",
    cost_per=1e6,
    energy="energy_j_per_token",
    stock_engines=("generate", "neuron"),
    columns=("ttft_s", "decode_tokens_per_s", "output_tokens_per_s", "e2e_s", "peak_memory_bytes"),
    figures=("ttft_s", "decode_tokens_per_s", *_SHARES),
    ratios={"ttft_s": "first-token time", "decode_tokens_per_s": "decode rate", "output_tokens_per_s": "output rate"},
)
AUDIO = Yardstick(
    rate="audio_s_per_s",
    rate_words="s of audio a second",
    short_rate_words="audio s/s",
    cost="usd_per_audio_hour",
    cost_words="per hour of audio",
    short_cost_words="per audio hour",
    cost_per=3600,
    energy="energy_j_per_audio_s",
    stock_engines=("eager", "neuron"),
    columns=("ttft_s", "steps_per_s", "frames_per_s", "rtfx", "audio_s_per_s", "e2e_s", "peak_memory_bytes"),
    figures=("ttft_s", "steps_per_s", "rtfx", *_SHARES),
    ratios={"ttft_s": "first-frame time", "audio_s_per_s": "audio rate"},
    headings={"ttft_s": "first\nframe ms"},
)
VOCODER = replace(
    AUDIO,
    columns=("samples_per_s", "rtfx", "e2e_s", "peak_memory_bytes", "generation_memory_bytes"),
    figures=("samples_per_s", "rtfx"),
    ratios={"audio_s_per_s": "audio rate"},
    shares={},
)
TRAIN = Yardstick(
    rate="train_tokens_per_s",
    rate_words="training tokens/s",
    short_rate_words="tokens/s",
    cost="usd_per_billion_tokens",
    cost_words="per billion tokens trained",
    short_cost_words="per B tokens",
    cost_per=1e9,
    energy="energy_j_per_train_token",
    stock_engines=("eager",),
    columns=("step_s", "step_with_data_s", "loader_overhead_s", "forward_s", "train_tokens_per_s", "peak_memory_bytes"),
    figures=("step_with_data_s", "loader_overhead_share", "forward_s", "flops_utilization"),
    ratios={"train_tokens_per_s": "training rate", "step_with_data_s": "step time with data"},
    time="step_s",
    shares={"flops_utilization": "train_flops_per_s"},
)
_BY_WORKLOAD = {"text": TEXT, "audio": AUDIO, "vocoder": VOCODER, "train": TRAIN}


def yardstick_of(work: Work) -> Yardstick:
    return _BY_WORKLOAD[work.workload]
