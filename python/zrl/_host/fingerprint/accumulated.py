"""Tells the state that a function accumulates from a change that the user makes.

A memo dict, a counter and a sweep's `config["beta"] = beta` all change a variable's digest. The difference is
when: zrl takes the digests before and after each run, and a change between those two is the function's own.
While such a variable stays as the run left it, it keeps the digest that it had before. So a second call in
one process finds the same run, and so does a new process, whose memo is empty again.
"""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# Only this many changed variables are remembered, and the oldest are forgotten first.
MOST_CHANGES = 100_000


@dataclass(frozen=True)
class Variable:
    """A global, a captured variable, a bound argument or an attribute.

    Attributes:
        anchor: The object by which a later run knows this variable. For a container that is the container
            itself, which a sweep's functions may share. For a number or a text it is the variable's owner.
    """

    name: str
    anchor: Any
    digest: str


@dataclass(frozen=True)
class Change:
    before: str | None
    after: str
    anchor: Callable[[], Any] | None


# The keys are the anchor's id and the variable's name. No anchor is kept alive, since it may be a model.
changes: dict[tuple[int, str], Change] = {}


class RunState:
    """The digests that the variables of one run's functions had when it began."""

    def __init__(self) -> None:
        self.has_ended = False
        # Each owner is kept with its digests, so that no other object takes its id during the run.
        self._first: dict[tuple[int, int], tuple[Any, dict[str, str]]] = {}

    def digests(self, owner: Any, allowance: int, variables: list[Variable]) -> dict[str, str]:
        """Returns the digests of an owner's variables, without what any run has accumulated in them."""
        key = (id(owner), allowance)
        if self.has_ended and key in self._first:
            first = self._first[key][1]
            for variable in variables:
                remember(variable, first.get(variable.name))
            return first
        digests = {own.name: digest for own in variables if (digest := original_digest(own)) is not None}
        if not self.has_ended:
            self._first.setdefault(key, (owner, digests))
        return digests


def remember(variable: Variable, before: str | None) -> None:
    """`before` is None for a variable that the run has created."""
    key = (id(variable.anchor), variable.name)
    changes.pop(key, None)
    if variable.digest != before:
        anchor = None
        with contextlib.suppress(TypeError):
            anchor = weakref.ref(variable.anchor)
        changes[key] = Change(before, variable.digest, anchor)
    if len(changes) > MOST_CHANGES:
        del changes[next(iter(changes))]


def original_digest(variable: Variable) -> str | None:
    change = changes.get((id(variable.anchor), variable.name))
    if change is None or change.after != variable.digest:
        return variable.digest
    # An anchor that has been freed may have left its id to another object.
    is_same_anchor = change.anchor is None or change.anchor() is variable.anchor
    return change.before if is_same_anchor else variable.digest
