"""Calls reward functions as TRL's `GRPOTrainer` does."""

import inspect
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from ._data import as_json
from ._errors import Error, blaming
from ._functions import accepted_by
from ._running import EventLoop, TimeLimit, result_of


class RewardLog:
    """Collects what the functions pass to `log_metric` and `log_extra`."""

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._metrics: dict[str, list[float]] = {}
        self._columns: dict[str, list[Any]] = {}

    def log_metric(self, name: str, value: float) -> None:
        if math.isfinite(value):
            self._metrics.setdefault(str(name), []).append(float(value))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        if len(values) != self._samples:
            raise ValueError(f"log_extra got {len(values)} values for {self._samples} completions")
        self._columns[str(column)] = as_json(list(values))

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

    columns = [checked(name, result, len(samples)) for name, result in results.items()]
    return [
        {"values": values, "logged": log.of_sample(index)}
        for index, values in enumerate(zip(*columns, strict=True))
    ]


def completion_of(sample: dict[str, Any]) -> Any:
    """Returns the completion in the form of its prompt: as text, or as a list of messages."""
    if isinstance(sample["prompt"], str):
        return sample["completion"]
    return sample.get("messages") or [{"role": "assistant", "content": sample["completion"]}]


def checked(name: str, result: Any, samples: int) -> list[float | None]:
    """Returns a function's rewards as numbers. As in TRL, NaN means what `None` means."""
    try:
        values = [math.nan if value is None else float(value) for value in result]
    except (TypeError, ValueError, OverflowError):
        wanted = "a list with a number or None for each completion"
        raise Error(f"the reward `{name}` returned {result!r:.80}, which is not {wanted}") from None
    if len(values) != samples:
        raise Error(f"the reward `{name}` returned {len(values)} rewards for {samples} completions")
    if any(map(math.isinf, values)):
        raise Error(f"the reward `{name}` returned an infinite reward")
    return [None if math.isnan(value) else value for value in values]
