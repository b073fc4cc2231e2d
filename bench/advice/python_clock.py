"""Time a model's own Python code, which is all that runs between its torch functions, NumPy included."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

# Following these line by line would slow them severalfold. Their time goes to the line that holds them.
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


class PythonClock:
    """A stopwatch that charges its time to the line of the model that is running, as FILE:LINE.

    Outside `following_lines` that line is not known, and the time is charged to the empty string.
    """

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._line = ""
        # This is None while the clock is stopped.
        self._started: float | None = None

    def start(self) -> None:
        self._started = time.perf_counter()

    def stop(self) -> bool:
        """Stop the clock. Returns whether it was running."""
        if self._started is None:
            return False
        self._seconds[self._line] += time.perf_counter() - self._started
        self._started = None
        return True

    def take(self) -> dict[str, float]:
        """Return the seconds of each line since the last `take`."""
        seconds = dict(self._seconds)
        self._seconds.clear()
        return seconds

    @contextmanager
    def following_lines(self, location_of: Callable[[FrameType], str | None]) -> Iterator[None]:
        """Follow the running line. `location_of` gives a stack frame's line, or None if its code is a library's."""
        # The lines to which the running functions will return.
        callers: list[str] = []

        def on_event(frame: FrameType, event: str, _: Any) -> Any:
            location = location_of(frame)
            if location is None or frame.f_code.co_name in _COMPREHENSIONS:
                return None
            was_running = self.stop()
            if event == "call":
                callers.append(self._line)
            else:
                self._line = callers.pop() if event == "return" else location
            if was_running:
                self.start()
            return on_event

        previous = sys.gettrace()
        sys.settrace(on_event)
        try:
            yield
        finally:
            sys.settrace(previous)
