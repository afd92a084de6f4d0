"""Checks the options of `dispatch`, and applies them to a signature of any shape."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import nullcontext, suppress
from datetime import datetime
from functools import partial
from typing import Any

from celery import Task
from celery.canvas import Signature, chunks, maybe_signature, xmap, xstarmap
from celery.exceptions import NotRegistered
from kombu import Connection, Queue, compression

from celery_jobs import parsing, timing
from celery_jobs.definition.retries import is_job
from celery_jobs.errors import ConfigurationError, QueueUnavailable
from celery_jobs.message import PRIORITY_PROPERTY
from celery_jobs.publish import buffer, transactions
from celery_jobs.publish.buffer import DispatchBuffer
from celery_jobs.publish.chosen_ids import ChosenIds
from celery_jobs.publish.held import HeldJobs
from celery_jobs.publish.job_sender import new_id
from celery_jobs.runtime import Broker, Runtime
from celery_jobs.storage import FullStorage, Storage

#: Celery would store any other option as a message property, and a typo would go unnoticed.
APPLY_ASYNC_OPTIONS = frozenset(
    """add_to_parent argsrepr compression confirm_timeout connection correlation_id countdown
    declare delivery_mode eta exchange exchange_type expires group_id group_index headers
    ignore_result kwargsrepr link link_error parent_id producer reply_to retry retry_policy root_id
    route_name router routing_key serializer shadow soft_time_limit task_id time_limit timeout
    MessageGroupId MessageDeduplicationId""".split()  # noqa: SIM905
)


class Dispatcher:
    """Sends signatures with one set of options."""

    def __init__(self, priority: Any, delay: Any, queue: Any, options: Mapping[str, Any]) -> None:
        self._options: dict[str, Any] = {}
        self._after_commit: Any = None
        self._connection: Any = None
        if options:
            self._read(options)
        #: The options for every task of a canvas, and those only for the tasks that run first.
        self._for_all: dict[str, Any] = {}
        self._for_first: dict[str, Any] = {}
        if priority is not None:
            self._for_all["priority"] = timing.job_priority("priority", priority)
        if queue is not None:
            named = isinstance(queue, Queue)
            self._for_all["queue"] = queue if named else parsing.label("queue", queue)
        if delay is not None or self._options:
            self._set_wait(delay)

    def _read(self, options: Mapping[str, Any]) -> None:
        self._options = {name: value for name, value in options.items() if value is not None}
        self._after_commit = self._options.pop("after_commit", None)
        # Celery's option of the same name takes a connection to the broker.
        if not isinstance(self._options.get("connection"), Connection):
            self._connection = self._options.pop("connection", None)
        if self._after_commit and self._connection is not None:
            raise ConfigurationError(
                "connection= already stores the job with the commit; drop after_commit"
            )
        _check(self._options)

    def _set_wait(self, delay: Any) -> None:
        waits = {"delay": delay, **{n: self._options.pop(n, None) for n in ("countdown", "eta")}}
        given = {name: value for name, value in waits.items() if value is not None}
        if len(given) > 1:
            raise ConfigurationError(f"{' and '.join(given)} both say when to run; give only one")
        for name, value in given.items():
            self._for_first = {"countdown": None, "eta": None}
            if name == "eta":
                self._for_first["eta"] = _instant(name, value)
            else:
                self._for_first["countdown"] = value = parsing.seconds(name, value)
            expires = self._options.get("expires")
            if expires is not None and _from_now(expires) <= _from_now(value) > 0:
                raise ConfigurationError(
                    f"The job would expire before its {name} is over; expires counts from now"
                )

    def send_all(self, signatures: Iterable[Signature], runtime: Runtime) -> list[Any]:
        """Store the jobs in a few writes. If one of the signatures is bad, store none."""
        if runtime.is_eager:
            return [self._run_eagerly(signature, runtime) for signature in signatures]
        is_outermost = not buffer.current_buffer()
        #: By transaction: the jobs that wait for its commit, where the others do not.
        later = defaultdict[int, DispatchBuffer](DispatchBuffer)

        def send_each(held: DispatchBuffer) -> list[Any]:
            held.decided |= self._after_commit is not None or self._connection is not None
            if self._connection is not None:
                held.storage = _within(runtime, self._connection)
            results, chosen = [], ChosenIds(runtime)
            for signature in signatures:
                if id := self._chosen_id(signature):
                    chosen.add(id, signature["task"])
                # Asked each time: a generator of signatures may be what begins the transaction.
                if self._after_commit and not held.on_commit:
                    held.on_commit = self._transaction()
                if is_outermost and not held.decided and _may_await_a_commit(signature, runtime):
                    results.append(self._send_apart(signature, runtime, held, later))
                else:
                    results.append(self._send(signature, runtime))
            # Jobs that wait for a commit do not need the storage yet.
            with suppress(QueueUnavailable) if held.on_commit or later else nullcontext():
                chosen.forget_failures()
            return results

        results, duplicates = buffer.gather(send_each)
        for waiting in later.values():
            waiting.close()
        return [buffer.marked(result, duplicates, runtime.app) for result in results]

    def _chosen_id(self, signature: Signature) -> str | None:
        if type(signature) is not Signature:
            return None
        id: str | None = self._options.get("task_id") or signature["options"].get("task_id")
        return id

    def _transaction(self) -> transactions.OnCommit | None:
        return transactions.transaction(self._after_commit) if self._after_commit else None

    def _send_apart(
        self,
        signature: Signature,
        runtime: Runtime,
        now: DispatchBuffer,
        later: dict[int, DispatchBuffer],
    ) -> Any:
        """One signature's wait for a commit must not hold back, or drop, the others."""
        own = DispatchBuffer()
        result = own.collect(self._send, signature, runtime)
        shared = later[id(signature.options.get("after_commit"))] if own.on_commit else now
        shared.on_commit = own.on_commit
        own.move_to(shared)
        return result

    def send(self, signature: Signature, runtime: Runtime) -> Any:
        if (
            type(signature) is Signature
            and self._after_commit is None
            and self._connection is None
            and not self._chosen_id(signature)
            and not getattr(runtime.tasks.get(signature["task"]), "flow_rules", None)
        ):
            return buffer.marked(self._send(signature, runtime), {}, runtime.app)
        return self.send_all([signature], runtime)[0]

    def _run_eagerly(self, signature: Signature, runtime: Runtime) -> Any:
        if not (on_commit := self._transaction()):
            return buffer.marked(self._send(signature, runtime), {}, runtime.app)
        copy = signature.clone()
        result = copy.freeze(self._options.get("task_id"))
        on_commit(HeldJobs(lambda: self._send(copy, runtime), [(copy.task, result.id)]))
        return buffer.marked(result, {}, runtime.app)

    def _send(self, signature: Signature, runtime: Runtime) -> Any:
        if type(signature) is not Signature:
            return self._prepared(signature, runtime, True).apply_async(**self._options)
        task = runtime.tasks.get(signature["task"])
        if "priority" in self._for_all and not is_job(task):
            self._check_priority(signature, runtime)
        options = {**signature["options"], **self._options, **self._for_all, **self._for_first}
        if self._for_first:
            options.pop("delay", None)
        if not (task_id := options.get("task_id")):
            task_id = options["task_id"] = new_id()
            if (held := buffer.current_buffer()) is not None:
                held.generated_id = task_id
        # Not Signature.apply_async, which would let the signature's own eta beat `delay`.
        send = _sender_of(signature, runtime) if task is None else task.apply_async
        result = send(signature["args"], signature["kwargs"], **options)
        # Some projects' apply_async returns nothing.
        return runtime.app.AsyncResult(task_id) if result is None else result

    def _prepared(self, signature: Any, runtime: Runtime, first: bool) -> Signature:
        """Copy a canvas, with the options on each member: Celery gives them only to the first."""
        signature = maybe_signature(signature, app=runtime.app)
        copy = signature.group() if isinstance(signature, chunks) else signature.clone()
        kind = copy.subtask_type
        if kind in ("chain", "group", "chord"):
            parts = copy["kwargs"] = dict(copy.kwargs)
            name = "header" if kind == "chord" else "tasks"
            if isinstance(parts[name], dict):
                parts[name] = self._prepared(parts[name], runtime, first)
            else:
                parts[name] = [
                    self._prepared(member, runtime, first and (kind != "chain" or position == 0))
                    for position, member in enumerate(parts[name])
                ]
            if parts.get("body"):
                parts["body"] = self._prepared(parts["body"], runtime, False)
            for option in (*self._for_all, *(self._for_first if first else ())):
                copy.options.pop(option, None)
            return copy
        self._check_priority(copy, runtime)
        if isinstance(signature, xmap | xstarmap):
            copy.kwargs["it"] = list(copy.kwargs["it"])
        if "priority" in self._for_all and not first:
            copy.options[PRIORITY_PROPERTY] = self._for_all["priority"]
        return copy.set(**self._for_all, **(self._for_first if first else {}))

    def _check_priority(self, signature: Signature, runtime: Runtime) -> None:
        if "priority" not in self._for_all or runtime.broker is Broker.STORAGE:
            return
        if not (is_job(runtime.tasks.get(signature["task"])) or runtime.is_eager):
            raise ConfigurationError(
                f"{signature.task} is not a Job, so it goes through the broker, where this "
                "priority cannot be honoured; give it base=Job, or use apply_async(priority=…) on "
                "the broker's own scale"
            )


