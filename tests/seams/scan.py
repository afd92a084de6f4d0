"""Finds the private names of other libraries in the package's source."""

import ast
import inspect
import re
from collections import defaultdict
from functools import cache
from importlib import import_module
from pathlib import Path
from textwrap import dedent

from celery.backends.base import Backend
from celery.backends.redis import RedisBackend

import celery_jobs

PACKAGE = Path(celery_jobs.__file__).parent
#: Names with two underscores on each side are Python's or pydantic's protocols, except Celery's.
_PRIVATE = re.compile(r"_[A-Za-z]\w*|__(bound|header|trace)__")
_SELF = {"self", "cls"}


def scan_package():
    """Map each private name that a module uses but does not define to those modules."""
    users = defaultdict(set)
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")
        for name in _scan(ast.parse(path.read_text()), module):
            users[name].add(module)
    return users


def _scan(tree, module):
    defined, used, inherited = set(), set(), set()
    for statement in tree.body:
        is_class = isinstance(statement, ast.ClassDef)
        members = _declared(statement) if is_class else set()
        defined |= members
        for node in ast.walk(statement):
            if is_class and _is_own_attribute(node):
                members.add(node.attr)
                if isinstance(node.ctx, ast.Store):
                    defined.add(node.attr)
            else:
                used.update(_names_in(node))
        if _private(members) and statement.bases:
            cls = getattr(import_module(f"celery_jobs.{module}"), statement.name)
            inherited |= _private(members) & _inherited(cls)
    own = {name for name in defined if not name.endswith("__")}
    return _private(used - own) | inherited


def _is_own_attribute(node):
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in _SELF


def _private(names):
    return set(filter(_PRIVATE.fullmatch, names))


def _declared(statement):
    """The names that the body of a class or module binds."""
    names = set()
    for node in statement.body:
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.AnnAssign(ast.Name(name)):
                names.add(name)
            case ast.Assign(targets):
                names.update(n.id for one in targets for n in ast.walk(one) if hasattr(n, "id"))
    return names


def _names_in(node):
    match node:
        case ast.Attribute(attr=name) | ast.Constant(str(name)) | ast.keyword(str(name)):
            return name.split(".") if " " not in name else ()
        case ast.Import(names):
            return [part for one in names for part in one.name.split(".")]
        case ast.ImportFrom(str(module), names) if not module.startswith("celery_jobs"):
            return [*module.split("."), *(one.name for one in names)]
    return ()


def _inherited(cls):
    """The attributes that `cls` gets from the classes of other libraries."""
    bases = cls.__mro__
    if Backend in bases:  # The package mixes these classes into the app's own result backend.
        bases += RedisBackend.__mro__
    theirs = [
        base for base in bases if base.__module__.startswith(("celery.", "kombu", "billiard"))
    ]
    return {name for base in theirs for name in names_of(base)}


@cache
def names_of(owner):
    """What the source of a class, function or module defines, reads or writes."""
    tree = ast.parse(dedent(inspect.getsource(owner)))
    used = {name for node in ast.walk(tree) for name in _names_in(node)}
    return used | _declared(tree) | (_declared(tree.body[0]) if inspect.isclass(owner) else set())
