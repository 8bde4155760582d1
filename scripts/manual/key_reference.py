"""Writes docs/keys.md from `zrl schema`, whose descriptions are the doc comments in src/recipe/."""

import argparse
import json
import textwrap
from pathlib import Path
from typing import Any

from ..running import ZRL, output_of

PAGE = Path("docs/keys.md")
INTRODUCTION = """\
<!-- `make docs` writes this page from the doc comments in src/recipe/. Edit those. -->
# Recipe keys

A recipe is a TOML file with these sections. Only `model.path` and `data.train` are required. Each key is
shown with its default, and any other is unset or empty unless its text gives one.
`--set section.key=value` overrides any of them."""

Node = dict[str, Any]


class Schema:
    def __init__(self, root: Node) -> None:
        self.root = root

    def forms(self, node: Node) -> list[Node]:
        """Returns each form that a value may take, with references followed and lists opened."""
        if "$ref" in node:
            return self.forms(self.root["definitions"][node["$ref"].rsplit("/", 1)[1]])
        parts = [*node.get("allOf", []), *node.get("anyOf", []), *node.get("oneOf", [])]
        if "items" in node:
            parts.append(node["items"])
        return [form for part in parts for form in self.forms(part)] or [node]

    def keys(self, node: Node) -> Node:
        """Returns the keys of a table, or of each table in a list."""
        return {key: value for form in self.forms(node) for key, value in form.get("properties", {}).items()}

    def words(self, node: Node) -> list[str]:
        forms = self.forms(node)
        words = [word for form in forms for word in form.get("enum", [form.get("const")])]
        return [word for word in dict.fromkeys(words) if isinstance(word, str)]

    def entry(self, name: str, node: Node, depth: int = 0) -> list[str]:
        """Returns a key as an item of a list, with any keys of its own below it."""
        default = node.get("default")
        has_default = default not in (None, "", []) and not isinstance(default, dict)
        title = f"{name} = {as_toml(default)}" if has_default else name
        forms = self.forms(node)
        text = node.get("description") or forms[0].get("description")
        if not text:
            raise SystemExit(f"the key {name} has no doc comment")
        if any(word not in text for word in self.words(node)):
            text += " It takes " + ", ".join(f'`"{word}"`' for word in self.words(node)) + "."
        lines = wrapped(f"**`{title}`**: {text}", "  " * depth + "- ")
        for key, child in self.keys(node).items():
            lines += self.entry(key, child, depth + 1)
        return lines

    def section(self, name: str) -> str:
        node = self.root["properties"][name]
        keys = self.keys(node)
        lines = [f"## `[{name}]`", ""]
        description = node.get("description") or self.forms(node)[0].get("description", "")
        model_keys = self.keys(self.root["properties"]["model"])
        if name != "model" and "path" in keys:
            shared = ", ".join(f"`{key}`" for key in keys if key in model_keys)
            description += f" These keys mean what they do in [`[model]`](#model): {shared}."
            keys = {key: value for key, value in keys.items() if key not in model_keys}
        if description:
            lines += [*wrapped(description), ""]
        for key, child in keys.items():
            lines += self.entry(key, child)
        return "\n".join(lines).rstrip()


def as_toml(default: Any) -> str:
    """Writes a default as users would. Only sizes, which the schema gives in bytes, are this round."""
    for unit, size in [("GiB", 2**30), ("MiB", 2**20)]:
        if isinstance(default, int) and default and default % size == 0:
            return f'"{default // size}{unit}"'
    return json.dumps(default)


def wrapped(text: str, marker: str = "") -> list[str]:
    return textwrap.wrap(
        " ".join(text.split()),
        width=120,
        initial_indent=marker,
        subsequent_indent=" " * len(marker),
        break_on_hyphens=False,
        break_long_words=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the page is out of date")
    checks = parser.parse_args().check
    schema = Schema(json.loads(output_of([ZRL, "schema"])))
    page = "\n\n".join([INTRODUCTION, *map(schema.section, schema.root["properties"])]) + "\n"
    if not checks:
        PAGE.write_text(page)
    elif PAGE.read_text() != page:
        raise SystemExit(f"{PAGE} is out of date: run make docs")


if __name__ == "__main__":
    main()
