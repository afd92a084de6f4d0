"""The private parts of Celery, kombu and SQLAlchemy that the library leans on."""

import asyncio
import inspect
import re
from pathlib import Path

import celery
import kombu
import pytest
import sqlalchemy.orm
from celery.app import trace
from celery.worker.request import Request

import celery_jobs


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (trace.fast_trace_task, "task uuid request body content_type content_encoding"),
        (trace.trace_task_ret, "name uuid request body content_type content_encoding"),
        (celery.Task.retry, "self args kwargs exc throw eta countdown max_retries"),
        (celery.app.amqp.AMQP.as_task_v2, "self task_id name args kwargs countdown eta"),
        (
            kombu.Message.__init__,
            "self body delivery_tag content_type content_encoding delivery_info properties headers",
        ),
        (Request.on_timeout, "self soft timeout"),
    ],
)
def test_what_is_called_by_position_keeps_its_order(function, parameters):
    names = parameters.split()
    assert list(inspect.signature(function).parameters)[: len(names)] == names


def test_every_private_name_that_is_used_is_defined_somewhere():
    def source(*modules):
        folders = [Path(module.__file__).parent for module in modules]
        return "".join(path.read_text() for folder in folders for path in folder.rglob("*.py"))

    ours = source(celery_jobs)
    theirs = source(celery, kombu, asyncio, sqlalchemy.orm)
    defined = set(
        re.findall(r"(?:def |class |\.|^\s*|, )(_[a-z]\w*)(?=[:,]| =)", ours + theirs, re.MULTILINE)
    )
    defined.update(
        re.findall(r"(?:def|class) (_\w+)", ours + theirs), re.findall(r'"(_\w+)"', ours)
    )
    of_tuples = {"_replace", "_asdict", "_make", "_fields", "_exit"}
    assert set(re.findall(r"(?<!self)\.(_[a-z]\w*)", ours)) - defined - of_tuples <= {"_state"}
