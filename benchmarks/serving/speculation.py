"""Times greedy decoding with and without drafts, on an edit of a given text and on ordinary chat."""

from __future__ import annotations

import functools
import inspect
import textwrap
from collections.abc import Sequence

from benchmarks import THREADS
from benchmarks.llm.gguf_files import SMOLLM2_1_7B, SMOLLM2_135M, gguf_path
from benchmarks.report import RATIO, Metric, Row, Table
from benchmarks.serving.clients import alternate
from benchmarks.timing import TimingConfig
from shoal import llm

_KIND, _MAX_TOKENS, _ROUNDS = "Q8_0", 128, 3
_PLAIN, _LOOKUP, _DRAFT = "Plain", "Lookup", "Draft model"
_LETTER = (
    "Dear Ms. Alvarez, thank you for you're letter of the ninth of March. We have looked into the delay to "
    "your order, and found that the parcel was sent to our northern depot by mistake. It left their this "
    "morning, and should reach you within three working days. We will refund the cost of delivery, and have "
    "added a voucher for ten pounds to you're account. Please accept our apologies for the trouble."
)
TASKS = {
    "Editing": [
        f"Correct the spelling of this letter. Reply with the corrected letter only.\n\n{_LETTER}",
        "Rename the argument `text` to `source` in this function. Reply with the code only.\n\n"
        f"```python\n{inspect.getsource(textwrap.indent)}```",
    ],
    "Chat": [
        "Why is the sky blue?",
        "Give me some advice for my first week in a new job.",
        "Explain the difference between a process and a thread.",
    ],
}
_TARGETS = {("Editing", _LOOKUP): 1.8, ("Chat", _DRAFT): 1.3}
_MIN_SPEEDUP = 0.97


def table(config: TimingConfig) -> Table:
    main = SMOLLM2_135M if config.quick else SMOLLM2_1_7B
    load = functools.partial(llm.load, gguf_path(_KIND, main), "cpu", THREADS)
    models = {_PLAIN: load(speculate=False), _LOOKUP: load(), _DRAFT: load(draft=gguf_path(_KIND))}
    rows: list[Row] = []
    for task, prompts in TASKS.items():
        replies: dict[str, set[str]] = {prompt: set() for prompt in prompts}
        trials = {name: functools.partial(_rate, model, replies) for name, model in models.items()}
        rates = {name: x for name, (x,) in alternate(trials, 1 if config.quick else _ROUNDS).items()}
        if any(len(texts) > 1 for texts in replies.values()):
            raise SystemExit("drafts changed a reply")
        rows.append({"Task": task} | {name: Metric(rate) for name, rate in rates.items()})
        for name in (_LOOKUP, _DRAFT):
            target = _TARGETS.get((task, name), _MIN_SPEEDUP)
            rows[-1][f"{name}'s speedup"] = Metric(rates[name] / rates[_PLAIN], RATIO, at_least=target)
    note = (
        f"Greedy decoding, in tokens a second. The draft model is {SMOLLM2_135M.name}. All replies are equal."
    )
    return Table(f"Speculation on {main.name} {_KIND}", note, rows)


def _rate(model: llm.Model, replies: dict[str, set[str]]) -> Sequence[float]:
    """Answer each prompt, add the answer to its set, and return the rate of decoding."""
    usages = []
    for prompt, texts in replies.items():
        texts.add("".join(model.chat([{"role": "user", "content": prompt}], max_tokens=_MAX_TOKENS)))
        usages.append(model.usage)
    return [sum(x.decode_steps for x in usages) / sum(x.decode_seconds for x in usages)]
