"""The arguments of Jobs that travel inside another task's message: as later steps of its canvas,
or as the items of `map`, `starmap` and `chunks`.

Such a step has its `Packing` among its options, which also tells the publish step that the call is
Celery's own, on behalf of a task that has already succeeded.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from celery.canvas import Signature

from celery_jobs.definition.arguments.parameters import LOOSE, PACKING, Call
from celery_jobs.definition.retries import is_job
from celery_jobs.errors import WrongArguments

#: Where a message, the options of a step, and the arguments of a chain, group or chord hold steps.
FOLLOWERS = ("callbacks", "errbacks", "chain", "chord", "link", "link_error")
_MEMBERS = ("tasks", "header", "body")
_ON_ERROR = ("errbacks", "link_error")
MAPS = ("celery.map", "celery.starmap")
UNLOCK = "celery.chord_unlock"
_PAIRED = "with each item"

#: Takes a Job, its step, and whether that is an error callback. Returns the step to use.
Change = Callable[[Any, Any, bool], Any]


def has_any(name: str, canvas: Any) -> bool:
    return name in (*MAPS, UNLOCK) or any(map(canvas.get, FOLLOWERS))


class _Walk:
    """Applies a change to each Job's step in a canvas, on copies: the caller may reuse its own."""

    def __init__(self, tasks: Any, change: Change, change_items: Any) -> None:
        self._tasks, self._change, self._change_items = tasks, change, change_items

    def body(self, name: str, args: Any, kwargs: Any, canvas: Any) -> tuple[Any, Any, Any]:
        if name == UNLOCK and len(args) > 1:
            args = [args[0], self._node(args[1], False), *args[2:]]
        elif name in MAPS:
            kwargs = self._items(name, kwargs)
        return args, kwargs, self._parts(canvas, FOLLOWERS, False)

    def _parts(self, holder: Any, names: tuple[str, ...], on_error: bool) -> Any:
        if not isinstance(holder, Mapping):
            return holder
        new = {n: self._node(holder[n], on_error or n in _ON_ERROR) for n in names if holder.get(n)}
        return {**holder, **new} if any(new[n] is not holder[n] for n in new) else holder

    def _node(self, node: Any, on_error: bool) -> Any:
        if isinstance(node, list | tuple):
            steps = [self._node(step, on_error) for step in node]
            return steps if any(a is not b for a, b in zip(steps, node, strict=True)) else node
        if not isinstance(node, dict) or not isinstance(name := node.get("task"), str):
            return node
        kwargs, options = node.get("kwargs"), self._parts(node.get("options"), FOLLOWERS, False)
        if name in MAPS or name == "celery.chunks":
            kwargs = self._items(name, kwargs)
        elif node.get("subtask_type"):
            kwargs = self._parts(kwargs, _MEMBERS, on_error)
        if kwargs is not node.get("kwargs") or options is not node.get("options"):
            node = {**node, "kwargs": kwargs, "options": options}
        task = self._tasks.get(name)
        return self._change(task, node, on_error) if is_job(task) else node

    def _items(self, name: str, kwargs: Any) -> Any:
        task = self._tasks.get(kwargs["task"]["task"])
        if not (self._change_items and is_job(task) and not task.bulk):
            return kwargs
        return self._change_items(task, kwargs, name == "celery.map")


def packing_of(step: Any) -> Any:
    return (step.get("options") or {}).get(PACKING)


def _with(step: Any, args: Any, kwargs: Any, packing: Any) -> dict[str, Any]:
    options = {**(step.get("options") or {}), PACKING: packing}
    return {**step, "args": args, "kwargs": kwargs, "options": options}


def _call(step: Any) -> Call:
    return Call(step.get("args") or (), step.get("kwargs") or {}, packing_of(step))


