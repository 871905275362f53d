"""Messages and the one progress bar. Both go to standard error, and never read users' text as markup."""

from __future__ import annotations

import contextlib
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

LOG_INTERVAL_SECONDS, LONGEST_SILENCE_SECONDS = 20, 40

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
Advance = Callable[[int, str], None]
_last_said = time.monotonic()
_live_bars: set[Progress] = set()


def plain(text: str) -> str:
    """Without control characters, which a file name could use to drive the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def say(message: str, style: str | None = None) -> None:
    global _last_said
    console.print(plain(message), style=style)
    _last_said = time.monotonic()


def warn(message: str) -> None:
    say(f"Warning: {message}", "yellow")


@contextlib.contextmanager
def never_silent() -> Iterator[None]:
    """Says that the job is alive, whenever nothing else has been said for a while and no bar is moving."""
    began, ended = time.monotonic(), threading.Event()

    def watch() -> None:
        while not ended.wait(LONGEST_SILENCE_SECONDS / 8):
            now = time.monotonic()
            if now - max(began, _last_said) > LONGEST_SILENCE_SECONDS and not _live_bars:
                say(f"Still working, after {timedelta(seconds=round(now - began))}.")

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


@contextlib.contextmanager
def progress_bar(title: str, total: int) -> Iterator[Advance]:
    """Yields `advance(done, note)`. In a log, such as a Ray job's, a line now and then stands for the bar."""
    bar = Progress(
        TextColumn(plain(title).replace("{", "{{").replace("}", "}}"), markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.description}", markup=False),
        console=console,
        disable=not console.is_terminal,
        refresh_per_second=2,
        speed_estimate_period=300,
    )
    task = bar.add_task("", total=total)
    last_line, started = time.monotonic(), False

    def advance(done: int, note: str) -> None:
        nonlocal last_line, started
        if not started:  # work found done on a resume says nothing of the speed
            bar.reset(task, completed=done)
            started = True
        bar.update(task, completed=done, description=note)
        if not console.is_terminal and (done == total or time.monotonic() - last_line > LOG_INTERVAL_SECONDS):
            seconds = bar.tasks[0].time_remaining
            left = f"  {timedelta(seconds=seconds)} left" if seconds else ""
            say(f"{title} {done}/{total}{left}  {note}".rstrip())
            last_line = time.monotonic()

    with contextlib.ExitStack() as end:
        if console.is_terminal:
            _live_bars.add(end.enter_context(bar))
            end.callback(_live_bars.discard, bar)
        yield advance
