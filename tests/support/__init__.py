"""Helpers that several test files share."""

import hashlib
import socket
from pathlib import Path

PROJECT = Path(__file__).parents[2]


def digest(file):
    """To compare in place of the bytes: in CI, pytest takes hours to show how two large values differ."""
    return hashlib.sha256(file.read_bytes()).hexdigest()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
