"""Django's transactions. A job waits as an `on_commit` hook."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from django.conf import settings
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils.connection import ConnectionProxy

from celery_jobs.errors import ConfigurationError
from celery_jobs.integrations import statements
from celery_jobs.publish.held import (
    COMMIT_FAILED,
    ROLLED_BACK,
    SAVEPOINT_ROLLED_BACK,
    HeldJobs,
    send_from_finalizer,
)
from celery_jobs.publish.transactions import Candidate, Rank

#: libpq's status of a transaction in which a statement has failed.
POSTGRES_IN_ERROR = 3


def owns(connection: Any) -> bool:
    return isinstance(connection, BaseDatabaseWrapper | ConnectionProxy)


def candidate(connection: Any) -> Candidate | None:
    is_proxy = isinstance(connection, ConnectionProxy)
    return _candidate([connections[connection.alias] if is_proxy else connection])


def candidates() -> list[Candidate]:
    known = connections.all(initialized_only=True) if settings.configured else ()
    begun = [one for one in known if _in_transaction(one)]
    begun = [one for one in begun if not _only_in_test_case(one)] or begun
    if all(_only_in_test_case(one) for one in begun):
        begun = [one for one in begun if one.alias == "default"] or begun
    # ATOMIC_REQUESTS opens a transaction on each database, and ends them together.
    together = all(one.settings_dict["ATOMIC_REQUESTS"] for one in begun)
    groups = [begun] if together else [[one] for one in begun]
    return [offer for group in groups if (offer := _candidate(group))]


def driver_connection(connection: Any) -> Any:
    connection.ensure_connection()
    return connection.connection


def _in_transaction(connection: Any) -> bool:
    return bool(connection.in_atomic_block or (connection.connection and not connection.autocommit))


def _only_in_test_case(connection: Any) -> bool:
    blocks = connection.atomic_blocks
    return bool(blocks) and getattr(blocks[-1], "_from_testcase", False)


def _candidate(group: list[Any]) -> Candidate | None:
    if not (group := [one for one in group if _in_transaction(one)]):
        return None
    for one in group:
        if not (one.in_atomic_block and one.commit_on_exit):
            raise ConfigurationError(
                f"Autocommit is off on the database {one.alias!r}, and Django reports no manual "
                "commit; use atomic() with autocommit on, or dispatch after the commit with "
                "after_commit=False"
            )
    rank = Rank.TEST_CASE if _only_in_test_case(group[0]) else Rank.WRITING
    return Candidate(rank, f"connections[{group[0].alias!r}]", partial(_hold, group), group[0])


def _hold(group: list[Any], jobs: HeldJobs) -> None:
    uncommitted = {one.alias for one in group}
    for connection in group:
        wait = _Wait(jobs, connection.alias, uncommitted)
        if not connection.in_atomic_block:  # It ended while the jobs were being prepared.
            wait.send()
            continue
        if not any(getattr(one, "_from_testcase", False) for one in connection.atomic_blocks):
            # A hook that raises cancels those behind it, so learn of the commit before any runs.
            connection.on_commit(wait.note_commit)
            connection.run_on_commit.insert(0, connection.run_on_commit.pop())
        connection.on_commit(hook := _Hook(wait))
        # Django reports no rollback, but it lets go of the hooks that it will never call.
        weakref.finalize(hook, wait.hook_is_gone)
        _StatementWatcher.of(connection).watch(hook, connection)


class _Wait:
    """Jobs that wait for one database. They are sent by the last of `uncommitted` to commit."""

    def __init__(self, jobs: HeldJobs, alias: str, uncommitted: set[str]) -> None:
        self.jobs, self._alias, self._uncommitted = jobs, alias, uncommitted
        self.tick = statements.tick()
        #: Whether PostgreSQL will answer the COMMIT with a rollback.
        self.aborted = False
        self._committed = False

    def note_commit(self) -> None:
        self._committed = True
        self._uncommitted.discard(self._alias)
        if self.aborted:
            self.jobs.drop(COMMIT_FAILED)

    def send(self) -> None:
        self.note_commit()
        if not self._uncommitted:
            self.jobs()

    def hook_is_gone(self) -> None:
        if not self._committed:
            self.jobs.drop(ROLLED_BACK)
        elif not (self._uncommitted or self.jobs.is_settled):
            send_from_finalizer([self.jobs])


class _Hook:
    def __init__(self, wait: _Wait) -> None:
        self.wait = wait

    def __call__(self) -> None:
        self.wait.send()


class _StatementWatcher:
    """An execute wrapper, for two rollbacks after which Django would still call the hooks: one to
    a savepoint that `atomic` did not make, and PostgreSQL's after an error that was caught."""

    def __init__(self) -> None:
        self._hooks: weakref.WeakSet[_Hook] = weakref.WeakSet()
        #: Those made since the oldest hook. Any other is older than all hooks.
        self._savepoints: dict[str, int] = {}

    @classmethod
    def of(cls, connection: Any) -> _StatementWatcher:
        wrappers = connection.execute_wrappers
        if not (found := [one for one in wrappers if isinstance(one, cls)]):
            wrappers.insert(0, watcher := cls())  # `execute_wrapper()` pops the last as it ends.
            return watcher
        return found[0]

    def watch(self, hook: _Hook, connection: Any) -> None:
        if not self._hooks:
            self._savepoints.clear()
        self._hooks.add(hook)
        hook.wait.aborted = _is_aborted(connection)

    def __call__(
        self, execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any
    ) -> Any:
        if not self._hooks:
            return execute(sql, params, many, context)
        try:
            result = execute(sql, params, many, context)
        except Exception:
            aborted = _is_aborted(context["connection"])
            for hook in self._hooks:
                hook.wait.aborted = aborted
            raise
        if isinstance(sql, str) and (control := statements.control(sql)):
            self._follow(*control)
        return result

    def _follow(self, verb: str, savepoint: str) -> None:
        if verb == "savepoint":
            self._savepoints[savepoint] = statements.tick()
        elif verb == "release":
            self._savepoints.pop(savepoint, None)
        elif verb != "begin":
            for hook in self._hooks:
                hook.wait.aborted = False
                if hook.wait.tick > self._savepoints.get(savepoint, 0):
                    hook.wait.jobs.drop(SAVEPOINT_ROLLED_BACK)


def _is_aborted(connection: Any) -> bool:
    info = getattr(connection.connection, "info", None)
    return getattr(info, "transaction_status", None) == POSTGRES_IN_ERROR
