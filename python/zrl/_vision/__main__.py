"""Answers a rank's calls about images. Its standard input is the channel."""

import os
import socket
from typing import Any

from .._channel import Call, Connection
from .._errors import Error, InputError
from .._signals import handling_stop_signals


class Handlers:
    def __init__(self) -> None:
        self._processor: Any = None
        self._towers: dict[str, Any] = {}

    def answer(self, call: Call) -> Any:
        try:
            import torch
            import torchvision  # noqa: F401

            from .processor import Processor
            from .tower import Tower
        except ImportError as error:
            raise InputError(
                f"images need further packages ({error}). Run: pip install 'zrl[vision]'"
            ) from None

        arguments = call.arguments
        torch.set_num_threads(arguments["threads"])
        self._processor = self._processor or Processor(**arguments["processor"])
        if call.name == "describe_images":
            return self._processor.describe(arguments["images"])

        key = arguments["tower"].pop("key")
        if key not in self._towers:
            self._towers[key] = Tower(**arguments["tower"])
        for inputs, path in zip(
            self._processor.inputs(arguments["images"]), arguments["outputs"], strict=True
        ):
            self._towers[key].embed(inputs).view(torch.uint8).numpy().tofile(path)
        return None


def main() -> None:
    # All files are on this machine already, and the rank shows the progress.
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
    handlers = Handlers()
    for call in Connection(socket.socket(fileno=os.dup(0))).calls():
        try:
            call.reply(handlers.answer(call))
        except Error as error:
            call.fail(error)
        except Exception as error:
            call.fail(Error(f"transformers has failed on an image: {error!r}"))
    # Nothing is left to write, and torch takes a second to shut down.
    os._exit(0)


if __name__ == "__main__":
    # A scheduler signals every process of a job, and this one must live until the run is saved.
    with handling_stop_signals(lambda _: None):
        main()
