"""Helpers that several test files share."""

import socket
from pathlib import Path

PROJECT = Path(__file__).parents[2]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