def _sender_of(signature: Signature, runtime: Runtime) -> Any:
    """For a task that the app has not registered."""
    try:
        return signature.type.apply_async
    except NotRegistered:
        return partial(runtime.app.send_task, signature["task"])


def _may_await_a_commit(signature: Signature, runtime: Runtime) -> bool:
    if type(signature) is not Signature or "after_commit" in signature["options"]:
        return True
    return bool(getattr(runtime.tasks.get(signature["task"]), "after_commit", False))


def _within(runtime: Runtime, connection: Any) -> Storage:
    if not isinstance(storage := runtime.lasting_storage, FullStorage):
        raise ConfigurationError(
            "connection= needs the jobs to be stored in that same PostgreSQL database; use "
            "after_commit=True instead"
        )
    return storage.within(transactions.driver_connection(connection))


def as_signature(value: Any, taker: str = "dispatch") -> Signature:
    if isinstance(value, Signature):
        return value
    if isinstance(value, Task) or (isinstance(value, type) and issubclass(value, Task)):
        raise TypeError(f"{taker} takes a signature; write {value.__name__}.s(…)")
    raise TypeError(
        f"{taker} takes a signature, as in SendEmail.s(…), not a {type(value).__name__}"
        + "; dispatch_many takes several" * (taker == "dispatch")
    )


