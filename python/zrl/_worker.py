"""The process that a rank starts when its recipe names Python code. Its standard input is the channel."""

import os
import queue
import socket

from ._host.calls import Host
from ._signals import handling_stop_signals

POLL_SECONDS = 0.05


def main() -> None:
    # The channel moves away from standard input, which the user's code and its subprocesses may read.
    channel = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    host = Host()
    receiving = host.attach(channel)
    while receiving.is_alive():
        try:
            call = host.calls.get(timeout=POLL_SECONDS)
        except queue.Empty:
            continue
        host.answer(call)
    host.close()


if __name__ == "__main__":
    # A scheduler signals every process of a job, and this one must live until the run is saved.
    with handling_stop_signals(lambda _: None):
        main()
