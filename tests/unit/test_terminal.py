import threading

from retlab.reports import terminal


def test_a_job_that_says_nothing_is_reported_alive(monkeypatch):
    said, spoke = [], threading.Event()
    monkeypatch.setattr(terminal, "LONGEST_SILENCE_SECONDS", 0.05)
    monkeypatch.setattr(terminal.console, "print", lambda text, style: (said.append(text), spoke.set()))
    with terminal.never_silent():
        assert spoke.wait(60)
    assert said[0].startswith("Still working, after 0:00:")
