import ast
import graphlib
from pathlib import Path

import fnopt

ROOT = Path(fnopt.__file__).parent
LAYERS = [
    "model",
    "kernels",
    "graph",
    "runtime",
    "cache edits verify rewrite",
    "rules",
    "passes",
    "jobs backend",
    "cli testing",
]
"""From the bottom up, above the core. Those of one layer do not import one another."""
HEIGHTS = {package: height for height, layer in enumerate(LAYERS, start=1) for package in layer.split()}
MODULES = {
    ".".join(("fnopt", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imports(node, *, for_types):
    if isinstance(node, ast.ImportFrom):
        full_names = (f"{node.module}.{alias.name}" for alias in node.names)
        yield from (name if name in MODULES else node.module for name in full_names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif for_types or not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child, for_types=for_types)


def import_graph(*, for_types):
    """The modules of fnopt that each of its modules imports, also inside functions."""
    trees = {name: ast.parse(path.read_text(encoding="utf-8")) for name, path in MODULES.items()}
    return {name: set(imports(tree, for_types=for_types)) & MODULES.keys() for name, tree in trees.items()}


def package_of(module):
    is_core = module in ("fnopt", "fnopt.passes.sequence")  # the registry builds sequences
    return "core" if is_core else module.split(".")[1]


def test_imports_point_down():
    graph = import_graph(for_types=False)
    edges = {(package_of(a), package_of(b)) for a in graph.keys() - {"fnopt.__main__"} for b in graph[a]}
    assert ("cli", "jobs") in edges
    assert [(a, b) for a, b in edges if a != b and b in HEIGHTS and HEIGHTS[b] >= HEIGHTS.get(a, 0)] == []


def test_no_modules_import_one_another_in_a_circle_even_for_types():
    graph = import_graph(for_types=True)
    assert "fnopt.outcome" in graph["fnopt.errors"]
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which lists the circle


def test_no_family_of_rules_imports_another():
    graph, prefix = import_graph(for_types=False), "fnopt.passes.standard.rules."
    imported = {module for name in graph if name.startswith(prefix) for module in graph[name]}
    assert "fnopt.rewrite.rule" in imported
    assert [module for module in imported if module.startswith(prefix)] == []
