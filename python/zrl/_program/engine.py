"""`zrl.Engine`, for a training loop of one's own."""

import math
import numbers
import os
import time
import weakref
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._channel import Call
from .._data import as_json
from .._errors import Error, InputError
from .._host.loss import Batch
from .commands import as_flags
from .engine_folder import EngineFolder
from .job import Job
from .recipe import Recipe, recipe_arguments

# A prompt is a text, a list of messages, or a list of token ids.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]


@dataclass(frozen=True)
class Sample:
    """A prompt and a completion as tokens. Only the completion's tokens get log-probs.

    Attributes:
        prompt_ids: The prompt's tokens, with those of the chat template.
        completion_ids: The completion's tokens, with the one that ended it.
        text: The completion without special tokens.
        finished: False if sampling ended at `max_tokens`.
        logprobs: The sampler's log-prob of each token. It is empty if the completion was not sampled.
        messages: With tools, the model's and the tools' messages. `text` is then that of the last turn.
        tool_mask: With tools, 1 for each token of the completion that the model wrote, and 0 for each of a
            tool's. Only the model's tokens get log-probs.
    """

    prompt_ids: list[int]
    completion_ids: list[int]
    text: str = ""
    finished: bool = True
    logprobs: list[float] = field(default_factory=list)
    messages: list[dict[str, Any]] = field(default_factory=list)
    tool_mask: list[int] = field(default_factory=list)


