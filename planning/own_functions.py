"""Which of the loop's functions a script has changed. The planner chooses no technique that would replace one.

A copy of train_ddp.py has its own PLAIN_DDP, so there is nothing to compare with but digests of the source.
"""

import ast
import dis
import hashlib
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from strategy import Strategy

# tests/planning/test_choosing.py prints the new digest when one of these functions changes.
AS_SHIPPED = {
    "build": "cddfb2a6a9e1",
    "batches": "47d81dd17f42",
    "wrap": "62b9a05e5cdb",
    "optimizer": "c26a4261b204",
    "gradients": "338ea0fb884b",
    "clip": "b9bc05ef5223",
    "val_loss": "7bd6b86da8d9",
}


def _source(function: Any) -> str:
    """Without comments, docstring and layout. It is empty for what has no source, such as a partial or a mock."""
    try:
        (tree,) = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body
    except (AttributeError, OSError, SyntaxError, TypeError, ValueError):
        return ""
    if isinstance(tree, ast.FunctionDef) and ast.get_docstring(tree):
        del tree.body[0]
    return "".join(char for char in ast.unparse(tree) if char not in "()")  # Pythons differ in where they put these


def _globals(function: Any) -> dict[str, Any]:
    return getattr(function, "__globals__", {})


def digest(function: Any) -> str:
    """The functions of its own file that it calls count too, as `autocast` does for `gradients`."""
    inner = function
    while _globals(inner).get("__name__", "").startswith("torch.") and hasattr(inner, "__wrapped__"):
        inner = inner.__wrapped__  # from under no_grad; a user's own wrapper is a change
    scope = _globals(inner)
    names = {step.argval for step in dis.get_instructions(inner) if step.opname == "LOAD_GLOBAL"} if scope else set()
    helpers = [scope[name] for name in sorted(names) if _globals(scope.get(name)) is scope]
    return hashlib.sha256("\n".join(map(_source, [inner, *helpers])).encode()).hexdigest()[:12]


def own_functions(strategy: Strategy, loop: Callable[..., Any]) -> list[str]:
    """The entries that are not hometrain's own, and those that the loop has been changed to go around."""
    steps = _source(loop)
    bypassed = [name for name in AS_SHIPPED if name != "val_loss" and f"strategy.{name}" not in steps]
    return [name for name, known in AS_SHIPPED.items() if name in bypassed or digest(getattr(strategy, name)) != known]
