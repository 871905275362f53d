"""Servers that a test starts on loopback, and stops by their process ids."""

import contextlib
import http.server
import subprocess
import threading
import time

import psutil


@contextlib.contextmanager
def running(command, log, **options):
    with log.open("w") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        family = []
        with contextlib.suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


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
