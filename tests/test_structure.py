"""The layout of the repository: modules import each other in one direction only, no unit test is
left out of the build, and links lead somewhere. Cargo itself refuses a cycle between crates.
"""

import graphlib
import re
from pathlib import Path

import pytest

CRATES = sorted((Path(__file__).parents[1] / "crates").iterdir())
USE = re.compile(r"^\s*(pub(?:\(\w+\))? )?use ([^;]+);", re.MULTILINE)
INLINE_PATH = re.compile(r"(?<![\w:])(?:crate|super)(?:::\w+)+")


def paths_of(tree):
    """Expands `a::{b, c::{d}}` to `a::b` and `a::c::d`."""
    tree = " ".join(tree.split())
    while group := re.search(r"((?:\w+::)+)\{([^{}]*)\}", tree):
        members = [group[1] + name.strip() for name in group[2].split(",") if name.strip()]
        tree = tree[: group.start()] + ",".join(members) + tree[group.end() :]
    return [path.removesuffix("::self") for path in tree.split(",")]


def modules_of(source):
    """Each module's code, without comments and tests, by its path from the crate's root."""
    modules = {}
    for file in source.rglob("*.rs"):
        path = file.relative_to(source).with_suffix("").parts
        code = re.sub(r"//.*", "", file.read_text().split("#[cfg(test)]\nmod ")[0])
        modules[path[:-1] if path[-1] in ("lib", "mod") else path] = code
    return modules


def dependencies(modules):
    """Yields each module with another that defines something it uses, through any re-export."""

    def absolute(path, module):
        names = path.split(" as ")[0].split("::")
        if names[0] == "crate":
            return tuple(names[1:])
        if names[0] not in ("self", "super") and (*module, names[0]) not in modules:
            return None
        parents = names.count("super")
        return (*module[: len(module) - parents], *names[parents + names.count("self") :])

    imported = {
        (*module, re.split(r"::| as ", path)[-1]): absolute(path, module)
        for module, code in modules.items()
        for _, tree in USE.findall(code)
        for path in paths_of(tree)
    }

    def home(item):
        depth = max(depth for depth in range(len(item) + 1) if item[:depth] in modules)
        if depth == len(item) or item[: depth + 1] not in imported:
            return item[:depth]
        original = imported[item[: depth + 1]]
        return original and home(original)

    for module, code in modules.items():
        used = [path for public, tree in USE.findall(code) if not public for path in paths_of(tree)]
        for path in used + INLINE_PATH.findall(USE.sub("", code)):
            if (item := absolute(path, module)) and (other := home(item)) is not None:
                yield module, other


def find_cycle(modules):
    """A cycle among siblings, or through the crate's root. A folder's own module and its children
    are one unit, so they may use each other.
    """
    graph = graphlib.TopologicalSorter()
    for module, other in dependencies(modules):
        shared = range(min(len(module), len(other)))
        differences = [index for index in shared if module[index] != other[index]]
        if differences or (module == ()) != (other == ()):
            depth = min(differences, default=0) + 1
            graph.add("::".join(module[:depth]), "::".join(other[:depth]))
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_a_cycle_is_found_through_a_re_export():
    modules = {(): "pub use b::B;", ("a",): "use crate::B;", ("b",): "", ("b", "c"): ""}
    assert find_cycle(modules) is None
    assert set(find_cycle(modules | {("b", "c"): "use crate::a::{A, f};"})) == {"a", "b"}


@pytest.mark.parametrize("crate", CRATES, ids=lambda crate: crate.name)
def test_no_modules_import_each_other(crate):
    assert find_cycle(modules_of(crate / "src")) is None


@pytest.mark.parametrize("crate", CRATES, ids=lambda crate: crate.name)
def test_unit_tests_are_built(crate):
    has_tests = any("#[test]" in file.read_text() for file in (crate / "src").rglob("*.rs"))
    is_left_out = re.search(
        r"^\[lib\]\n(.+\n)*test = false", (crate / "Cargo.toml").read_text(), re.M
    )
    assert not (has_tests and is_left_out)


def test_the_manual_links_to_files_that_exist():
    root = CRATES[0].parents[1]
    pages = [*root.glob("*.md"), *root.glob("docs/*.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    ]
    assert len(links) > 100
    assert [link for link in links if not link.exists()] == []
