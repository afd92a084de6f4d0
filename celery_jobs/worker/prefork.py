"""What Celery's prefork pool needs to shut down warm at any moment, and to outlast a stall."""

import signal
from collections.abc import Callable
from functools import cache, partial
from types import FrameType
from typing import Any

import billiard
import billiard.pool
from celery.concurrency import asynpool, prefork

from celery_jobs.execution import time_limits
from celery_jobs.worker import termination


@cache
def extended(base: Any) -> Any:
    """A subclass of the pool, or of a project's own subclass of it."""
    # Celery goes by the module's name, in its banner and its Django support.
    return type(base.__name__, (base,), {"__module__": base.__module__, **_pools_of(base)})


def _pools_of(base: Any) -> dict[str, type]:
    """The pool of processes for a worker with an event loop, and the one for a worker without."""
    usual = {"Pool": _AsynPool, "BlockingPool": _BlockingPool}
    own = [name for name in usual if getattr(base, name) is not getattr(prefork.TaskPool, name)]
    return {name: pool for name, pool in usual.items() if name not in own}


class _Child(billiard.pool.Worker):  # type: ignore[misc]
    #: Shared with the main process, which sets it before it sends TERM.
    is_ordered: Any
    #: Shared too: whether the child has ended the last job that it was sent.
    has_result: Any

    def prepare_result(self, result: Any) -> Any:
        self.has_result.value = True
        return result

    def after_fork(self) -> None:
        super().after_fork()
        self.wait_for_job = partial(self._next_job, self.wait_for_job)  # type: ignore[has-type]
        if hasattr(signal, "SIGUSR1"):
            termination.obey_only_the_pool(lambda: self.is_ordered.value, lambda: None)
            signal.signal(signal.SIGUSR1, _on_soft_limit)

    def _do_exit(self, *args: Any) -> None:
        """The child says that it is exiting, and then waits up to a second for the pool's TERM."""
        on_exit = self.on_exit  # type: ignore[has-type]

        def exit_on_term(pid: int, code: int) -> None:
            on_exit(pid, code)
            self.is_ordered.value = True

        self.on_exit = exit_on_term
        super()._do_exit(*args)

    def _next_job(self, wait: Callable[[], Any]) -> Any:
        if job := wait():
            self.has_result.value = False
        return job

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), {"is_ordered": self.is_ordered, "has_result": self.has_result}


def _on_soft_limit(number: int, frame: FrameType | None) -> None:
    time_limits.interrupt_current()


class _AsynChild(_Child, asynpool.Worker):  # type: ignore[misc]
    pass


class _BlockingPool(billiard.pool.Pool):  # type: ignore[misc]
    Worker = _Child

    def WorkerProcess(self, worker: Any) -> Any:
        process = super().WorkerProcess(worker)
        process.is_ordered = worker.is_ordered = billiard.RawValue("b")
        process.has_result = worker.has_result = billiard.RawValue("b")
        process.terminate = partial(_terminate, process)
        return process

    def terminate_job(self, pid: int, sig: int | None = None) -> None:
        for process in self._pool:
            if process.pid == pid and sig in (None, signal.SIGTERM):
                process.is_ordered.value = True
        super().terminate_job(pid, sig)


def _terminate(process: Any) -> None:
    process.is_ordered.value = True
    type(process).terminate(process)


class _AsynPool(_BlockingPool, asynpool.AsynPool):  # type: ignore[misc]
    Worker = _AsynChild

    def _on_hard_timeout(self, id: int) -> None:
        """After a stall of the storage, timers fire before the results that wait in the pipes."""
        job = self._cache.get(id)
        if not (job and job._write_to and job._write_to.has_result.value):
            super()._on_hard_timeout(id)

    def close(self) -> None:
        """Celery would leave a large job half written to its child, and wait for it for ever."""
        for job in list(self._cache.values()):
            if writer := _unfinished_write(job):
                self._flush_writer(job._write_to, writer)
        super().close()


def _unfinished_write(job: Any) -> Any:
    writer = job._write_to and job._writer()
    return writer if writer and writer.gi_frame else None


def _job_of(request: Any) -> Any:
    """The prefork pool's record of a request, if it has one."""
    job = request._apply_result and request._apply_result()
    return job if isinstance(job, billiard.pool.ApplyResult) else None


def may_have_started(request: Any) -> bool:
    """Whether a child has the job, although the main process may not have read its answer."""
    job = _job_of(request)
    return bool(job and job._write_to and not _unfinished_write(job))


def withdraw(request: Any) -> bool:
    """Call this before the pool is flushed. Return whether the job will then never run.

    The pool also forgets a job that a child has been sent and has yet to accept. The child would
    run it all the same, and unheard, so it is made to count as accepted.
    """
    if not (job := _job_of(request)) or job._accepted:
        return False
    job._accepted = bool(job._write_to)
    return not job._accepted
