"""zrl's exceptions, and the tracebacks of the user's code that go into their messages."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ._forks import ending_forks

PACKAGE = Path(__file__).parent


class Error(Exception):
    """Something failed while zrl ran. If the user's own function raised, its exception is the `__cause__`."""

    __module__ = "zrl"


class InputError(Error, ValueError):
    """The recipe, the data or an argument is wrong. The command line exits with status 2 for these."""

    __module__ = "zrl"


class Abandoned(BaseException):
    """Ends a function whose time is up. It is no `Exception`, so that the function does not catch it."""


@contextmanager
def blaming(culprit: str, kind: type[Error] = Error) -> Iterator[None]:
    """Turns whatever the user's code raises into an error that names `culprit` and shows the traceback."""
    try:
        with ending_forks():
            yield
    except Abandoned:
        raise
    except BaseException as error:
        raise kind(f"{culprit} failed:\n{users_traceback(error)}") from error


def users_traceback(error: BaseException) -> str:
    described = traceback.TracebackException.from_exception(error)
    described.stack = users_frames(described.stack)
    return "".join(described.format()).rstrip()


def users_frames(frames: Iterable[traceback.FrameSummary]) -> traceback.StackSummary:
    """Returns the frames that come after the last of zrl's own, which are those of the user's code."""
    kept: list[traceback.FrameSummary] = []
    for frame in frames:
        kept = [] if Path(frame.filename).is_relative_to(PACKAGE) else [*kept, frame]
    return traceback.StackSummary.from_list(kept)
