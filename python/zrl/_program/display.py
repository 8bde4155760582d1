"""Shows the program's messages and progress on Python's standard error, which a notebook displays."""

import sys
from typing import Any

ERROR_PREFIX = "error: "
# This is the time between two updates of a bar in a log file, which keeps each of them.
LOG_SECONDS = 10.0
# A task other than training gets a bar only if it takes this long.
DELAY_SECONDS = 1.0


class Display:
    def __init__(self) -> None:
        # Only a caller needs tqdm, so the import waits for one.
        from tqdm import tqdm

        self._tqdm = tqdm
        self._bars: dict[str, Any] = {}
        # An error's lines are held back, since they will be the message of an exception.
        self._error: list[str] = []

    def message(self, text: str) -> None:
        if text.startswith(ERROR_PREFIX):
            self._show_held_lines()
        if self._error or text.startswith(ERROR_PREFIX):
            self._error.append(text)
        else:
            self._write(text)

    def progress(self, task: str, done: int, total: int, detail: str) -> None:
        self._show_held_lines()
        is_training = task == "training"
        if task not in self._bars:
            is_live = sys.stderr.isatty() or "ipykernel" in sys.modules
            self._bars[task] = self._tqdm(
                desc=task,
                initial=done,
                total=total or None,
                unit="step" if is_training else "it",
                leave=is_training,
                # A notebook cannot move its cursor up, so every bar is drawn on the current line.
                position=0,
                delay=0 if is_training else DELAY_SECONDS,
                mininterval=0.1 if is_live else LOG_SECONDS,
            )
        bar = self._bars[task]
        bar.total = total or None
        bar.set_postfix_str(detail, refresh=False)
        bar.update(done - bar.n)
        if done == total:
            self._bars.pop(task).close()

    def take_error(self) -> str:
        message = "\n".join(self._error).removeprefix(ERROR_PREFIX)
        self._error.clear()
        return message

    def close(self) -> None:
        while self._bars:
            self._bars.popitem()[1].close()
        self._show_held_lines()

    def _show_held_lines(self) -> None:
        """The work went on, so the lines were not zrl's error. A reward program may have printed them."""
        for line in self._error:
            self._write(line)
        self._error.clear()

    def _write(self, text: str) -> None:
        try:
            self._tqdm.write(text, file=sys.stderr)
        except OSError:
            # A run must outlive its terminal.
            pass
