"""Runs the scripts that tests/cli asks for, each in a fork, so that transformers is imported only once.

Standard input is a listening Unix socket, and the argument is the id of the tests' process. A request is a
line of JSON with `folder` and `argv`. Its reply has the script's `stdout`, and its `failure` or null.
"""

import contextlib
import io
import json
import os
import runpy
import signal
import socket
import struct
import sys
import traceback

import peft  # noqa: F401
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: F401
from trl import GRPOTrainer  # noqa: F401

SECONDS_FOR_A_SCRIPT = 180


def answer(connection):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.alarm(SECONDS_FOR_A_SCRIPT)
    # Any user can reach a socket with an abstract name.
    _, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    assert user == os.getuid()
    request = json.loads(connection.makefile().readline())
    os.chdir(request["folder"])
    sys.argv = request["argv"]
    stdout, stderr, failure = io.StringIO(), io.StringIO(), None
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except BaseException as error:
            if not isinstance(error, SystemExit) or error.code:
                failure = stderr.getvalue() + traceback.format_exc()
    connection.sendall(json.dumps({"stdout": stdout.getvalue(), "failure": failure}).encode())


def serve(tests_process):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(fileno=sys.stdin.fileno())
    listener.settimeout(1)
    while os.getppid() == tests_process:
        with contextlib.suppress(TimeoutError), listener.accept()[0] as connection:
            if os.fork() == 0:
                try:
                    answer(connection)
                finally:
                    os._exit(0)


serve(int(sys.argv[1]))
