"""Turns a Job class into a task of each Celery app, and lets the class stand in for that task."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from celery import _state
from celery.canvas import Signature

from celery_jobs.errors import ConfigurationError
from celery_jobs.runtime import current_app

#: The class-form Jobs, in the order of their definition.
_defined: list[Any] = []


class OnClass:
    """An attribute that, read on a class-form Job, is that of its task in the current app."""

    def __init__(self, method: Callable[..., Any] | None = None) -> None:
        self._method = method

    def __set_name__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name

    def __get__(self, instance: Any, owner: Any) -> Any:
        if instance is None and "_work" in vars(owner):
            return getattr(task_of(owner, current_app()), self._name)
        if self._method:
            return self._method.__get__(instance, owner)
        return getattr(super(self._owner, owner if instance is None else instance), self._name)


class _Handles[**P](Protocol):
    def handle(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...


class SignatureOnClass(OnClass):
    """An `OnClass` that is typed so that the arguments are checked against `handle`."""

    if TYPE_CHECKING:

        def __get__[**P](
            self, instance: Any, owner: type[_Handles[P]]
        ) -> Callable[P, Signature]: ...


class _Name(OnClass):
    def __get__(self, instance: Any, owner: Any) -> Any:
        if "_work" in vars(owner):
            return current_app().gen_task_name(owner.__name__, owner.__module__)
        return None


def is_decorated(cls: Any) -> bool:
    """Whether `@app.task` made this class from a function."""
    return bool(vars(cls).get("_decorated"))


def define(cls: Any, job: Any) -> None:
    """Register a new subclass of `job` with every app, as `shared_task` does, if it is concrete."""
    own = vars(cls)
    work = cls.run if is_decorated(cls) or cls.handle is job.handle else cls.handle
    if (inspect.isgeneratorfunction(work) and not cls.bulk) or inspect.isasyncgenfunction(work):
        raise ConfigurationError(f"{cls.__name__} yields, so its code would never run; use return")
    if is_decorated(cls):
        return
    for name, value in list(own.items()):
        if inspect.isfunction(value) and isinstance(vars(job).get(name), OnClass):
            setattr(cls, name, wrapper := OnClass(value))
            wrapper.__set_name__(cls, name)
    if "run" in own and "handle" in own:
        raise ConfigurationError(f"{cls.__name__} has both run() and handle(); keep handle()")
    if own.get("abstract") or work is job.run:
        return
    cls._work = staticmethod(work)
    if not own.get("name"):
        cls.name = _Name()  # Never its parent's.
    _defined.append(cls)
    for app in list(_state._get_active_apps()):
        if app.finalized:
            with app._finalize_mutex:
                _register(cls, app)


@_state.connect_on_app_finalize  # type: ignore[untyped-decorator]
def _register_all(app: Any) -> None:
    for cls in _defined:
        _register(cls, app)


def _register(cls: Any, app: Any) -> Any:
    tasks = vars(app).setdefault("_class_form_jobs", {})
    if cls not in tasks:
        name = vars(cls)["name"]
        if isinstance(name, _Name):
            name = app.gen_task_name(cls.__name__, cls.__module__)
        header = app.type_checker(cls._work, bound=True)
        tasks[cls] = _build(cls, app, name=name, run=cls._work, __header__=header)
        tasks[cls].__init__()
        app.register_task(tasks[cls])
    return tasks[cls]


def task_of(cls: Any, app: Any) -> Any:
    if not app.finalized:
        app.finalize(auto=True)
    try:
        return app._class_form_jobs[cls]
    except AttributeError, KeyError:  # Another thread is finalizing, or the app was closed.
        with app._finalize_mutex:
            return _register(cls, app)


def instantiate(cls: Any) -> Any:
    own = vars(cls)
    if is_decorated(cls):
        return _build(cls, own["app"], __annotations__=own.get("__annotations__", {}))
    if "_work" in own:
        return task_of(cls, current_app())
    raise TypeError(f"{cls.__name__} is abstract: give it a handle() method, or use it as base=")


def _build(cls: Any, app: Any, **attributes: Any) -> Any:
    """The task of one app: the Job's class in front of the app's own base class."""
    attributes |= {"__module__": cls.__module__, "__doc__": cls.__doc__, "_for_app": True}
    attributes |= {"__qualname__": cls.__qualname__, "__bound__": False}
    combined: Any = type(cls.__name__, (cls, app.Task), attributes, _for_app=True)
    combined.bind(app)
    task = object.__new__(combined)
    task._prepare()
    return task
