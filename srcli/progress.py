"""Progress reporting from long-running calls."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from srcli.errors import Message, Parameter, SrcliError

Record = dict[str, Any]
"""A result, as `--json` prints it."""


@dataclass(frozen=True)
class Progress:
    """The state of the current task, and at most one event: a `message`, an `error` or a `record`.

    Attributes:
        task: The task's name.
        done: The amount of work completed.
        total: The total amount of work, if known.
        unit: The unit of `done` and `total`, such as `px`.
        message: A message for the user.
        error: Why an input was skipped. The call continues.
        record: The record of an output that has just been written.
    """

    task: str = ""
    done: float = 0
    total: float | None = None
    unit: str = ""
    message: str = ""
    error: SrcliError | None = None
    record: Record | None = None


ProgressCallback = Callable[[Progress], None]


class Reporter:
    """Sends each `Progress` to a callback, on the reporting thread and never concurrently."""

    def __init__(self, callback: ProgressCallback | None = None) -> None:
        self._callback = callback or (lambda _: None)
        self._state = Progress()
        self._lock = threading.RLock()

    def start_task(self, task: str, total: float | None, unit: str) -> None:
        """Start the task named `task`, which has `total` work, if known, measured in `unit`."""
        self._update_state(task=task, done=0, total=total, unit=unit)

    def advance(self, amount: float = 1) -> None:
        """Add `amount` to the completed work."""
        with self._lock:
            self._update_state(done=self._state.done + amount)

    def update(self, task: str, done: float) -> None:
        """Rename the current task to `task`, and set the completed work to `done`."""
        self._update_state(task=task, done=done)

    def log_message(self, *parts: str | Parameter) -> None:
        """Send the user the message that `parts` form."""
        self._send_event(message=Message(*parts))

    def report_skipped(self, error: SrcliError) -> None:
        """Report that an input was skipped because of `error`."""
        self._send_event(error=error)

    def report_finished(self, record: Record) -> None:
        """Report that the output described by `record` has been written."""
        self._send_event(record=record)

    def _update_state(self, **changes: Any) -> None:
        with self._lock:
            self._state = replace(self._state, **changes)
            self._callback(self._state)

    def _send_event(self, **event: Any) -> None:
        with self._lock:
            self._callback(replace(self._state, **event))
