"""Runs a loss that is written in torch, and finds its gradient with respect to the token log-probs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._errors import Error, blaming

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Batch:
    """One micro-batch of a step, as a loss gets it. All tensors are fp32 and on the CPU.

    An example is a pair in DPO, and a completion anywhere else. The loss returns one value for each. Which
    examples share a micro-batch depends on the ranks and the memory, so a value should depend on no other.

    Attributes:
        logprobs: The policy's log-probs of each completion's trained tokens, a pair's chosen completion
            before its rejected one. The gradient flows through these.
        reference_logprobs: The same from the reference. The list is empty if the run has no reference.
        rows: Each example's row in the data, counted from 0.
        old_logprobs: In GRPO, the policy's log-probs at the step's first update.
        advantages: In GRPO, the advantage of each completion.
        labels: In KTO, whether each completion is desirable.
    """

    logprobs: list[torch.Tensor]
    reference_logprobs: list[torch.Tensor]
    rows: list[int]
    old_logprobs: list[torch.Tensor]
    advantages: list[float]
    labels: list[bool]


def differentiate(loss: Callable[[Batch], torch.Tensor], call: dict[str, Any]) -> dict[str, Any]:
    """Returns each example's loss and, if the call asks for it, the gradient of their sum."""
    # Importing torch takes seconds, which a run without a Python loss need not spend.
    import torch

    def flat(name: str) -> torch.Tensor:
        values = [math.nan if value is None else value for value in call[name]]
        return torch.tensor(values, dtype=torch.float32, device="cpu")

    def by_completion(name: str) -> list[torch.Tensor]:
        return [] if call[name] is None else list(flat(name).split(call["lengths"]))

    # The caller may have turned gradients off, for code of its own.
    with torch.inference_mode(False), torch.set_grad_enabled(call["needs_gradient"]):
        tokens = flat("logprobs").requires_grad_(call["needs_gradient"])
        batch = Batch(
            logprobs=list(tokens.split(call["lengths"])),
            reference_logprobs=by_completion("reference_logprobs"),
            rows=list(call["rows"]),
            old_logprobs=by_completion("old_logprobs"),
            advantages=call["advantages"] or [],
            labels=call["labels"] or [],
        )
        with blaming("the loss"):
            values = loss(batch)

        wanted = (len(call["rows"]),)
        if not isinstance(values, torch.Tensor) or values.shape != wanted:
            got = (
                f"the shape {tuple(values.shape)}" if isinstance(values, torch.Tensor) else f"{values!r:.60}"
            )
            raise Error(
                f"the loss must return a tensor of the shape {wanted}, with a value for each example, "
                f"and returned {got}"
            )
        if not call["needs_gradient"]:
            return {"values": finite_or_none(values), "gradient": []}
        gradient = None
        if values.requires_grad:
            with blaming("the loss's backward pass"):
                (gradient,) = torch.autograd.grad(values.sum(), tokens, allow_unused=True)
        if gradient is None:
            raise Error("the loss does not depend on batch.logprobs, so it has no gradient")
        return {"values": finite_or_none(values), "gradient": finite_or_none(gradient)}


def finite_or_none(values: torch.Tensor) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.detach().float().tolist()]
