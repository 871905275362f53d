"""Users' own classes and functions, named as `module:Name` or `path/to/file.py:Name`."""

from __future__ import annotations

import importlib
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from retlab.errors import UserError, first_line

NAME = re.compile(r"(?P<module>[A-Za-z_][\w.]*|.+\.py):(?P<attribute>[A-Za-z_]\w*)")
loaded: dict[str, ModuleType] = {}  # users' own files, by module name. `cluster.plugins` sends them to workers


def is_plugin(name: str) -> bool:
    return NAME.fullmatch(name) is not None


def load_plugin(name: str) -> Any:
    """A module is looked for in the current folder too. Call this on the driver, before any worker needs it."""
    if not (parts := NAME.fullmatch(name)):
        raise UserError(f"'{name}' must have the form module:Name, or file.py:Name.")
    file = Path(parts["module"]).expanduser().absolute() if parts["module"].endswith(".py") else None
    module, folder = (file.stem, str(file.parent)) if file else (parts["module"], os.getcwd())
    found = loaded.get(module) or _import(module, folder)
    if file and module not in loaded:
        raise UserError(f"{file} has the name of an installed module. Rename it.")
    if not hasattr(found, parts["attribute"]):
        raise UserError(f"{found.__file__} has no '{parts['attribute']}'.")
    return getattr(found, parts["attribute"])


def _import(module: str, folder: str) -> ModuleType:
    before = set(sys.modules)
    sys.path.append(folder)  # last, so that a user's `random.py` hides nothing
    try:
        importlib.invalidate_caches()
        found = importlib.import_module(module)
    except Exception as error:
        raise UserError(f"Can't import {module} from {folder}: {first_line(error)}") from error
    finally:
        sys.path.remove(folder)
    for name in {module, *sys.modules.keys() - before}:  # with the files of theirs that it imports
        path = Path(getattr(sys.modules[name], "__file__", None) or "")
        if path.is_relative_to(Path(folder, name.partition(".")[0])) or path == Path(folder, f"{name}.py"):
            loaded[name] = sys.modules[name]
    return found