def _check(options: dict[str, Any]) -> None:
    for name in options.keys() - APPLY_ASYNC_OPTIONS:
        meant = parsing.closest(
            name, {*APPLY_ASYNC_OPTIONS, "priority", "delay", "queue", "after_commit"}, 0.75
        )
        fix = f"did you mean {meant}?" if meant else "arguments go in .s(…), options on the Job"
        raise ConfigurationError(f"dispatch has no option {name!r}; {fix}")
    if not isinstance(headers := options.get("headers", {}), Mapping):
        raise ConfigurationError(f"headers is a {type(headers).__name__}; use a dict")
    if taken := sorted({"id", "task"}.intersection(headers)):
        raise ConfigurationError(f"The header {taken[0]!r} is Celery's own; choose another name")
    for name in ("link", "link_error"):
        links = given if isinstance(given := options.get(name, ()), list | tuple) else [given]
        if not all(isinstance(one, Mapping) for one in links):
            raise ConfigurationError(
                f"{name} takes a signature, as in Notify.s(), or a list of them"
            )
    if (method := options.get("compression")) and not _is_compression(method):
        known = filter(_is_compression, ("gzip", "zlib", "bzip2", "lzma", "brotli", "zstd"))
        raise ConfigurationError(f"compression is {method!r}; use one of {', '.join(known)}")
    for name in ("time_limit", "soft_time_limit", "expires"):
        if name == "expires" and isinstance(options.get(name), datetime):
            _instant(name, options[name])
        elif name in options:
            options[name] = parsing.seconds(name, options[name])


def _is_compression(method: Any) -> bool:
    try:
        compression.get_encoder(method)
    except KeyError, TypeError:
        return False
    return True


def _from_now(when: datetime | float) -> float:
    return timing.seconds_until(when, None) if isinstance(when, datetime) else when


def _instant(what: str, value: Any) -> datetime:
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise ConfigurationError(
            f"{what} is {value!r}; use a datetime with a time zone, as from datetime.now(UTC)"
        )
    return value
