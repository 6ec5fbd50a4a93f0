"""Music: a text prompt in, and a waveform out, through MusicGen's text encoder, decoder and codec."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from genbench.core.base import digest
from genbench.core.case import Compilation, Outcome, Quality
from genbench.core.errors import BadInput, ModelUnavailable, Unsupported
from genbench.core.format import plural
from genbench.core.observed import Observed, WarningCode
from genbench.core.regret import WINDOW, Scores, unscored
from genbench.engines.base import Mark
from genbench.models import musicgen
from genbench.models.info import CaseConfig, ModelInfo, has_vocabulary
from genbench.models.integer import WeightOnlyLinear
from genbench.models.loader import LoadedModel
from genbench.targets.base import Target
from genbench.workloads.base import Benchmark, Stamp, Workload
from genbench.workloads.decoder import check_prompt_size, first_not_finite, seeded_row
from genbench.workloads.music.engines import ENGINES, Clips, EagerEngine, GenerateEngine, MusicEngine
from genbench.workloads.music.reference import MusicReference
from genbench.workloads.music.spec import DEFAULT_PROMPT, PARTS, MusicRequest, MusicWork
from genbench.workloads.text.prompts import load_tokenizer
from genbench.workloads.vocoder.wav import LONGEST_S, encode_wav

# What T5 was trained on. The limit on characters spares the tokenizer a whole book.
_MOST_TOKENS, _MOST_CHARACTERS = 512, 2**15
_SEEDED_TOKENS = 12
# Of the priming pass and the profile.
_SHORT_FRAMES = 8


class MusicBenchmark(Benchmark):
    work: MusicWork

    def __init__(self, case_config: CaseConfig, work: MusicWork, engine: MusicEngine, model: LoadedModel) -> None:
        super().__init__(case_config, work, engine.target)
        self._engine, self._model = engine, model
        self._ids = torch.tensor([_prompt_ids(case_config)] * work.rows)
        self._fault: str | None = None
        # The last iteration's.
        self.clips: Clips | None = None

    def prepare(self) -> Compilation | None:
        return self._engine.prepare(self._ids, self.work)

    def prime(self) -> None:
        work = self.work
        with self.target.memory_guard():
            self._generate(_cut(work, _SHORT_FRAMES), lambda: None)
            # Libraries choose their kernels for each length, and the codec needs the most memory.
            codes = self._ids.new_zeros(work.frames, work.rows, len(work.delays))
            musicgen.decode_waveforms(self._model.module, codes.to(self.target.device))

    def probe(self) -> Compilation | None:
        if not isinstance(self._engine, GenerateEngine):
            return super().probe()
        # Its cache grows to the last step.
        self.run(lambda: None)
        return None

    def run(self, stamp: Stamp) -> None:
        self.clips = None
        self.clips = clips = self._generate(self.work, stamp)
        work = self.work
        expected = [work.rows, work.channels, round(work.audio_s * (work.sample_rate or 0))]
        if [*clips.waveforms.shape] != expected:
            raise RuntimeError(f"the codec gave {[*clips.waveforms.shape]} samples, not {expected}")
        if place := first_not_finite([logits.amax(-1) for logits, _ in clips.likeliest]):
            self._fault = (
                f"the logits of row {place[1]} are NaN or infinite at step {place[0]} (both count from 0). "
                "Try a wider --dtype."
            )
        elif not clips.waveforms.isfinite().all():
            self._fault = "the waveform holds NaN or infinite samples. Check the codec's weights."

    def outcome(self) -> Outcome:
        assert self.clips
        work, model, count = self.work, self._model, self.work.checked_steps
        logits, likeliest = (torch.stack(each, 1) for each in zip(*self.clips.likeliest[:count], strict=True))
        output = torch.cat([likeliest, self.clips.codes[:count].transpose(0, 1)], 1).flatten(1)
        # A report seals the ids of a private prompt, but could not seal these.
        is_private = (prompt := self.case_config.request.own_prompt) and not prompt.builtin
        quality = unscored(None if is_private else logits[:, :WINDOW, 0].tolist())
        if self._fault:
            quality = Quality(verdict="fail", reason=self._fault)
        layers = [each for each in model.module.modules() if isinstance(each, WeightOnlyLinear)]
        reads_codes = self._engine.compiles and all(each.reads_codes(work.rows_with_guidance) for each in layers)
        sizes = {"steps": work.output_steps, "audio_frames": work.frames, "rows_with_guidance": work.rows_with_guidance}
        return Outcome(
            work=work,
            observed={**model.observed, **self._engine.observed(), **self._traffic(), **sizes},
            quality=quality,
            warnings=[
                each for each in model.warnings if not (reads_codes and each.code == WarningCode.RESTORED_WEIGHTS)
            ],
            prompt_token_ids=self._ids.tolist(),
            output_token_ids=output.tolist(),
        )

    def release(self) -> None:
        self.clips = None
        self._engine.release()

    def profile(self, mark: Mark) -> str:
        parts, short = iter(PARTS), _cut(self.work, _SHORT_FRAMES)
        mark(next(parts))
        self._generate(short, lambda: mark(next(parts, None)))
        return f"the whole pipeline, on the first {short.frames} of {plural(self.work.frames, 'frame')}"

    def graphs_compiled(self) -> int:
        return self._engine.graphs_compiled()

    def _generate(self, work: MusicWork, stamp: Stamp) -> Clips:
        _seed(self.case_config.request.seed, self.target.device)
        return self._engine.generate(self._ids.to(self.target.device), work, stamp)

    def _traffic(self) -> Observed:
        """What a step must read, on average. The prompt's keys and values are projected only once."""
        work, decoder = self.work, self._model.module.decoder
        unread = ("embed_tokens", "embed_positions", "encoder_attn.k_proj", "encoder_attn.v_proj")
        weights = sum(each.nbytes for name, each in decoder.named_parameters() if not any(map(name.count, unread)))
        entry_bytes = decoder.model.decoder.layer_norm.weight.nbytes
        positions = work.rows_with_guidance * (work.output_steps + 1) / 2 + self._ids.numel()
        return {
            "step_weight_bytes": weights + work.rows * len(work.delays) * entry_bytes,
            "step_kv_bytes": int(2 * decoder.config.num_hidden_layers * positions * entry_bytes),
        }


