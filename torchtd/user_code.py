"""Loading what a user names as `file.py:name` or `module:name`, and explaining its errors."""

import importlib.util
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from torchtd.errors import UsageError, unknown

_NOT_THE_USERS = str(Path(__file__).parent) + os.sep, "<frozen", os.path.dirname(os.__file__)


def load(kind: str, reference: str) -> Any:
    """The thing that `reference` names. `kind` is what errors call it, such as "rule"."""
    module, _, name = reference.rpartition(":")
    contents = names_in(module, f"the {kind} {reference}")
    if name not in contents:
        raise unknown(
            f"{kind} in {module}", name, filter(lambda k: callable(contents[k]), contents)
        )
    return contents[name]


def names_in(module: str, wanted: str, afresh: bool = True) -> dict[str, Any]:
    """The names in a file or a module. Run `afresh` from its source, no edit to it is missed."""
    is_path = module.endswith(".py")
    path = Path(module).expanduser()
    folder = os.path.abspath(path.parent if is_path else os.curdir)
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        if is_path:
            return _run(path, path.stem)
        spec = importlib.util.find_spec(module) if afresh and module != "__main__" else None
        # A package's own file only gathers names, and a running script must not start again.
        if spec and spec.submodule_search_locations is None and str(spec.origin).endswith(".py"):
            return _run(Path(str(spec.origin)), module)
        return vars(importlib.import_module(module))
    except Exception as error:
        raise UsageError(f"Cannot load {wanted}: {explain(error)}") from error
    finally:
        sys.path.remove(folder)


def _run(path: Path, name: str) -> dict[str, Any]:
    """Unlike runpy, this gives the very names that the file's functions see."""
    module = ModuleType(name)
    module.__file__, module.__package__ = str(path), name.rpartition(".")[0]
    code, displaced = compile(path.read_bytes(), path, "exec"), sys.modules.get(name)
    sys.modules[name] = module  # dataclasses look for it there
    try:
        exec(code, vars(module))
    finally:
        del sys.modules[name]
        if displaced:
            sys.modules[name] = displaced
    return vars(module)


def explain(error: Exception, function: Any = None) -> str:
    """The error, and the user's own line that led to it."""
    line = users_line(traceback.extract_tb(error.__traceback__), function)
    return f"{type(error).__name__}: {error}{line}"


def users_line(frames: traceback.StackSummary, function: Any = None) -> str:
    """The last of `frames` that is the user's, in `function`'s file if any is there."""
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    code: Any = getattr(function, "__code__", None)
    own = [frame for frame in own if code and frame.filename == code.co_filename] or own
    if own:
        return f"\n  {own[-1].filename}, line {own[-1].lineno}: {own[-1].line}"
    return f"\n  {code.co_filename}, line {code.co_firstlineno}" if code else ""


def is_built_in(code: object) -> bool:
    """Whether a function, a class or an object's class is torchtd's own, and not a user's."""
    return str(getattr(code, "__module__", None)).startswith("torchtd.")
