"""Records reach a Job by every route, and other tasks are none the wiser."""

import dataclasses

import pytest
from celery import chord, group, signals
from kombu.exceptions import EncodeError

from celery_jobs import ConfigurationError, Job, WrongArguments, dispatch
from celery_jobs.message import Message
from celery_jobs.storage import NewJob
from tests.definition.jobs import APP, Items, Keyed, Make, OnError, Typed, in_place, untyped
from tests.definition.values import Base, Model, Sub
from tests.support.shop import add, echo, plain

ITEM = Sub(7, ("a", 1))
forms = pytest.mark.parametrize("job", [Typed, untyped], ids=["class", "base=Job"])


def got(site):
    site.jobs.process(100)
    return site.order("got")


def routes(job):
    """Each calls the job with 1 and the item, or, as a chord's body, with [1]."""
    return {
        "chain": echo.s(1) | job.signature([ITEM]),
        "keyword": echo.s(1) | echo.s() | job.signature(kwargs={"item": ITEM}),
        "group in a chain": echo.s(1) | group(job.signature([ITEM]), echo.s()),
        "link": echo.s(1).set(link=job.signature([ITEM])),
        "link of a later step": echo.s() | echo.si(1).set(link=job.signature([ITEM])),
        "chord": chord([echo.s(1)], job.signature([ITEM])),
        "chord in a chain": echo.s(1) | chord([echo.s()], job.signature([ITEM])),
        "starmap": job.starmap([(1, ITEM)]),
        "starmap in a chain": echo.s() | job.starmap([(1, ITEM)]),
        "chunks": job.chunks([(1, ITEM)], 1),
    }


@forms
@pytest.mark.parametrize("eager", [False, True])
def test_a_record_arrives_by_each_route_and_the_signature_can_be_used_again(site, job, eager):
    site.configure(task_always_eager=eager, result_extended=True)
    for name, signature in routes(job).items():
        if (eager and name in ("link of a later step", "chunks")) or (eager and "starmap" in name):
            continue  # In eager mode, Celery serializes these itself, or leaves them out.
        site.ledger.write_text("")
        before = repr(signature)
        dispatch(signature)
        assert got(site) == [repr(([1] if "chord" in name else 1, ITEM))], name
        assert repr(signature) == before


@forms
def test_so_it_does_in_a_worker_behind_a_plain_task(anywhere, job):
    anywhere.configure(jobs_key=None).worker(app=APP)
    for signature in routes(job).values():
        signature.apply_async()
    anywhere.until(lambda: len(anywhere.order("got")) == 10)
    assert set(anywhere.order("got")) == {repr((1, ITEM)), repr(([1], ITEM))}


def test_and_through_a_backend_that_polls_for_a_chord(site):
    site.configure(result_backend=f"db+sqlite:///{site.folder}/results.db")
    dispatch(routes(Typed)["chord"])
    site.until(lambda: got(site))
    assert got(site) == [repr(([1], ITEM))]


@forms
@pytest.mark.parametrize("eager", [False, True])
def test_a_retry_may_send_the_request_s_arguments_again(site, job, eager):
    site.configure(task_always_eager=eager)
    job.delay(1, item=ITEM, again=True)
    assert got(site) == [repr((1, ITEM))] * 2


def test_an_error_callback_and_a_bulk_call_get_records_too(site):
    dispatch(plain.s("job", "raise"), link_error=[OnError.signature([ITEM]), in_place.s(ITEM)])
    Items.delay(ITEM), Items.delay(Base(1))
    assert sorted(got(site)) == sorted([*[repr((ITEM,))] * 2, repr((ITEM, Base(1)))])


def test_a_record_that_a_job_returns_goes_on_whole_and_is_stored_as_plain_data(site):
    result = dispatch(Make.s(3) | Keyed.signature())
    assert got(site) == ["(3,)", repr((Sub(3, "x"),))]
    assert result.parent.get(timeout=1) == {"id": 3, "coupon": "x"}


@pytest.mark.parametrize(
    "second", [lambda: Keyed.signature(), lambda: Typed.signature([ITEM]), lambda: add.s(1, 2)]
)
def test_a_result_that_does_not_fit_fails_the_step_that_gets_it(site, second):
    result = dispatch(Make.s(None) | second())
    assert got(site) == ["(None,)"]
    assert (result.parent.state, [job.id for job in site.jobs.failed()]) == ("SUCCESS", [result.id])


def test_an_annotation_changes_nothing_for_plain_tasks(site):
    Typed.delay(1, ITEM)
    with pytest.raises(EncodeError):
        echo.delay(Base(1))


