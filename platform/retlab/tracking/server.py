"""`retlab ui`: MLflow's UI for the local store."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import time
import webbrowser

from retlab.errors import RetlabError, UserError
from retlab.tracking.location import shown_uri, sqlite_file, tracking_uri
from retlab.tracking.overview import save_overview
from retlab.tracking.sqlite_store import restore_store
from retlab.tracking.store import Store


def ui(port: int = 5000) -> None:
    """Serve MLflow's UI for the local store on loopback, until interrupted."""
    if tracking_uri().startswith("http"):
        raise UserError(f"MLFLOW_TRACKING_URI is a server, which has its own UI: open {shown_uri()}")
    if database := sqlite_file():
        restore_store(database)
    if database and not database.exists():
        raise UserError(f"There is no {database}. Run `retlab ui` in the folder in which you ran the job.")
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    environment = os.environ | {
        "MLFLOW_BACKEND_STORE_URI": tracking_uri(),
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # a pool of processes that only its LLM features use
    }
    address = f"http://127.0.0.1:{port}/"
    with contextlib.suppress(Exception):  # a store that is read-only or out of date is for the server to explain
        address += save_overview(Store())
    print(f"MLflow is starting for {shown_uri()}. Ctrl-C stops it. Your runs are at:\n{address}", flush=True)
    with subprocess.Popen(command, env=environment) as server:
        try:
            if sys.stdout.isatty() and _has_a_screen():
                _open_when_ready(server, port, address)
            if server.wait():
                raise RetlabError(f"MLflow's server stopped. Is port {port} free? --port chooses another.")
        finally:
            server.terminate()


def _has_a_screen() -> bool:
    """Without one, Python would open a text browser over the terminal."""
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def _open_when_ready(server: subprocess.Popen[bytes], port: int, address: str) -> None:
    while server.poll() is None:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
            webbrowser.open(address)
            return
        time.sleep(0.5)