class MusicWorkload(Workload[MusicRequest, MusicWork]):
    engines = ENGINES
    why_no_engine = (
        "genbench compiles only causal language models for Neuron, and MusicGen is none. Use a GPU or a CPU."
    )

    def __init__(self, case_config: CaseConfig, engine: str, target: Target) -> None:
        super().__init__(case_config, engine, target)
        self._model = musicgen.load_musicgen(case_config, target)
        self.weights_bytes = self._model.weights_bytes
        # An engine keeps its compiled code from one case to the next.
        self._engine = cache(lambda name: ENGINES[name](self._model.module, target))

    def benchmark(self, case_config: CaseConfig, engine: str) -> MusicBenchmark:
        return MusicBenchmark(case_config, self.describe(case_config), self._engine(engine), self._model)

    @classmethod
    def inspect(cls, request: MusicRequest, *, trust_remote_code: bool) -> ModelInfo:
        return musicgen.inspect_musicgen(request.model, request.seed)

    @classmethod
    def describe(cls, case_config: CaseConfig) -> MusicWork:
        request, model = case_config.request_as(MusicRequest), case_config.model
        sizes = musicgen.sound_of(model.source)._asdict()
        for name in ("frame_rate", "codebooks"):
            if (asked := getattr(request, name)) not in (None, sizes[name]):
                flag = "--" + name.replace("_", "-")
                raise BadInput(f"{flag} is {asked:g}, and that of {model.facts.name} is {sizes[name]:g}. Drop it.")
        ids = _prompt_ids(case_config)
        check_prompt_size(case_config.rows, len(ids))
        inputs = {"ids": ids, "seed": request.seed}
        work = cls._work(case_config, inputs, prompt_tokens=len(ids), **sizes)
        return work.model_copy(update={"input_hash": digest(inputs)})

    @classmethod
    def check_supported(cls, case_config: CaseConfig, work: MusicWork) -> None:
        if case_config.quantization not in musicgen.QUANTIZATIONS:
            raise Unsupported(f"genbench does not run MusicGen as {case_config.quantization}. Use int8 or int4.")
        if not (work.frame_rate and work.channels):
            return
        delay, positions = max(work.delays), case_config.model.facts.context_length or 0
        if work.output_steps > positions:
            longest_s = (positions - delay) * 100 // work.frame_rate / 100
            raise Unsupported(
                f"{work.duration_s:g} s take {work.output_steps:,} steps, and the model has {positions:,} positions. "
                f"Ask for a --duration of at most {longest_s:g}."
            )
        if work.frames < delay:
            raise Unsupported(
                f"transformers drops the codebooks' delay under {delay} frames. Ask for a longer --duration."
            )

    @classmethod
    def engine_class(cls, name: str) -> type[MusicEngine]:
        return ENGINES[name]

    @classmethod
    def reference_class(cls) -> type[MusicReference]:
        return MusicReference

    @classmethod
    def scorer(cls, reference: MusicReference, work: MusicWork) -> Callable[..., Scores]:
        return partial(reference.score, work)

    @classmethod
    def import_libraries(cls, case_config: CaseConfig, engine: str, target: Target) -> None:
        musicgen.import_model_code(case_config, target)
        cls.describe(case_config)  # It loads the tokenizer.

    @classmethod
    def render(
        cls, case_config: CaseConfig, target: Target, wav: str | None, *, with_fused: bool
    ) -> tuple[dict[str, bytes], str]:
        case_config, model = case_config.with_batch_size(1), musicgen.load_musicgen(case_config, target)
        work = cls.describe(case_config)
        assert work.sample_rate and work.frame_rate
        work = _cut(work, int(LONGEST_S * work.frame_rate))
        benchmark = MusicBenchmark(case_config, work, EagerEngine(model.module, target), model)
        benchmark.prepare()
        benchmark.run(lambda: None)
        assert benchmark.clips and work.sample_rate
        sound = benchmark.clips.waveforms[0].T
        prompt = case_config.request.own_prompt
        variant = " ".join(each for each in (case_config.dtype, case_config.quantization) if each != "none")
        note = (
            f"It is {work.audio_s:g} s from {f'the prompt {prompt.name!r}' if prompt else 'the built-in prompt'}, "
            f"at guidance scale {work.guidance_scale:g}, made again by eager in {variant}."
        )
        if case_config.model.facts.random_weights:
            note += " Random weights give noise."
        # The codec can overshoot full scale.
        return {"clip": encode_wav((sound / sound.abs().max().clamp_min(1)).numpy(), work.sample_rate)}, note