class Engine:
    """A model that stays loaded and sharded over its ranks, with its AdamW state.

    It reads a recipe's `[model]`, `[lora]`, `[reference]`, `[generation]` and `[optimizer]`, and resumes from
    the latest checkpoint in `output.dir`. Without that key it starts fresh, in a new folder. Use it in a
    `with` block. A Ctrl-C takes effect once the current call has ended, so the engine can still save.

    Attributes:
        steps: The number of optimizer steps so far, with those from before a resume.
        folder: The folder that `save` and `log` write to. To resume, pass it as `output.dir`.
    """

    def __init__(
        self, recipe: Recipe, *, ranks: int | None = None, overrides: Mapping[str, Any] | None = None
    ) -> None:
        self.steps = 0
        output = EngineFolder(recipe, overrides or {})
        self.folder = output.path
        self._must_announce_folder = output.is_new
        # A new folder that nothing is saved or logged in is removed, so the steps' metrics wait until then.
        self._keeps_folder = not output.is_new
        self._unwritten: list[tuple[int, dict[str, float]]] = []
        self._loss = 0.0
        self._job = Job()
        self._close_job = weakref.finalize(self, close_job, self._job, output)
        # The ranks ask for each request, and this is their call that waits for the next one.
        self._waiting: Call | None = None
        try:
            keys = [overrides or {}, {"output.dir": output.path if output.is_new else None}]
            arguments = recipe_arguments(recipe, keys, self._job.folder, self._job.host.functions)
            self._job.start(["engine", *as_flags(ranks=ranks), *arguments])
            self._next_outcome()
        except BaseException:
            self._close_job()
            raise
        self._step_began = time.monotonic()

    def sample(
        self,
        prompts: Sequence[Prompt],
        samples: int = 1,
        *,
        seed: int | None = None,
        tools: Sequence[Callable[..., Any]] = (),
        max_turns: int | None = None,
        **generation: Any,
    ) -> list[Sample]:
        """Returns `samples` completions for each prompt, prompt after prompt.

        Without a `seed`, each call draws anew, and a resumed loop repeats the draws of an unbroken one.
        `generation` overrides keys of `[generation]`, as in `temperature=0`.

        With `tools`, each sample is an episode as in GRPO, of at most `max_turns` turns of the model's.
        """
        if not all(map(callable, listed(tools))):
            raise InputError("each of the tools must be a function")
        names = [self._job.host.functions.replace(f"tool_{index}", tool) for index, tool in enumerate(tools)]
        keys = {f"generation.{name}": value for name, value in generation.items()}
        lines = self._request(
            "sample",
            prompts=listed(prompts),
            samples=samples,
            seed=seed,
            generation=keys,
            tools=names,
            max_turns=max_turns,
        )
        return [Sample(**line) for line in lines]

    def encode(self, prompts: Sequence[Prompt], completions: Sequence[str]) -> list[Sample]:
        """Tokenises prompts, which are texts or messages, and their completions as `zrl sft` does."""
        if len(listed(prompts)) != len(listed(completions)):
            raise InputError(f"there are {len(prompts)} prompts, but {len(completions)} completions")
        lines = self._request("encode", prompts=list(prompts), completions=list(completions))
        return [Sample(**line, text=text) for line, text in zip(lines, completions, strict=True)]

    def logprobs(self, samples: Sequence[Sample], *, reference: bool = False) -> list[list[float]]:
        """Returns the model's log-prob of each token of each completion, with no gradient.

        With `reference`, they are those of the recipe's `[reference]`, which by default is the model as it
        was before any training. That is loaded on first use, and shares the base of a LoRA policy.
        """
        return self._request("logprobs", sequences=sequences_of(samples), reference=reference)

    def forward_backward(
        self,
        samples: Sequence[Sample],
        loss: Callable[[Batch], Any],
        group_size: int = 1,
        *,
        reference: bool = False,
    ) -> float:
        """Adds the gradient of the mean of `loss` over `samples` to the model's, and returns that mean.

        `loss` is called for each micro-batch, and `batch.rows` are indices into `samples`. If it raises, the
        gradients since the last step are cleared.

        Each `group_size` consecutive samples stay together and in order in one micro-batch. A loss that
        compares samples needs this, as one over pairs does with `group_size=2`.

        With `reference`, the loss also gets `batch.reference_logprobs`.
        """
        if not isinstance(group_size, numbers.Integral) or group_size < 1:
            raise InputError(f"group_size is {group_size!r:.40}, and must be a whole number of 1 or more")
        if len(samples) % group_size:
            raise InputError(f"{len(samples)} samples cannot be divided into groups of {group_size}")
        name = self._job.host.functions.replace("loss", loss)
        sequences = sequences_of(samples)
        mean = self._request(
            "forward_backward",
            sequences=sequences,
            loss=name,
            group_size=int(group_size),
            reference=reference,
        )
        mean = math.nan if mean is None else mean
        self._loss += mean
        return mean

    def step(self, lr: float | None = None) -> float:
        """Applies and clears the gradients, and returns their norm. If that is NaN, nothing was updated.

        `lr` replaces `optimizer.lr` for this step. No schedule applies.
        """
        if lr is not None and not math.isfinite(lr):
            raise InputError(f"the learning rate is {lr}")
        metrics = self._request("step", lr=lr)
        began, self._step_began = self._step_began, time.monotonic()
        loss, self._loss = self._loss, 0.0
        self._write({"loss": loss, **metrics, "seconds": self._step_began - began})
        return math.nan if metrics["grad_norm"] is None else metrics["grad_norm"]

    def log(self, metrics: Mapping[str, float] | None = None, /, **named: float) -> None:
        """Adds numbers to metrics.jsonl in `folder`, under the current step, for `zrl report` to draw.

        Each step's loss, gradient norm, learning rate and seconds are there already.
        """
        try:
            line = {str(name): float(value) for name, value in {**(metrics or {}), **named}.items()}
        except (TypeError, ValueError) as error:
            raise InputError(f"each metric must be one number: {error}") from None
        if "step" in line:
            raise InputError("a metric cannot be called `step`, since each line has the engine's own")
        self._keeps_folder = True
        self._write(line)

    def save(self) -> None:
        """Writes a checkpoint. The latest two are kept, and resume on any number of ranks."""
        self._request("save")
        # Before the first step there is nothing to save.
        self._keeps_folder |= self.steps > 0
        self._write({})
        if self._must_announce_folder and self.steps > 0:
            self._must_announce_folder = False
            self._job.note(f"saved to {self.folder}. To resume from there, set output.dir to that folder")

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the model or its adapter as a Hugging Face folder, and returns that folder."""
        path = Path(folder).absolute()
        self._request("export", folder=str(path))
        return path

    def close(self) -> None:
        """Ends the ranks. Steps since the last `save` are lost."""
        try:
            if waiting := self._take_waiting():
                waiting.reply({"method": "close"})
                self._job.wait()
        finally:
            self._close_job()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _write(self, metrics: dict[str, Any]) -> None:
        # JSON has no NaN or infinity.
        if finite := {name: own for name, own in metrics.items() if own is not None and math.isfinite(own)}:
            self._unwritten.append((self.steps, finite))
        if self._keeps_folder and self._unwritten:
            lines, self._unwritten = self._unwritten, []
            self._request("log", lines=lines)

    def _request(self, method: str, **arguments: Any) -> Any:
        request = as_json({"method": method, **arguments})
        with self._job.stopping_on_signals(lambda: None):
            waiting = self._take_waiting()
            if waiting is None:
                raise Error("this engine is closed, busy with another call, or belongs to a parent process")
            waiting.reply(request)
            return self._next_outcome()

    def _take_waiting(self) -> Call | None:
        waiting = None if self._job.is_inherited() else self._waiting
        self._waiting = None
        return waiting

    def _next_outcome(self) -> Any:
        self._waiting = self._job.serve_until("next_request")
        if self._waiting is None:
            self._job.wait()
            raise Error("the engine has ended")
        outcome = self._waiting.arguments
        self.steps = outcome["steps"]
        if "error" in outcome:
            raise self._job.error(outcome["error"], outcome["is_input"])
        return outcome["result"]


def close_job(job: Job, output: EngineFolder) -> None:
    job.close()
    if not job.is_inherited():
        output.remove_if_unused()


def listed(items: Sequence[Any]) -> list[Any]:
    if isinstance(items, str):
        raise InputError(f"{items!r:.40} is one text, where a list of them is needed")
    if isinstance(items, Mapping | Set):
        raise InputError(f"{items!r:.40} is a {type(items).__name__}, where a list is needed")
    return list(items)


def sequences_of(samples: Sequence[Sample]) -> list[dict[str, Any]]:
    if not samples:
        raise InputError("the list of samples is empty")
    return [
        {"prompt_ids": own.prompt_ids, "completion_ids": own.completion_ids, "tool_mask": own.tool_mask}
        for own in samples
    ]
