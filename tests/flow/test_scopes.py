"""`jobs_scope_headers`: jobs of different tenants never stand in for each other."""

import pytest
from celery import signals

from celery_jobs import ConfigurationError, dispatch
from tests.support.flows import APP, Bulk, Debounced, Distinct, Hourly, SerialBulk, Small, variant
from tests.support.shop import Act


def send(signature, tenant, header="_schema_name"):
    return dispatch(signature, headers={header: tenant})


def calls(site):
    return sorted(line["payloads"] for line in site.lines("call"))


def test_only_a_job_of_the_same_scope_is_a_duplicate(each_storage):
    results = [send(Distinct.s("job"), tenant) for tenant in ("a", "b", "a", 7, "7", None)]
    assert [result.duplicate for result in results] == [False, False, True, False, True, False]
    assert dispatch(Distinct.s("job"), headers={"trace": "x"}).duplicate


def test_a_debounced_job_replaces_only_those_of_its_scope(site):
    for label, tenant in (("old", "a"), ("b", "b"), ("a", "a")):
        send(Debounced.s(label), tenant)
    site.until(lambda: site.jobs.process() is None or not site.jobs.pending_count())
    assert sorted(site.order()) == ["a", "b"]


@pytest.mark.parametrize("job", [Bulk, SerialBulk])
@pytest.mark.parametrize("sender", ["knows the Job", "knows no scopes", "knows only its name"])
def test_a_bulk_call_is_of_one_scope(each_storage, job, sender):
    site = each_storage
    scopes = [] if sender == "knows no scopes" else ["_schema_name"]
    app = site.other_app(jobs_scope_headers=scopes, jobs_encrypt_tasks={"*": True})
    if sender == "knows only its name":
        del app.tasks[job.name]
    for tenant in "abcabcab":
        app.send_task(job.name, [tenant], headers={"_schema_name": tenant})
    assert site.jobs.process(100) == 8
    assert all(len(set(call)) == 1 for call in calls(site))
    if sender == "knows the Job":
        assert calls(site) == [["a"] * 3, ["b"] * 3, ["c"] * 2]


def test_a_worker_sorts_what_it_has_read_ahead(own_pool):
    for number in range(60):
        send(SerialBulk.s("abc"[number % 3]), "abc"[number % 3])
    own_pool.worker(app=APP)
    own_pool.until(lambda: sum(map(len, calls(own_pool))) == 60)
    assert all(len(set(call)) == 1 for call in calls(own_pool))


def test_a_bulk_gate_counts_each_scope_and_force_opens_them_all(site):
    for tenant in "aabac":
        send(Small.s(tenant), tenant)
    assert (site.jobs.process(100), calls(site)) == (3, [["a"] * 3])
    assert site.jobs.process(100, force=True) == 2


def test_limits_are_shared_by_all_scopes(site):
    send(Hourly.s("a"), "a"), send(Hourly.s("b"), "b")
    assert site.jobs.process() == 1


@pytest.mark.parametrize("setting", [["tenant"], " tenant, region\n"])
def test_other_headers_can_be_named(site, setting):
    site.configure(jobs_scope_headers=setting)
    assert not any(send(Distinct.s("job"), tenant, "tenant").duplicate for tenant in "ab")
    assert [send(Distinct.s("job"), tenant).duplicate for tenant in "ab"] == [False, True]


def test_a_setting_that_is_no_list_of_names_is_refused(site):
    with pytest.raises(ConfigurationError, match="list of header names"):
        site.configure(jobs_scope_headers=[1]).jobs.dispatch(Act.s("job"))


class Hooked(Act):
    name = "hooked"
    max_attempts = 2
    retry_delay = 0
    tenant, seen = None, []

    def handle(self, *args, **kwargs):
        for hook in ("on_success", "on_temporary_failure", "on_failure"):
            getattr(self.context, hook)(lambda *_, hook=hook: self.note(hook))
        return super().handle(*args, **kwargs)

    def failed(self, exc, job):
        self.note("failed")

    def note(self, hook):
        self.seen.append((hook, Hooked.tenant))


@pytest.fixture
def tenant_signals():
    def enter(task, **_):
        Hooked.tenant = task.request.headers["_schema_name"]

    def leave(**_):
        Hooked.tenant = None

    Hooked.seen.clear()
    signals.task_prerun.connect(enter, weak=False), signals.task_postrun.connect(leave, weak=False)
    yield
    signals.task_prerun.disconnect(enter), signals.task_postrun.disconnect(leave)


@pytest.mark.parametrize("eager", [False, True, "propagating"])
@pytest.mark.parametrize(
    ("script", "hooks"),
    [
        ("ok", ["on_success"]),
        ("raise", ["on_temporary_failure", "on_failure", "failed"]),
        ("expected", ["on_failure", "failed"]),
        ("reject", ["on_failure", "failed"]),
    ],
)
def test_hooks_see_what_task_prerun_set_up(site, tenant_signals, eager, script, hooks):
    site.configure(task_always_eager=bool(eager), task_eager_propagates=eager == "propagating")
    try:
        send(Hooked.s("job", script), "a")
    except ValueError, KeyError:
        assert eager == "propagating"
    site.jobs.process()
    assert Hooked.seen == [(hook, "a") for hook in hooks]


def test_so_does_failed_for_each_job_of_a_bulk_call(site, tenant_signals):
    def failed(self, exc, job):
        Hooked().note("failed")

    job = variant("hooked_bulk", Bulk, failed=failed, max_attempts=1)
    send(job.s("bad"), "a"), send(job.s("bad"), "a"), send(job.s("bad"), "b")
    site.jobs.process()
    assert sorted(Hooked.seen) == [("failed", "a"), ("failed", "a"), ("failed", "b")]
