"""The figures that a table can show, with their headings and units."""

from typing import NamedTuple


class Column(NamedTuple):
    heading: str
    scale: float = 1.0
    show_interval: bool = False


COLUMNS = {
    "ttft_s": Column("first\ntoken ms", 1e3),
    "tpot_s": Column("per token\nms", 1e3),
    "itl_p50_s": Column("gap p50\nms", 1e3),
    "itl_p99_s": Column("gap p99\nms", 1e3),
    "prefill_tokens_per_s": Column("prefill\ntokens/s"),
    "decode_tokens_per_s": Column("decode\ntokens/s", show_interval=True),
    "output_tokens_per_s": Column("output\ntokens/s"),
    "prefill_s": Column("prefill\nms", 1e3),
    "decode_step_s": Column("per step\nms", 1e3),
    "steps_per_s": Column("steps/s"),
    "frames_per_s": Column("frames/s"),
    "samples_per_s": Column("kHz", 1e-3),
    "rtfx": Column("times\nreal time", show_interval=True),
    "audio_s_per_s": Column("audio\ns/s"),
    "step_s": Column("step\nms", 1e3),
    "step_with_data_s": Column("with data\nms", 1e3),
    "forward_s": Column("forward, ms\na micro-step", 1e3),
    "train_tokens_per_s": Column("training\ntokens/s", show_interval=True),
    "loader_overhead_s": Column("loader adds, ms\na micro-step", 1e3, show_interval=True),
    "loader_overhead_share": Column("loader\nadds %", 100, show_interval=True),
    "loader_host_s": Column("in the loader, ms\na micro-step", 1e3),
    "e2e_s": Column("total\ns"),
    "download_s": Column("download\ns"),
    "load_s": Column("load\ns"),
    "compile_s": Column("compile\ns"),
    "weights_bytes": Column("weights\nGB", 1e-9),
    "loaded_memory_bytes": Column("memory after\nloading GB", 1e-9),
    "peak_memory_bytes": Column("peak\nGB", 1e-9),
    "generation_memory_bytes": Column("extra memory\ngenerating GB", 1e-9),
    "device_memory_bytes": Column("whole card\nGB", 1e-9),
    "decode_bytes_per_s": Column("decode\nGB/s", 1e-9),
    "prefill_flops_per_s": Column("prefill\nTFLOP/s", 1e-12),
    "train_flops_per_s": Column("training\nTFLOP/s", 1e-12),
    "bandwidth_utilization": Column("bandwidth\nused %", 100),
    "flops_utilization": Column("FLOP/s\nused %", 100),
    "energy_j_per_token": Column("energy\nJ/token"),
    "usd_per_million_tokens": Column("$ per\nM tokens"),
    "energy_j_per_audio_s": Column("energy\nJ/audio s"),
    "usd_per_audio_hour": Column("$ per\naudio hour"),
    "energy_j_per_train_token": Column("energy\nJ/token"),
    "usd_per_billion_tokens": Column("$ per\nB tokens"),
    "compile_payback_tokens": Column("pays back\nin tokens"),
    "context_length": Column("context\nlength"),
}