def _is_inline(task: Any, errback: Any) -> bool:
    """Whether it is called in place with the failed task's request, exception and traceback.
    Otherwise it is sent, with that task's id."""
    args, kwargs, _ = _call(errback)
    if not isinstance(task.__header__, partial):  # Celery's own rule.
        return len(task.arguments.signature.parameters) - len(args) - len(kwargs) > 1
    # Celery would send each errback that takes `self`, even one that cannot be called with an id.
    if errback.get("immutable"):
        return False
    return not takes(task, (None, *args), kwargs) and takes(task, (None, None, None, *args), kwargs)


def takes(task: Any, args: Any, kwargs: Any) -> bool:
    """Whether the task's parameters allow this call."""
    try:
        task.__header__(*(args or ()), **(kwargs or {}))
    except TypeError:
        return False
    return True


class _Unbound:
    """Shows Celery a Job that takes `self` as a plain function, which it will call in place."""

    def __init__(self, task: Any) -> None:
        self._task = task
        self.__header__ = lambda *args, **kwargs: None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._task, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._task(*args, **kwargs)


def pack(tasks: Any, name: str, body: Any, serializer: str) -> Any:
    """The body of a message that is being sent, with each Job's step in it packed."""

    def pack_step(task: Any, step: Any, on_error: bool) -> Any:
        if packing_of(step) is not None:
            return step
        ahead = 0 if step.get("immutable") else 3 if on_error and _is_inline(task, step) else 1
        call = task.arguments.pack(_call(step), serializer, ahead=ahead)
        return _with(step, call.args, call.kwargs, call.packing or {})

    def pack_items(task: Any, kwargs: Any, single: bool) -> Any:
        if packing_of(kwargs["task"]) is not None:
            return kwargs
        items = [[item] if single else item for item in kwargs["it"]]
        calls = [task.arguments.pack(Call(item, {}), serializer) for item in items]
        if not any(call.packing for call in calls):
            return {**kwargs, "task": _with(kwargs["task"], (), {}, {})}
        # Each item takes its own packing along, as `chunks` deals them out among several tasks.
        paired = [[call.args, call.packing] for call in calls]
        return {**kwargs, "task": _with(kwargs["task"], (), {}, _PAIRED), "it": paired}

    return _Walk(tasks, pack_step, pack_items).body(name, *body)


def receive(tasks: Any, name: str, body: Any) -> Any:
    """The body of a message that is about to run. A step with no packing is from a sender that
    did not know its Job, and the items of a map go straight to the handler."""

    def mark(task: Any, step: Any, on_error: bool) -> Any:
        return step if packing_of(step) is not None else _with(step, *_call(step)[:2], LOOSE)

    args, kwargs, canvas = _Walk(tasks, mark, None).body(name, *body)
    if name in MAPS and is_job(task := tasks.get(kwargs["task"]["task"])) and not task.bulk:
        single, packing = name == "celery.map", packing_of(kwargs["task"])
        if packing == _PAIRED:
            calls = [Call(item, {}, own) for item, own in kwargs["it"]]
        else:
            packing = LOOSE if packing is None else packing
            calls = [Call([item] if single else item, {}, packing) for item in kwargs["it"]]
        items = [task.arguments.unpack(call).args for call in calls]
        kwargs = {**kwargs, "it": [item[0] for item in items] if single else items}
    return args, kwargs, canvas


def restore(task: Any, args: Any, kwargs: Any, packing: Any) -> Call:
    """Rebuild the arguments of a step that is being sent, or leave them if that fails."""
    call = Call(args or (), kwargs or {}, packing)
    with suppress(WrongArguments):
        call = task.arguments.restore(call)
    return call


def restored(tasks: Any, errback: Any) -> Any:
    """An errback as Celery needs it, since it may call it in place, with no message to unpack."""
    if not is_job(task := tasks.get(errback["task"])):
        return errback
    if packing_of(errback):
        errback = _with(errback, *restore(task, *_call(errback)))
    if isinstance(task.__header__, partial) and _is_inline(task, errback):
        args, kwargs, _ = _call(errback)
        return Signature(_Unbound(task), args, kwargs, errback.get("options"), app=task.app)
    return errback
