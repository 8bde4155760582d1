"""Keeps a process that the user's code has forked from going on as a second copy of zrl."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn


@contextmanager
def ending_forks() -> Iterator[None]:
    """Ends a child that is forked in the block when it leaves the block, so that only the parent answers."""
    parent = os.getpid()
    try:
        yield
    except BaseException as error:
        if os.getpid() != parent:
            end_child(error)
        raise
    if os.getpid() != parent:
        end_child(SystemExit())


def end_child(error: BaseException) -> NoReturn:
    """Exits with the status that a script would have, but runs none of the parent's exit handlers."""
    status = 1
    with suppress(BaseException):
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            status = (error.code or 0) % 256
        else:
            traceback.print_exception(error)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
