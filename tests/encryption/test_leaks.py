"""A marker in arguments, results and exceptions must show up nowhere."""

import json
import re
import socket
from contextlib import suppress

import pytest
from celery import chain, chord

from celery_jobs import dispatch
from tests.support.processes import until
from tests.support.shop import Act, add, echo, note, plain, plain_retrying
from tests.support.site import KEY_A

MARKER = "S3CRETmarker"


def exposures(site):
    """Run the marker through everything, and return where it can be read."""
    site.configure(result_extended=True, task_send_sent_event=True, task_track_started=True)
    events = []
    with site.app.connection_for_read() as connection:
        receiver = site.app.events.Receiver(connection, handlers={"*": events.append})
        with receiver.consumer_context(wakeup=False) as (listening, _, _):
            with suppress(socket.timeout):  # On Redis, kombu subscribes only now.
                listening.drain_events(timeout=0.1)
            worker = site.worker("-E", "-l", "DEBUG", concurrency=2)
            failing = [
                dispatch(Act.s("job", "raise", data=MARKER)),
                dispatch(plain_retrying.s("plain", "raise", data=MARKER)),
                dispatch(plain.s("max retries", "retry", data=MARKER)),
                site.app.send_task("act", ["by name", "raise"], {"data": MARKER}),
            ]
            passing = {
                "result": dispatch(Act.s("result", data=MARKER)),
                "chain": dispatch(chain(echo.s(MARKER), add.s(""), echo.s())),
                "chord": dispatch(chord([echo.s(MARKER), add.s(MARKER, "")], echo.s())),
                "link": dispatch(echo.s(MARKER), link=note.s(label="linked")),
                "chunks": dispatch(add.chunks([(MARKER, "")] * 3, 2)),
                "map": dispatch(echo.map([MARKER])),
            }
            broken_chord = dispatch(chord([plain.s("member", "raise", data=MARKER)], echo.s()))
            for result in passing.values():
                assert MARKER in str(result.get(timeout=60))
            with pytest.raises(Exception, match=MARKER):
                broken_chord.get(timeout=30)
            assert all(MARKER in str(site.failure(result).kwargs) for result in failing)
            assert MARKER in site.failure(failing[0]).errors[1].traceback
            assert MARKER in failing[0].traceback
            assert failing[0].kwargs == {"data": MARKER}

            held = [dispatch(Act.s(f"held {n}", "wait:go", data=MARKER)) for n in range(3)]
            dispatch(Act.s("delayed", data=MARKER), delay=3600)
            site.started("held 1")
            inspect = site.app.control.inspect(limit=1, timeout=10)
            # celery_jobs:Pool reserves nothing behind a slow job.
            site.until(lambda: inspect.reserved()["w0@x"] or site.pool == "jobs")
            site.until(lambda: len(inspect.active()["w0@x"]) == 2)
            replies = [inspect.active(), inspect.reserved(), inspect.query_task(held[0].id)]

            def heard():
                with suppress(socket.timeout):
                    while True:
                        listening.drain_events(timeout=0.1)
                kinds = ("sent", "received", "started", "succeeded", "retried", "failed")
                return {f"task-{kind}" for kind in kinds} <= {event["type"] for event in events}

            until(heard, 10, lambda: {event["type"] for event in events})
    # A traceback in the worker's own log stays readable.
    log = re.sub(rf"went wrong {MARKER}", "", worker.logs())
    places = {
        "storage": site.stored_bytes().decode("latin-1"),
        "events": json.dumps(events),
        "inspect": json.dumps(replies),
        "log": log,
    }
    return {
        place: text[max(0, text.index(MARKER) - 300) :][:400]
        for place, text in places.items()
        if MARKER in text
    }


def test_with_a_key_the_marker_is_nowhere(anywhere):
    assert exposures(anywhere) == {}


def test_without_a_key_the_same_search_finds_it_everywhere(anywhere):
    assert set(exposures(anywhere.configure(jobs_key=None))) == {
        "storage",
        "events",
        "inspect",
        "log",
    }


def test_the_key_is_in_no_report(site):
    site.configure(jobs_key=[KEY_A])
    worker = site.worker(pool="solo").ready()
    conf = site.app.control.inspect(limit=1, timeout=10).conf()
    assert conf["w0@x"]["jobs_key"] == "********"
    assert KEY_A not in json.dumps(conf) + site.celery("report") + worker.logs()


def test_log_records_carry_no_arguments_or_result(site, caplog):
    caplog.set_level("DEBUG")
    dispatch(Act.s("job", data=MARKER))
    site.jobs.process()
    [success] = [record for record in caplog.records if "succeeded" in record.getMessage()]
    assert success.data["return_value"] == success.data["kwargs"] == "<encrypted>"
    assert MARKER not in repr([vars(record) for record in caplog.records])
