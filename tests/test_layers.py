import ast
from pathlib import Path

import fnopt

LAYERS = [
    "model",
    "kernels",
    "graph",
    "runtime",
    "cache edits verify rewrite",
    "passes",
    "jobs rules backend",
    "cli testing",
]
"""From the bottom up, above the core. Those of one layer do not import one another."""
HEIGHTS = {package: height for height, layer in enumerate(LAYERS, start=1) for package in layer.split()}


def imports(node):
    """The modules that it imports at run time."""
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def test_imports_point_down():
    root = Path(fnopt.__file__).parent
    edges = {
        (path.relative_to(root).parts[0].removesuffix(".py"), module.split(".")[1])
        for path in root.rglob("*.py")
        for module in imports(ast.parse(path.read_text(encoding="utf-8")))
        if module.startswith("fnopt.") and path.name != "__main__.py"
    }
    assert ("cli", "jobs") in edges
    assert [(a, b) for a, b in edges if a != b and b in HEIGHTS and HEIGHTS[b] >= HEIGHTS.get(a, 0)] == []


def test_no_family_of_rules_imports_another():
    families = list(Path(fnopt.__file__).parent.glob("passes/standard/rules/[a-z]*.py"))
    imported = {module for path in families for module in imports(ast.parse(path.read_text(encoding="utf-8")))}
    assert "fnopt.rewrite.rule.rule" in imported
    assert [module for module in imported if module.startswith("fnopt.passes.standard.rules.")] == []
