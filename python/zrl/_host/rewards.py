"""Calls reward functions as TRL's `GRPOTrainer` does."""

import inspect
import itertools
import math
import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Any

from .._data import as_json
from .._errors import Error, blaming
from .._functions import accepted_by
from .event_loop import EventLoop
from .running import TimeLimit, result_of

# These are the names that zrl writes to metrics.jsonl in GRPO. A resume takes any line with a name that
# begins with `eval_` for an evaluation.
ZRLS_METRICS = re.compile(
    r"step|epoch|examples|loss|aux_loss|grad_norm|learning_rate|seconds|tokens_per_second|mfu|skipped"
    r"|reward|reward_std|frac_reward_zero_std|entropy|kl|cispo_clip_ratio|rewards/.+/mean|eval_.*"
    r"|completions/((mean|min|max)_(terminated_)?length|clipped_ratio)|tools/\w+_frequency"
    r"|(clip_ratio|sampling|dynamic_sampling)/.+"
)
LOGGED_PREFIX = "logged/"
# An endless generator is read no further than this many values for each completion.
MOST_VALUES_READ = 100
# These can be iterated, but not as one value for each completion in order.
NOT_LISTS = (str, bytes, bytearray, Mapping, Set)


class RewardLog:
    """Collects what the functions pass to `log_metric` and `log_extra`."""

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._metrics: dict[str, list[float]] = {}
        self._columns: dict[str, list[Any]] = {}

    def log_metric(self, name: str, value: float) -> None:
        name = LOGGED_PREFIX + name if ZRLS_METRICS.fullmatch(str(name)) else str(name)
        if math.isfinite(value):
            self._metrics.setdefault(name, []).append(float(value))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        if isinstance(values, NOT_LISTS):
            raise TypeError(
                f"log_extra got {values!r:.60}, and needs a list with a value for each completion"
            )
        if len(values) != self._samples:
            raise ValueError(f"log_extra got {len(values)} values for {self._samples} completions")
        self._columns[str(column)] = as_json(list(values), convert_other=str)

    def of_sample(self, index: int) -> dict[str, Any]:
        return {
            "metrics": {name: statistics.fmean(values) for name, values in self._metrics.items()},
            "columns": {name: values[index] for name, values in self._columns.items()},
        }


def grade(
    functions: Mapping[str, Callable[..., Any]],
    samples: list[dict[str, Any]],
    further: dict[str, Any],
    loop: EventLoop,
    limit: TimeLimit,
) -> list[dict[str, Any]]:
    """Returns each sample's value from each function. `further` has keyword arguments that no row gives."""
    log = RewardLog(len(samples))
    names = dict.fromkeys(name for sample in samples for name in sample["columns"])
    keywords: dict[str, Any] = {name: [sample["columns"].get(name) for sample in samples] for name in names}
    keywords.update(
        further,
        prompts=[sample["prompt"] for sample in samples],
        completions=[completion_of(sample) for sample in samples],
        completion_ids=[sample["completion_ids"] for sample in samples],
        trainer_state=SimpleNamespace(**further["trainer_state"]),
        log_metric=log.log_metric,
        log_extra=log.log_extra,
    )

    results = {}
    running = {}
    for name, function in functions.items():
        limit.watch(f"the reward `{name}`")
        with blaming(f"the reward `{name}`"):
            results[name] = function(**accepted_by(function, keywords))
        if inspect.isawaitable(results[name]):
            running[name] = loop.start(results[name])
    for name, future in running.items():
        limit.watch(f"the reward `{name}`", results[name])
        with blaming(f"the reward `{name}`"):
            results[name] = result_of(future)

    for name, result in results.items():
        # A generator's code only runs now, so it needs the same care as the call.
        if isinstance(result, Iterator):
            limit.watch(f"the reward `{name}`")
            with blaming(f"the reward `{name}`"):
                results[name] = list(itertools.islice(result, MOST_VALUES_READ * len(samples)))

    columns = [checked(name, result, len(samples)) for name, result in results.items()]
    return [
        {"values": values, "logged": log.of_sample(index)}
        for index, values in enumerate(zip(*columns, strict=True))
    ]


def completion_of(sample: dict[str, Any]) -> Any:
    """Returns the completion in the form of its prompt: as text, or as a list of messages."""
    if isinstance(sample["prompt"], str):
        return sample["completion"]
    reasoning = {key: sample[key] for key in ["reasoning_content"] if key in sample}
    return sample.get("messages") or [{"role": "assistant", "content": sample["completion"], **reasoning}]


def as_numbers(result: Any) -> list[float]:
    # Iterating over a frame gives the names of its columns.
    if isinstance(result, NOT_LISTS) or hasattr(result, "columns"):
        raise TypeError
    values = list(result)
    # `float` would parse a text, as when a function returns the completions or their answers.
    if any(isinstance(value, NOT_LISTS) for value in values):
        raise TypeError
    return [math.nan if value is None else float(value) for value in values]


def checked(name: str, result: Any, samples: int) -> list[float | None]:
    """Returns a function's rewards as numbers. As in TRL, NaN means what `None` means."""
    try:
        values = as_numbers(result)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        wanted = "a list with a number or None for each completion"
        raise Error(f"the reward `{name}` returned {result!r:.80}, which is not {wanted}") from None
    if len(values) != samples:
        raise Error(f"the reward `{name}` returned {len(values)} rewards for {samples} completions")
    if any(map(math.isinf, values)):
        raise Error(f"the reward `{name}` returned an infinite reward")
    return [None if math.isnan(value) else value for value in values]
