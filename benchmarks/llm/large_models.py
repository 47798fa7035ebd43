"""The `llm-large` suite: models of a billion parameters and every packed type, against llama.cpp."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from benchmarks import THREADS
from benchmarks.llm import workloads
from benchmarks.llm.gguf_files import GRANITE, QWEN3_5, SMOLLM2_1_7B, SMOLLM2_135M, LanguageModel, gguf_path
from benchmarks.llm.llama_cpp_baseline import SETTINGS, LlamaCpp, Setting
from benchmarks.llm.workloads import BASELINE, CAPACITY, LONG_CONTEXT, PROMPT, STEPS, WINDOW, Engine
from benchmarks.onnx_runtimes import SHOAL
from benchmarks.report import PERCENT, RATIO, Metric, Row, Table, milliseconds
from benchmarks.timing import Runner, TimingConfig, time_interleaved
from shoal.formats import gguf
from shoal.formats.quantization_mixes import find_mix
from shoal.ir.block_formats import BLOCK_FORMATS
from shoal.llm import gguf_conversion

_MAIN_KIND = "Q4_K_M"
_PREFILL_ROUNDS, _DECODE_ROUNDS = 3, 5
_TUNING_STEPS = 4
_MAX_STEP_COSTS = {1: None, 2: None, 3: None, 4: 1.5, 8: 2.2, 16: None}
"""The numbers of rows in a step, and the most that each may cost relative to one row."""
_MIXES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "MXFP4": "MXFP4_MOE"}
"""llama.cpp's name for a mix whose main type is this one, where the two names differ."""
_SPEED_NOTE = (
    f"Tokens a second. Each round of decoding adds {STEPS} tokens to the context. llama.cpp runs in the best "
    f"of {len(SETTINGS)} settings, which short trials on the {_MAIN_KIND} file find. GB/s count "
    "the weights alone."
)


def run(config: TimingConfig) -> Iterator[Table]:
    """A quick run puts SmolLM2-135M in the place of SmolLM2-1.7B, and leaves out the other models."""
    for name, part in PARTS.items():
        if not (config.quick and name in ("granite", "qwen3.5")):
            yield part(config)


def _smollm2(config: TimingConfig) -> Table:
    targets = {_MAIN_KIND: (2, 1.5)} | ({} if config.quick else {"IQ4_XS": (2, 1.5), "Q8_0": (1.8, 1.35)})
    return _speed_table(_dense_model(config), targets, config)


def _long_context(config: TimingConfig) -> Table:
    model = _dense_model(config)
    row = _speed(model, _MAIN_KIND, "decode", LONG_CONTEXT, 3, config)
    return Table(f"{model.name} in a long context", _SPEED_NOTE, [row])


def _rows(config: TimingConfig) -> Table:
    path = gguf_path(_MAIN_KIND, model := _dense_model(config))
    _, runner, tokens = workloads.open_model(path)
    with contextlib.closing(LlamaCpp(path, CAPACITY, _best_setting(model, "decode", PROMPT))) as baseline:
        engines: dict[str, Engine] = {SHOAL: runner, BASELINE: baseline}
        # At a few positions, such as the first, llama.cpp is itself far from the logits of the dequantised
        # model. So only the last row is compared with it, and shorter steps must repeat Shoal's own rows.
        ours, theirs = (engine.all_logits(tokens[: max(_MAX_STEP_COSTS)]) for engine in engines.values())
        workloads.check_logits([ours[-1], theirs[-1]])
        if any((runner.all_logits(tokens[:count]) != ours[:count]).any() for count in _MAX_STEP_COSTS):
            raise SystemExit("a row's logits depend on how many rows the step has")
        runners: dict[str, Runner] = {
            f"{name} {count}": functools.partial(engine.all_logits, tokens[:count])
            for count in _MAX_STEP_COSTS
            for name, engine in engines.items()
        }
        seconds = time_interleaved(runners, config._replace(seconds=config.seconds / 4, pause=0.05))
    return Table(
        f"A step of {model.name} {_MAIN_KIND} on a few rows",
        "Milliseconds for the logits of every row, from an empty KV cache.",
        [
            {
                "Rows": str(count),
                **milliseconds({name: seconds[f"{name} {count}"] for name in engines}),
                "Shoal's cost over one row": Metric(
                    seconds[f"{SHOAL} {count}"] / seconds[f"{SHOAL} 1"], RATIO, at_most=limit
                ),
            }
            for count, limit in _MAX_STEP_COSTS.items()
        ],
    )


def _perplexity(config: TimingConfig) -> Table:
    def row(format: str) -> Row:
        path = gguf_path(_MIXES.get(format, format), pure=True)
        weights = gguf.read_shards(str(path))[1].values()
        exercised = sum(math.prod(weight.shape) for weight in weights if weight.format == format)
        if not exercised:
            raise SystemExit(f"llama.cpp left no tensor of {path} in {format}")
        share = Metric(exercised / sum(math.prod(weight.shape) for weight in weights), PERCENT)
        return {"Type": format, "Share": share, **workloads.perplexities(path, 1 if config.quick else 4)}

    return Table(
        f"Perplexity of {SMOLLM2_135M.name} in each packed type",
        f"On Python's language reference, in windows of {WINDOW} tokens. The files come from `llama-quantize "
        "--pure`. The share is that of the weights which have the type: blocks of 256 fit only the MLPs' "
        "down projections, and the other matrices then fall back to a type with blocks of 32.",
        [row(format) for format in (["Q4_K"] if config.quick else BLOCK_FORMATS)],
    )


