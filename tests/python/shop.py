"""A tool, and a tiny model that has learnt to call it."""

import itertools
from pathlib import Path

from support import assistant, recipe, user

import zrl
from zrl import tool_schema

PRICES = {"tea": "3", "jam": "5 a jar"}
ROWS = [{"prompt": user(f"Order {n}."), "number": n} for n in range(4)]


def price(item: str) -> str:
    """Looks up.

    Args:
        item: A name.
    """
    return PRICES[item]


def call(name, item):
    function = {"name": name, "arguments": {"item": item}}
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}


def result(text):
    return {"role": "tool", "name": "price", "content": text}


def train_shopper(folder):
    """Returns a model that calls `price` for one or two items, one of which is unknown, and then answers."""
    import trl

    error = str({"error": "'ice'"})
    openings = [
        [call("price", "tea"), result("3")],
        [call("price", "jam"), result("5 a jar")],
        [call("price", "ice"), result(error), call("price", "tea"), result("3")],
    ]
    rows = [
        {"messages": [*row["prompt"], *opening, *assistant(answer)], "tools": [tool_schema(price)]}
        for row, opening, answer in itertools.product(
            ROWS, openings, ["Yes.", "<think>\nDear.\n</think>\n\nNo, thanks."]
        )
    ]
    settings = recipe(
        # TRL reads calls only for the templates that it knows.
        data={"template": Path(trl.__file__).parent / "chat_templates/qwen2_5.jinja", "shuffle": True},
        train={"batch_size": 8, "max_steps": 400},
        optimizer={"lr": 1e-2, "epsilon": 1e-8, "schedule": "linear"},
        output={"dir": folder},
    )
    return str(zrl.train("sft", settings, data=rows).model)
