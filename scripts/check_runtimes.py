"""Loads a run's exports in Ollama and llama.cpp, and compares their prompts and greedy answers with zrl's.

`ollama` and `llama-server` must be on PATH. Install conda-forge's packages into two environments, since
their ggml libraries clash. Everything is in fp32. Ollama has no route that returns a prompt's tokens,
so its prompts are compared by their text and by their number of tokens.
"""

import argparse
import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from .running import ZRL, output_of

MAX_TOKENS = 48
Chat = list[dict[str, str]]


def turns(*texts: str, system: str | None = None) -> Chat:
    chat = [{"role": ["user", "assistant"][at % 2], "content": text} for at, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *chat] if system else chat


# Digits, indentation, blank lines and other scripts are where the rules for splitting text differ.
CHATS = [
    turns("Why is the sky blue?"),
    turns("Name three rivers in Europe."),
    turns("What is 1234 + 5678?"),
    turns("Write a short poem about rain."),
    turns("How do I boil an egg?"),
    turns("Who wrote 'Moby-Dick', and when?"),
    turns("What does this do?\n\ndef f(n):\n    return n * 2\n"),
    turns("Translate into English: ¿Dónde está la estación?"),
    turns("What does 你好 mean?"),
    turns("I'm tired and I can't sleep. What should I do?"),
    turns("Is 3.14 greater than 3.2?"),
    turns("List the steps:\n1. mix\n2. bake\n\nWhat comes third?"),
    turns("Describe this emoji: 🙂"),
    turns("Explain what {{ .Prompt }} means in a template."),
    turns("What is a prime number?", system="Answer in one sentence."),
    turns("Recommend a book.", system="You are a librarian.\n\nBe brief."),
    turns("Hello!", "Hello! How can I help?", "Tell me about Mars."),
    turns("My name is Ada.", "Nice to meet you, Ada.", "What is my name?"),
    turns("Pick a colour.", "Green.", "Why?", "It is calm.", "Pick another."),
    turns("What is 2 + 2?", "4", "And times 10?", system="You are a calculator."),
]


def post(url: str, body: dict[str, Any] | None = None) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode() if body else None)
    request.add_header("Content-Type", "application/json")
    with urllib.request.urlopen(request, timeout=600) as reply:
        return json.load(reply)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def serving(command: list[str], ready_url: str, environment: dict[str, str] | None = None) -> Iterator[None]:
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as own:
        try:
            for _ in range(240):
                try:
                    urllib.request.urlopen(ready_url, timeout=5).close()
                    break
                except OSError:
                    time.sleep(0.5)
            yield
        finally:
            own.terminate()


def own_answers(run: Path) -> list[tuple[list[int], str]]:
    """Returns the prompt's tokens and the greedy answer that `zrl serve` gives for each chat."""
    address = f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as folder:
        settings = ["--set=train.precision=fp32", f"--set=output.dir={folder}"]
        with serving([ZRL, "serve", str(run), f"--listen={address}", *settings], f"http://{address}/health"):
            model = post(f"http://{address}/v1/models")["data"][-1]["id"]
            fields = {"model": model, "temperature": 0, "max_tokens": MAX_TOKENS, "return_token_ids": True}
            url = f"http://{address}/v1/chat/completions"
            choices = [post(url, {**fields, "messages": chat})["choices"][0] for chat in CHATS]
    return [(choice["prompt_token_ids"], choice["message"]["content"]) for choice in choices]


def llama_cpp_answers(export: Path) -> list[tuple[list[int], str]]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = ["llama-server", "--jinja", "--model", str(export / "model.gguf"), "--port", str(port)]
    answers = []
    with serving(command, f"{url}/health"):
        for chat in CHATS:
            text = post(f"{url}/apply-template", {"messages": chat})["prompt"]
            tokens = post(f"{url}/tokenize", {"content": text, "add_special": True})["tokens"]
            fields = {"messages": chat, "temperature": 0, "max_tokens": MAX_TOKENS}
            reply = post(f"{url}/v1/chat/completions", fields)
            assert reply["usage"]["prompt_tokens"] == len(tokens)
            answers.append((tokens, reply["choices"][0]["message"]["content"]))
    return answers


def ollama_answers(export: Path) -> list[tuple[tuple[str, int], str]]:
    """Returns the prompt's text and number of tokens, and the greedy answer, for each chat."""
    address = f"127.0.0.1:{free_port()}"
    answers = []
    with tempfile.TemporaryDirectory() as home:
        environment = {**os.environ, "HOME": home, "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
        environment["OLLAMA_MODELS"] = f"{home}/models"
        with serving(["ollama", "serve"], f"http://{address}/api/version", environment):
            output_of(["ollama", "create", "tuned", "--file", str(export / "Modelfile")], environment)
            for chat in CHATS:
                fields = {"model": "tuned", "messages": chat, "stream": False}
                shown = post(f"http://{address}/api/chat", {**fields, "_debug_render_only": True})
                options = {"temperature": 0, "num_predict": MAX_TOKENS}
                reply = post(f"http://{address}/api/chat", {**fields, "options": options})
                prompt = (shown["_debug_info"]["rendered_template"], reply["prompt_eval_count"])
                answers.append((prompt, reply["message"]["content"]))
    return answers


def report(name: str, ours: list[tuple[Any, str]], theirs: list[tuple[Any, str]]) -> None:
    pairs = list(zip(ours, theirs, strict=True))
    prompts = sum(one[0] == other[0] for one, other in pairs)
    answers = sum(one[1].strip() == other[1].strip() for one, other in pairs)
    print(f"{name}: {prompts} of {len(pairs)} prompts and {answers} answers are zrl's", flush=True)
    for chat, (one, other) in zip(CHATS, pairs, strict=True):
        if one[0] != other[0] or one[1].strip() != other[1].strip():
            print(f"  {chat[-1]['content']!r}\n    zrl: {one}\n    {name}: {other}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the output folder of a run")
    parser.add_argument("--converter", required=True, help="a checkout of llama.cpp")
    args = parser.parse_args()
    ours = own_answers(args.run)
    with tempfile.TemporaryDirectory() as scratch:

        def export(name: str, runtime: str, *options: str) -> Path:
            output = Path(scratch, name)
            output_of(
                [
                    ZRL,
                    "export",
                    str(args.run),
                    f"--for={runtime}",
                    "--dtype=fp32",
                    f"--output={output}",
                    *options,
                ]
            )
            return output

        converter = f"--converter={args.converter}"
        report("llama.cpp", ours, llama_cpp_answers(export("gguf", "llama.cpp", converter)))
        tokenizer = Tokenizer.from_file(str(args.run / "model/tokenizer.json"))
        counted = [((tokenizer.decode(ids, skip_special_tokens=False), len(ids)), text) for ids, text in ours]
        report("Ollama", counted, ollama_answers(export("converted", "ollama", converter)))
        report("Ollama with its own converter", counted, ollama_answers(export("plain", "ollama")))


if __name__ == "__main__":
    main()