def _quantizer(config: TimingConfig) -> Table:
    def row(mix: str) -> Row:
        with tempfile.TemporaryDirectory() as folder:
            paths = Path(folder, "model.gguf"), gguf_path(mix)
            gguf_conversion.quantize(SMOLLM2_135M.repository, str(paths[0]), find_mix(mix), THREADS)
            ours, theirs = (workloads.baseline_perplexity(path, 1 if config.quick else 8) for path in paths)
        return {
            "Mix": mix,
            "shoal quantize": Metric(ours, "{:.3f}"),
            "llama-quantize": Metric(theirs, "{:.3f}"),
            "Excess": Metric(ours / theirs - 1, "{:.2%}", at_most=0.01),
        }

    note = "The perplexity, in llama.cpp, of the file that each quantiser writes."
    return Table(f"Quantising {SMOLLM2_135M.name}", note, [row(_MAIN_KIND)])


PARTS: dict[str, Callable[[TimingConfig], Table]] = {
    "smollm2": _smollm2,
    "long-context": _long_context,
    "rows": _rows,
    "granite": lambda config: _speed_table(GRANITE, {_MAIN_KIND: (2.2, 1.25)}, config),
    "qwen3.5": lambda config: _speed_table(QWEN3_5, {_MAIN_KIND: (1.2, 1.2)}, config),
    "perplexity": _perplexity,
    "quantizer": _quantizer,
}
"""The suite's tables. The command line can choose one, as in `llm-large:granite`."""


def _dense_model(config: TimingConfig) -> LanguageModel:
    return SMOLLM2_135M if config.quick else SMOLLM2_1_7B


def _speed_table(
    model: LanguageModel, targets: Mapping[str, tuple[float, float]], config: TimingConfig
) -> Table:
    """The speeds of a model's files. `targets` has each file's least speedups in prefill and in decode."""
    rows = [
        _speed(model, kind, work, PROMPT, target, config)
        for kind, pair in targets.items()
        for work, target in zip(("prefill", "decode"), pair)
    ]
    return Table(model.name, _SPEED_NOTE, rows)


_open_model = functools.lru_cache(1)(workloads.open_model)


def _speed(
    model: LanguageModel, kind: str, work: str, length: int, target: float, config: TimingConfig
) -> Row:
    path, setting = gguf_path(kind, model), _best_setting(model, work, length)
    loaded, runner, tokens = _open_model(path)
    is_decode = work == "decode"
    with contextlib.closing(LlamaCpp(path, CAPACITY, setting)) as baseline:
        engines: dict[str, Engine] = {SHOAL: runner, BASELINE: baseline}
        workloads.check_logits([x.next_logits(tokens[:length], reuse=False)[0] for x in engines.values()])
        runners = {name: _runner(engine, work, tokens, length, STEPS) for name, engine in engines.items()}
        rounds = min(config.rounds, _DECODE_ROUNDS if is_decode else _PREFILL_ROUNDS)
        seconds = time_interleaved(runners, config._replace(rounds=rounds, seconds=0))  # one call a round
    label, count = (f"decode after {length:,}", STEPS) if is_decode else (f"prefill of {length}", length)
    is_headline = kind == _MAIN_KIND and not model.random_config
    headline = f"{model.name} {kind}, {label}, over llama.cpp" if is_headline else ""
    return {
        "File": kind,
        "Work": label,
        **{name: Metric(count / time) for name, time in seconds.items()},
        "Its best setting": str(setting),
        "Speed over llama.cpp": Metric(
            seconds[BASELINE] / seconds[SHOAL], RATIO, at_least=target, headline=headline
        ),
        "GB/s": Metric(loaded.bytes_per_token * count / seconds[SHOAL] / 1e9) if is_decode else "",
    }


def _runner(engine: Engine, work: str, tokens: list[int], length: int, steps: int) -> Runner:
    """Each call of a decode goes on where the last one stopped, since recurrent state cannot be rewound."""
    if work == "prefill":
        return functools.partial(workloads.prefill, engine, tokens, length)
    starts = itertools.count(length, steps)
    return lambda: workloads.decode(engine, tokens, next(starts), steps)


@functools.cache
def _best_setting(model: LanguageModel, work: str, length: int) -> Setting:
    """llama.cpp's fastest setting. The settings concern only attention, so one file stands for the others."""
    tokens = list(range(CAPACITY))
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(contextlib.closing(LlamaCpp(gguf_path(_MAIN_KIND, model), WINDOW)))
        engine.all_logits(tokens[:2])  # the first run maps the weights into memory
        trials = {str(x): stack.enter_context(engine.trial(CAPACITY, x, length)) for x in SETTINGS}
        runners = {
            name: _runner(trial, work, tokens, length, _TUNING_STEPS) for name, trial in trials.items()
        }
        rounds = 1 if work == "prefill" else 3
        seconds = time_interleaved(runners, TimingConfig(rounds, seconds=0, pause=0.05))
    return min(SETTINGS, key=lambda setting: seconds[str(setting)])
