"""Servers that a test starts on loopback, and stops by their process ids."""

import contextlib
import http.server
import socket
import subprocess
import threading
import time

import psutil


@contextlib.contextmanager
def running(command, log, **options):
    with log.open("a") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        kill_family(process)


def kill_family(process):
    family = []
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def descendants(process, *words):
    """Those whose command line holds all the words."""
    found = []
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if all(word in " ".join(child.cmdline()) for word in words):
                found.append(child)
    return found


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, log, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.2)


@contextlib.contextmanager
def recording_proxy():
    """Yields the environment that sends HTTP clients to a proxy that forwards nothing, and its list of requests."""
    requests = []

    class Recorder(http.server.BaseHTTPRequestHandler):
        def parse_request(self):
            requests.append(self.raw_requestline.decode().strip())
            return super().parse_request()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        proxy = f"http://127.0.0.1:{server.server_port}"
        names = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "127.0.0.1,localhost"}
        yield names | {name.upper(): value for name, value in names.items()}, requests
        server.shutdown()
