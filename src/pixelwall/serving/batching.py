"""A bounded queue whose threads take whatever has gathered as one batch."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from pixelwall.serving.refusals import Cause, Refusal


@dataclass(eq=False)
class _Job[Task, Result]:
    key: Hashable
    task: Task
    waiters: list[Future[Result]] = field(default_factory=list)


class Lane[Task, Result]:
    """Runs `work` on batches of tasks. Equal keys share one run, and tasks that nobody awaits are dropped."""

    def __init__(
        self,
        work: Callable[[Sequence[Task]], Sequence[Result | Exception]],
        *,
        threads: int,
        batch: int,
        capacity: int,
    ) -> None:
        self._work, self._batch, self._capacity = work, batch, capacity
        self._changed = threading.Condition()
        self._queue: deque[_Job[Task, Result]] = deque()
        self._unfinished: dict[Hashable, _Job[Task, Result]] = {}
        self._closed = False
        self._threads = [threading.Thread(target=self._run, daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    def __len__(self) -> int:
        return len(self._queue)

    def submit(self, tasks: Mapping[Hashable, Task]) -> dict[Hashable, asyncio.Future[Result]]:
        """Take all of the tasks or none. An empty queue takes any number, or a retry could never succeed."""
        with self._changed:
            new = [key for key in tasks if key not in self._unfinished]
            if len(self._queue) + len(new) > self._capacity:
                self._queue = deque(job for job in self._queue if self._keep(job))
                new = [key for key in tasks if key not in self._unfinished]
            if new and self._queue and len(self._queue) + len(new) > self._capacity:
                raise Refusal(Cause.BUSY, "The image firewall's queue is full. Try again shortly.")
            for key in new:
                self._unfinished[key] = _Job(key, tasks[key])
                self._queue.append(self._unfinished[key])
            waiters: dict[Hashable, Future[Result]] = {key: Future() for key in tasks}
            for key, waiter in waiters.items():
                self._unfinished[key].waiters.append(waiter)
            self._changed.notify(len(new))
        return {key: asyncio.wrap_future(waiter) for key, waiter in waiters.items()}

    def close(self) -> None:
        """End the threads once the queue is empty. One still inside torch would abort the process's exit."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join(timeout=5)

    def _keep(self, job: _Job[Task, Result]) -> bool:
        if all(waiter.cancelled() for waiter in job.waiters):
            del self._unfinished[job.key]
            return False
        return True

    def _run(self) -> None:
        while self._serve_batch():
            pass

    def _serve_batch(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            if not self._queue:
                return False
            share = min(self._batch, -(-len(self._queue) // len(self._threads)))
            jobs = [job for _ in range(share) if self._keep(job := self._queue.popleft())]
        if jobs:
            self._finish(jobs)
        return True

    def _finish(self, jobs: list[_Job[Task, Result]]) -> None:
        try:
            outcomes = self._work([job.task for job in jobs])
        except Exception as error:
            outcomes = [error]
        if len(jobs) > len(outcomes):  # One client's image must not fail the others in its batch.
            for job in jobs:
                self._finish([job])
            return
        for job, outcome in zip(jobs, outcomes, strict=True):
            with self._changed:
                del self._unfinished[job.key]
            for waiter in job.waiters:
                with suppress(InvalidStateError):  # Its client has left.
                    if isinstance(outcome, Exception):
                        waiter.set_exception(outcome)
                    else:
                        waiter.set_result(outcome)
