"""Jobs under flow rules."""

import celery_jobs
from celery_jobs import Concurrency, Debounce, Job, Throttle, Unique
from celery_jobs.definition.arguments.parameters import Call
from celery_jobs.flow import admission
from celery_jobs.flow.rule import StartRequest
from celery_jobs.runtime import runtime_of
from tests.support import shop
from tests.support.shop import Act

APP = "tests.support.flows:app"


def by_data(label, *script, data=None):
    return data


def variant(name, base=Act, **options):
    return type(name, (base,), {"name": name, **options})


def admit(site, job, signature):
    """Ask the rules whether a claimed job may start, as a worker would."""
    task, call = site.app.tasks[job.name], Call(signature.args, signature.kwargs)
    rules = task.flow_rules
    request = StartRequest(job, rules.keys(task, call, runtime_of(site.app).flow_salt, ()))
    verdict = admission.admit(site.jobs.storage, rules, [request], skip_gate=bool(rules.bulk_size))
    return bool(verdict.admitted)


Distinct = variant("distinct", unique=True)
DistinctByData = variant("distinct_by_data", unique=Unique(key=by_data))
UntilStarted = variant("until_started", unique=Unique(key=by_data, until="started"))
OncePerPeriod = variant("once_per_period", unique=Unique(period=1.5))
Debounced = variant("debounced", debounce=Debounce(0.8, key=by_data))
Throttled = variant("throttled", throttle=Throttle(20, per=1, key=by_data))
Spacious = variant("spacious", throttle=Throttle(1_000_000))
Brisk = variant("brisk", throttle=Throttle(500))
Quota = variant("quota", throttle=Throttle(600, per=600))
Trickle = variant("trickle", throttle=Throttle(1, per=0.2), max_attempts=1)
Hourly = variant("hourly", throttle=Throttle(1, per=3600, key=by_data, name="api"))
AlsoHourly = variant("also_hourly", throttle=Throttle(1, per=3600, key=by_data, name="api"))
Alone = variant("alone", concurrency=Concurrency(1, key=by_data))
Triple = variant("triple", concurrency=3)
AloneLimited = variant("alone_limited", concurrency=1, unique=True, time_limit=1, max_attempts=2)
Both = variant("both", concurrency=Concurrency(1, key=by_data), throttle=Throttle(10, per=0.5))
Gated = variant("gated", minimum_count=3)
Periodic = variant("periodic", update_interval=1.5)


class Bulk(Job):
    """A payload that starts with "bad" is not returned. Others can be steps of a script."""

    name = "bulk"
    bulk = True
    retry_delay = 0.2

    def handle(self, payloads: dict[str, str]):
        values = list(payloads.values())
        shop.write(self.app, "call", self.name, payloads=values, ids=list(payloads))
        shop.act(self, self.name, " ".join(v[3:] for v in values if v.startswith("do ")))
        if "false" in values:
            return False
        if "stranger" in values:
            return ["not given"]
        return [id for id, value in payloads.items() if not value.startswith("bad")]

    def failed(self, exc, job):
        shop.write(self.app, "hook", job.args[0])


Big = variant("big", Bulk, bulk_size=1000)
Small = variant("small", Bulk, bulk_size=10, minimum_count=3, max_wait=1.5)
Digest = variant("digest", Bulk, bulk_size=4, minimum_count=2, update_interval=1.5)
SerialBulk = variant("serial_bulk", Bulk, bulk_size=5, concurrency=1)


class Report(Job):
    name = "report"

    def handle(self, batch_id, label):
        batch = celery_jobs.get_batch(batch_id)
        counts = [batch.total, batch.succeeded, batch.failed, batch.dropped]
        shop.write(self.app, "report", label, counts=counts)


def __getattr__(name):
    if name == "app":
        return shop.app
    raise AttributeError(name)
