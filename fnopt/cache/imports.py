"""The modules that a Python file imports, as its bytecode names them."""

from __future__ import annotations

import dis
import itertools
import types
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader

_IMPORTING_FUNCTIONS = {"import_module", "__import__"}


def imported_by(package: str, path: str) -> Iterator[str]:
    """Yield the modules that a file of `package` imports, also in functions that have not run yet."""
    loader = SourceFileLoader(package, path)
    try:
        if package == "__main__":  # a script may have any suffix, and Python keeps no bytecode for it
            code = loader.source_to_code(loader.get_data(path), path)
        elif path.endswith(".py") and (cached := loader.get_code(package)):  # much quicker than parsing
            code = cached
        else:
            return
    except SyntaxError:  # the file cannot run, so it imports nothing
        return
    yield from _imports_in(code)


def _imports_in(code: types.CodeType) -> Iterator[str]:
    if dis.opmap["IMPORT_NAME"] in code.co_code[::2]:  # most functions import nothing, and need no closer look
        from modulefinder import ModuleFinder  # a job that has no plugin does without it

        yield from (details[1] for kind, details in ModuleFinder().scan_opcodes(code) if kind == "absolute_import")
    if not _IMPORTING_FUNCTIONS.isdisjoint(code.co_names):
        yield from _imports_by_call(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _imports_in(constant)


def _imports_by_call(code: types.CodeType) -> Iterator[str]:
    """Yield the names in calls such as `import_module("helper")`. A name that is computed cannot be found."""
    named = (each for each in dis.get_instructions(code) if isinstance(each.argval, str))
    for function, argument in itertools.pairwise(named):
        is_call = function.argval in _IMPORTING_FUNCTIONS and argument.opname == "LOAD_CONST"
        if is_call and argument.argval[:1].isidentifier():  # and not relative
            yield argument.argval
