"""Checks that the imports of src/ point down the layers, and that no files import each other in a cycle.

The layers are the rows of the table in docs/architecture.md. A name is traced through re-exports to the
file that defines it. Tests may import anything. No folder may have more than 16 source files at its top.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Module = tuple[str, ...]
COMMENT_OR_LITERAL = re.compile(r'//[^\n]*|r(#+)".*?"\1|"(?:\\.|[^"\\])*"|\'(?:\\.|[^\'\\])\'', re.S)
# A restricted visibility names a module without depending on it.
VISIBILITY = re.compile(r"pub\(in [^)]*\)")
USE = re.compile(r"^\s*(pub(?:\([^)]*\))? )?use ([^;]+);", re.M)
MOST_FILES = 16
SOURCE_SUFFIXES = {".rs", ".py", ".sh", ".c", ".cc", ".cpp", ".h", ".cu"}


def read_modules(source: Path) -> dict[Module, str]:
    """Returns each file's code, without comments, literals and tests."""
    modules = {}
    for file in source.rglob("*.rs"):
        parts = file.relative_to(source).with_suffix("").parts
        if not {"tests", "testing", "main"} & set(parts):
            code = COMMENT_OR_LITERAL.sub("", file.read_text()).split("#[cfg(test)]\nmod tests {")[0]
            modules[parts[:-1] if parts[-1] in ("mod", "lib") else parts] = code
    return modules


def paths_in(tree: str) -> Iterator[tuple[Module, str]]:
    """Expands a `use` tree into paths, each with the name that it binds."""
    prefixes: list[Module] = [()]
    for path, alias, delimiter in re.findall(r"([\w:*]*)(?:\s+as\s+(\w+))?\s*([{},]|$)", tree):
        parts = prefixes[-1] + tuple(part for part in path.split("::") if part not in ("", "self"))
        if delimiter == "{":
            prefixes.append(parts)
        elif path:
            yield parts, alias or parts[-1]
        if delimiter == "}":
            prefixes.pop()


class Crate:
    def __init__(self, source: Path) -> None:
        self.code = read_modules(source)
        self.uses = {
            module: [(bool(public), *use) for public, tree in USE.findall(code) for use in paths_in(tree)]
            for module, code in self.code.items()
        }

    def definer(self, module: Module, path: Module) -> Module | None:
        """Returns the module that defines `path` as `module` sees it, or None for another crate's."""
        if not path or path[0] == "*":
            return module
        name, rest = path[0], path[1:]
        if name in ("crate", "super"):
            return self.definer(module[:-1] if name == "super" else (), rest)
        if (*module, name) in self.code and (rest or not self.imports(module, name)):
            return self.definer((*module, name), rest)
        if re.search(rf"\b(struct|enum|trait|type|const|static|fn|macro_rules!) {name}\b", self.code[module]):
            return module
        if imported := self.imports(module, name):
            return self.definer(module, imported + rest) if imported[0] != name else None
        globs = [glob for _, glob, bound in self.uses[module] if bound == "*" and name[0].isupper()]
        for glob in globs:
            parent = None if glob[0][0].isupper() else self.definer(module, glob)
            if parent and re.search(rf"\b{name}\b", self.code[parent]):
                return parent
        # A macro such as `section!` may define it.
        return module if re.search(rf"\b{name} \{{", self.code[module]) else None

    def imports(self, module: Module, name: str) -> Module | None:
        return next((path for _, path, bound in self.uses[module] if bound == name), None)

    def dependencies(self, module: Module) -> set[Module]:
        body = USE.sub("", self.code[module])
        words = set(re.findall(r"\w+", body))
        paths = [path for public, path, name in self.uses[module] if not public or name in words]
        paths += [
            tuple(path.split("::"))
            for path in re.findall(r"(?<![\w:])[a-z_]\w*(?:::\w+)+", VISIBILITY.sub("", body))
        ]
        return {self.definer(module, path) for path in paths} - {None, module}


def read_layers(page: Path) -> dict[str, int]:
    """Returns each top-level module's row in the table, the highest layer first."""
    table = page.read_text().split("## Layers")[1].split("\n## ")[0]
    cells = [row.split("|")[1] for row in table.splitlines() if row.startswith("| `")]
    return {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)(?:/|\.rs)`", cell)}


def crowded_folders(root: Path) -> Iterator[str]:
    files = [file for top in ("src", "python", "scripts", "tests") for file in (root / top).rglob("*")]
    for folder, count in Counter(file.parent for file in files if file.suffix in SOURCE_SUFFIXES).items():
        if count > MOST_FILES:
            yield f"{folder} has {count} source files: file them by subject, at most {MOST_FILES} in a folder"


def faults(root: Path) -> Iterator[str]:
    yield from crowded_folders(root)
    crate, layers = Crate(root / "src"), read_layers(root / "docs/architecture.md")
    graph = {module: crate.dependencies(module) - {()} for module in crate.code if module}
    for missing in sorted({module[0] for module in graph} - set(layers)):
        yield f"{missing} is missing from the table of layers in docs/architecture.md"
    for module, dependencies in sorted(graph.items()):
        for other in sorted(dependencies):
            if other[0] != module[0] and layers.get(other[0], len(layers)) <= layers.get(module[0], -1):
                yield f"{'::'.join(module)} imports {'::'.join(other)}, which is not in a lower layer"

    # Sibling folders must not import each other either, so each depth is checked with the folders as nodes.
    for depth in range(1, max(map(len, graph)) + 1):
        nodes: dict[Module, set[Module]] = {}
        for module, dependencies in graph.items():
            nodes.setdefault(module[:depth], set()).update(other[:depth] for other in dependencies)
        for node, others in nodes.items():
            others.discard(node)
        while True:
            try:
                TopologicalSorter(nodes).prepare()
                break
            except CycleError as error:
                cycle = error.args[1][::-1]
                yield "import cycle: " + " -> ".join("::".join(module) for module in cycle)
                nodes[cycle[0]].discard(cycle[1])


if __name__ == "__main__":
    found = sorted(set(faults(Path(sys.argv[1] if len(sys.argv) > 1 else "."))))
    sys.exit("\n".join(found) or None)