def _cut(work: MusicWork, frames: int) -> MusicWork:
    """The same work on at most so many frames, or on as few as its delay allows."""
    frames = min(work.frames, max(frames, *work.delays))
    return work.model_copy(update={"duration_s": frames / (work.frame_rate or 1)})


def _seed(seed: int, device: torch.device) -> None:
    """torch.manual_seed would be timed as it looks for every kind of device."""
    generator: Any = torch.cuda if device.type == "cuda" else torch.default_generator
    generator.manual_seed(seed)


def _prompt_ids(case_config: CaseConfig) -> list[int]:
    model, text = case_config.model, case_config.prompt_content
    name, folder, vocabulary = model.facts.name, model.source.folder or "", musicgen.text_vocabulary(model.source)
    if model.facts.random_weights and not has_vocabulary(folder):
        if text:
            raise BadInput(
                f"{name} has no tokenizer to read a prompt with. Put its files beside it, or drop the prompt."
            )
        return seeded_row(f"{case_config.request.seed}:prompt", _SEEDED_TOKENS, vocabulary)
    text = text or DEFAULT_PROMPT
    ids: list[int] = _tokenizer(name, folder).encode(text[:_MOST_CHARACTERS], verbose=False)
    if len(ids) > _MOST_TOKENS or len(text) > _MOST_CHARACTERS:
        prompt = case_config.request.prompt_name
        raise BadInput(f"the prompt {prompt} is over the text encoder's limit of {_MOST_TOKENS} tokens. Shorten it.")
    if not ids or max(ids) >= vocabulary:
        raise ModelUnavailable(f"the tokenizer of {name} does not fit its text encoder. Use the one saved with it.")
    return ids


@cache
def _tokenizer(name: str, folder: str) -> Any:
    return load_tokenizer(name, folder, False)


WORKLOAD = MusicWorkload