@forms
def test_publish_signals_see_the_values_that_were_passed(site, job):
    seen = []

    def watch(body, **_):
        seen.append(body[0][-1])

    for signal in (signals.before_task_publish, signals.after_task_publish):
        signal.connect(watch, weak=False)
    try:
        job.delay(1, ITEM)
        dispatch(echo.s(1) | job.signature([ITEM]))
        site.jobs.process()
    finally:
        signals.before_task_publish.disconnect(watch), signals.after_task_publish.disconnect(watch)
    assert seen == [ITEM, ITEM, 1, 1, ITEM, ITEM]


def test_under_base_job_annotations_refuse_nothing(site):
    assert untyped("7", None) == untyped.apply(["7", None]).get() == 1
    untyped.delay("7", {"id": 1})
    assert got(site) == [*[repr(("7", None))] * 2, repr(("7", {"id": 1}))]
    with pytest.raises(WrongArguments, match="`first`"):
        site.app.tasks["typed"]("7", ITEM)


def test_typed_is_an_option_of_both_forms(site):
    @site.app.task(base=Job, typed=True, shared=False)
    def strict(pk: int): ...

    class Lenient(Job):
        typed = False

        def handle(self, pk: int): ...

    Lenient.delay("7")
    with pytest.raises(WrongArguments, match="`pk` is annotated `int` but got `str`"):
        strict.delay("7")
    with pytest.raises(ConfigurationError, match="typed is 'yes'"):
        type("Odd", (Job,), {"typed": "yes"})


def store(site, name, body, properties):
    headers = {"task": name, "id": str(len(site.order("got")))}
    message = Message("application/json", "utf-8", headers, properties, body)
    site.jobs.storage.push([NewJob(headers["id"], name, site.queue, 0, message.pack())])


@forms
def test_records_that_were_stored_with_no_packing_are_rebuilt(site, job):
    site.configure(jobs_key=None)
    step = f'{{"task": "{job.name}", "args": [{{"id": 2}}], "kwargs": {{}}, "options": {{}}}}'
    body = f'[[0, {{"id": 1}}], {{}}, {{"chain": [{step}]}}]'
    store(site, job.name, body.encode(), {"jobs_max_attempts": 3})
    assert got(site) == [repr((0, Base(1))), repr((1, Base(2)))]


def test_a_message_from_before_the_task_became_a_job_arrives_as_it_would_have(site):
    store(site.configure(jobs_key=None), "untyped", b'[[0, {"id": 1}], {}, {}]', {})
    assert got(site) == [repr((0, {"id": 1}))]


def test_a_class_may_gain_and_lose_fields_while_its_job_waits(site):
    def define(*fields):
        record = dataclasses.make_dataclass("Record", fields)

        def work(value: record):
            return dataclasses.asdict(value)

        site.configure().app.task(base=Job, name="changing", shared=False, lazy=False)(work)
        return record

    record = define("kept", "lost")
    result = site.app.tasks["changing"].delay(record(1, 2))
    define("kept", ("gained", int, 3))
    site.jobs.process()
    assert result.get(timeout=1) == {"kept": 1, "gained": 3}


@pytest.mark.slow
def test_a_subclass_that_the_worker_lacks_fails_the_job_and_names_the_class(site):
    elsewhere = "from tests.definition.jobs import *; from tests.support.shop import app\n"
    elsewhere += "class Local(Base): pass\nTyped.delay(1, Local(1))"
    assert site.spawn("-c", elsewhere).popen.wait(60) == 0, site.logs()
    assert got(site) == []
    assert "no class __main__.Local; import it" in next(site.jobs.failed()).fail_reason


def test_a_value_that_holds_itself_is_refused(site):
    model = Model()
    model.more = model
    with pytest.raises(WrongArguments, match="holds itself"):
        site.app.task(base=Job, shared=False)(takes_a_model).delay(model)


def takes_a_model(value: Model): ...


def test_a_name_that_only_type_checkers_know_needs_no_quotes(site):
    names = {}
    exec("def ship(order: Unimported, item: Base):\n    return order", {"Base": Base}, names)
    task = site.app.task(base=Job, name="ship", shared=False, unique=True)(names["ship"])
    result = task.delay("x", ITEM)
    site.jobs.process()
    assert result.get(timeout=1) == "x"


def test_a_step_that_cannot_take_a_returned_record_gets_plain_data(anywhere):
    result = dispatch(Make.s(3) | echo.s())
    anywhere.until(lambda: anywhere.jobs.process() is None or result.ready())
    assert (result.get(), list(anywhere.jobs.failed())) == ({"id": 3, "coupon": "x"}, [])
