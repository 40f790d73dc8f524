"""The order of the crate's modules, as the table in `src/lib.rs` states it."""

import graphlib
import re

import pytest

from product import ROOT

SOURCE = ROOT / "src"
# Users' own files are local. Everything in an output folder goes through `storage`.
READERS_OF_LOCAL_FILES = {"hash", "paths", "exchange/numpy", "dataset/inputs"}


def module_of(path):
    parts = path.relative_to(SOURCE).with_suffix("").parts
    return parts[:-1] if parts[-1] in ("mod", "lib") else parts


def without_comments(text):
    return re.sub(r"(?m)^\s*//.*$", "", text)


FILES = {module_of(path): without_comments(path.read_text()) for path in SOURCE.rglob("*.rs") if path.stem != "main"}
# A test may use any module.
CODE = {module: text.split("#[cfg(test)]\nmod tests {")[0] for module, text in FILES.items() if "tests" not in module}


def rows():
    table = (SOURCE / "lib.rs").read_text().split("| modules | job |")[1].split("\n//!\n")[0]
    return [re.findall(r"`(\w+)`", line.split("|")[1]) for line in table.splitlines()[2:]]


def leaves(tree):
    """The paths in the tree of a `use`."""
    while match := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        inner = ",".join(match[1] + name.strip() for name in match[2].split(",") if name.strip())
        tree = tree[: match.start()] + inner + tree[match.end() :]
    return [tuple(part for part in path.strip().split("::") if part != "self") for path in tree.split(",")]


def paths_named_by(module, code):
    """Each path into the crate that the code names, from the crate's root."""
    uses = [path for tree in re.findall(r"\buse ([^;]+);", code) for path in leaves(tree)]
    inline = re.findall(r"\b(?:crate|super)(?:::\w+)+", re.sub(r"\buse [^;]+;", "", code))
    for first, *rest in uses + [path.split("::") for path in inline]:
        if first in ("crate", "super"):
            yield (*(module[:-1] if first == "super" else ()), *rest)


def upward_imports(code_of_modules):
    rank = {name: number for number, row in enumerate(rows()) for name in row}
    return [
        f"{'/'.join(module)} imports {path[0]}"
        for module, code in code_of_modules.items()
        for path in paths_named_by(module, code)
        if module and path[0] != module[0] and rank.get(path[0], len(rank)) <= rank[module[0]]
    ]


def file_defining(path):
    """Follows re-exports, so that they hide no cycle."""
    length = max(length for length in range(len(path) + 1) if path[:length] in CODE)
    for tree in re.findall(r"\bpub(?:\(\w+\))? use ([^;]+);", CODE[path[:length]]):
        for exported in leaves(tree):
            if path[length : length + 1] == exported[-1:] and (*path[:length], exported[0]) in CODE:
                return file_defining((*path[:length], *exported))
    return path[:length]


def check_for_cycles(code_of_modules):
    """A file may use the items of a `mod.rs` that it lies under."""
    graph = {}
    for module, code in code_of_modules.items():
        imported = {file_defining(path) for path in paths_named_by(module, code)}
        graph[module] = {other for other in imported if module[: len(other)] != other}
    graphlib.TopologicalSorter(graph).prepare()


def test_the_table_lists_every_module_once():
    assert sorted(name for row in rows() for name in row) == sorted(module[0] for module in FILES if len(module) == 1)


def test_a_module_imports_only_from_the_rows_below_its_own():
    assert upward_imports(CODE) == []
    wrong = {("store", "group"): "use crate::{catalog::Row, field::Grid};", ("field",): "crate::solver::step();"}
    assert upward_imports(wrong) == ["store/group imports catalog", "field imports solver"]


def test_no_files_import_each_other():
    check_for_cycles(CODE)
    with pytest.raises(graphlib.CycleError):
        check_for_cycles(CODE | {("model", "tables"): "use super::ModelFolder;"})


def test_the_command_line_uses_only_the_public_api():
    paths = [path for module, code in CODE.items() if module[:1] == ("cli",) for path in paths_named_by(module, code)]
    outside = [path for path in paths if path[0] != "cli"]
    assert outside and [path for path in outside if path[:1] in FILES] == []


def test_only_storage_and_the_readers_of_users_files_use_the_file_system():
    users = {"/".join(module) for module, code in CODE.items() if re.search(r"\bfs::|\bFile::", code)}
    assert users == READERS_OF_LOCAL_FILES | {"storage/folder", "config/schemas"}
