"""Sending users' own modules to workers, whose nodes don't have the files."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from ray import cloudpickle

from retlab import plugins

Result = TypeVar("Result")


def send_plugins_by_value() -> None:
    """From now on, an object of a user's class travels with that class's code."""
    for name in plugins.loaded.keys() & sys.modules.keys():
        cloudpickle.register_pickle_by_value(sys.modules[name])


def with_own_code(value: Result, package: str) -> Result:
    """A copy whose functions from this package travel with their code, so that no worker imports their files."""
    send_plugins_by_value()
    cloudpickle.register_pickle_by_value(sys.modules[package])
    try:
        copy: Result = cloudpickle.loads(cloudpickle.dumps(value))
    finally:
        cloudpickle.unregister_pickle_by_value(sys.modules[package])
    return copy


def with_plugins(function: Callable[..., Result]) -> Callable[..., Result]:
    """`function`, in which `load_plugin` finds on any node what it has found here."""
    send_plugins_by_value()
    modules = dict(plugins.loaded)

    def call(*arguments: Any, **named: Any) -> Result:
        plugins.loaded.update(modules)
        return function(*arguments, **named)

    return call if modules else function
