"""Errors that are shown to the user as a message, without a traceback."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from types import ModuleType


class RetlabError(Exception):
    """A job could not finish, for a reason that the message explains."""

    exit_status = 1


class UserError(RetlabError):
    """A mistake in the input. The message names the file or setting, and the remedy."""

    exit_status = 2


class StorageError(RetlabError):
    """A disk is full, or a store doesn't answer. It says nothing about the file that was asked for."""


def some_of(items: Iterable[object], limit: int = 8) -> str:
    """List items for a message, counting those past the limit."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"This needs {module}, which is in retlab's '{extra}' extra. "
            f'In the project folder, run: pip install ".[{extra}]"'
        ) from error
