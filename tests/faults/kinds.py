"""The faults. Each is called with the fleet and one of its workers, and ends before it returns."""

import signal
import sqlite3
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

from celery_jobs import QueueUnavailable, dispatch
from tests.faults import load
from tests.faults.checker import LEASE
from tests.faults.load import Debounced, Distinct, Doomed, Limited, Returning, Simple

#: Over twice the default `jobs_dispatch_timeout`, so that a request and its retry both time out.
STALL_SECONDS = 13
GRACE_SECONDS = 2
REDIS_ROOM_BYTES = 16 * 2**20

# Processes


def kill_child(fleet, worker):
    with suppress(psutil.NoSuchProcess, IndexError):
        fleet.rng.choice(psutil.Process(worker.pid).children()).kill()


def kill_worker(fleet, worker):
    for n in range(4):  # So that it dies in the middle of a job.
        with suppress(QueueUnavailable):
            fleet.send(Simple, fleet.label("slow", n), seconds=0.5)
    time.sleep(0.2)
    worker.kill()


def freeze_worker(fleet, worker):
    worker.send(signal.SIGSTOP)
    time.sleep(LEASE + 1)
    worker.send(signal.SIGCONT)


def kill_sender(fleet, worker):
    fleet.sender.kill()
    fleet.start_sender()


def _await_exit(fleet, worker):
    try:
        worker.popen.wait(30)
    except subprocess.TimeoutExpired:
        worker.popen.send_signal(signal.SIGUSR1)  # Celery prints its threads' stacks.
        time.sleep(1)
        fleet.hung.append(worker.logs()[-12000:])
        worker.kill()


def deploy(fleet, worker):
    """TERM to the main process, as from Kubernetes, or to all, as from systemd and Heroku."""
    fleet.rng.choice([worker.popen.send_signal, worker.send])(signal.SIGTERM)
    _await_exit(fleet, worker)


def deploy_while_reconnecting(fleet, worker):
    fleet.rng.choice([cut_connections, restart_server])(fleet, worker)
    time.sleep(fleet.rng.choice([0, 0.05, 1]) * fleet.rng.random())
    deploy(fleet, worker)


def deploy_with_kill(fleet, worker):
    """TERM to every process, a grace period that some jobs outlast, and KILL."""
    labels = [fleet.label("lasting", n) for n in range(2)]
    with suppress(QueueUnavailable):
        for job, label in zip((Simple, load.Awaiting), labels, strict=True):
            fleet.send(job, label, seconds=3 * GRACE_SECONDS)
        fleet.wait_for("start", labels, seconds=1)
    worker.send(signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        worker.popen.wait(GRACE_SECONDS)
    worker.kill()


def rotate_key(fleet, worker):
    fleet.site.configure(jobs_key=",".join(fleet.site.settings["jobs_key"].split(",")[::-1]))
    kill_sender(fleet, worker)
    deploy(fleet, worker)


def _clock_jumps(fleet):
    return sum(fault.kind == "jump_clock" for fault in fleet.faults)


def jump_clock(fleet, worker):
    """SQLite's clock is the machine's own, so there it jumps for every process."""
    jumps = 1 + _clock_jumps(fleet)
    draft = Path(f"{fleet.site.ledger}.draft")
    draft.write_text(str(3600 * (jumps if fleet.sqlite else fleet.rng.choice([-1, 1]))))
    draft.rename(f"{fleet.site.ledger}.clock.{'all' if fleet.sqlite else worker.pid}")
    time.sleep(LEASE / 2)


# Servers


def freeze_server(fleet, worker, seconds=LEASE + 1):
    """Beside RabbitMQ, either the broker or the storage."""
    if fleet.server and not (fleet.sqlite and fleet.rng.random() < 0.5):
        fleet.server.send(signal.SIGSTOP)
        time.sleep(seconds)
        fleet.server.send(signal.SIGCONT)
        return
    with closing(sqlite3.connect(fleet.sqlite, timeout=30)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        time.sleep(seconds)


def stall_server(fleet, worker):
    """It stalls while the first steps of some chains run, whose second steps may start only once."""
    labels = [fleet.label("chain", n) for n in range(2)]
    with suppress(QueueUnavailable):
        for label in labels:
            dispatch(Simple.si(label, seconds=1) | load.Single.si(f"{label}>once"), priority=9)
            load.write("sent", label)
            load.write("sent", f"{label}>once")
        fleet.wait_for("start", labels[:1])
    freeze_server(fleet, worker, STALL_SECONDS)


def restart_server(fleet, worker):
    fleet.server.stop()
    fleet.server.start()


def cut_connections(fleet, worker):
    if "redis" in fleet.name:
        for kind in ("normal", "pubsub"):
            fleet.server.master.command("CLIENT", "KILL", "TYPE", kind)
        return
    if "rabbit" in fleet.name:
        fleet.proxy.cut()
        return
    import psycopg

    with psycopg.connect(fleet.server.url) as connection:
        connection.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE pid <> pg_backend_pid() AND backend_type = 'client backend'"
        )


def fail_over(fleet, worker):
    fleet.server.fail_over()


def crash_master(fleet, worker):
    fleet.server.fail_over(crash=True)


def fill_disk(fleet, worker):
    with fleet.disk.full():
        try:
            for n in range(100):  # The storage may have room to spare in its files.
                label = fleet.label("large", n)
                fleet.send(Simple, label, "x" * 4_000_000, priority=1, delay=LEASE)
            raise AssertionError("The full disk took 400 MB")
        except QueueUnavailable:
            time.sleep(LEASE + 1)
    if "redis" in fleet.name:
        fleet.server.recover_from_full_disk()
    elif fleet.server:
        fleet.server.start()  # It may have given up.


def fill_redis(fleet, worker):
    """Chains fill it to `maxmemory`, and their results and next steps need more room still."""
    site, master, labels = fleet.site, fleet.server.master, []
    site.jobs.pause(site.queue)  # Or the workers might drain it as fast as it is filled.
    master.command("CONFIG", "SET", "maxmemory", fleet.stored_bytes() + REDIS_ROOM_BYTES)
    with suppress(QueueUnavailable):
        for n in range(REDIS_ROOM_BYTES // len(load.LARGE_RESULT) * 4):
            label = fleet.label("filler", n)
            first = Returning.s(load.LARGE_RESULT, label=label, large=True)
            second = Returning.s(label=f"{label}>next", large=True)
            dispatch(first | second, priority=1)
            labels += [label, f"{label}>next"]
        raise AssertionError("Redis took four times what it had room for")
    for label in labels:
        load.write("sent", label)
    site.jobs.resume(site.queue)
    fleet.wait_for("end", labels, 60)
    master.command("CONFIG", "SET", "maxmemory", 0)


# The storage interface, as `patches` changes it


def refuse_writes(fleet, worker):
    outcome, result, step = (fleet.label(f"refused-{w}") for w in ("outcome", "result", "step"))
    with suppress(QueueUnavailable):
        fleet.send(Simple, outcome, task_id=outcome, priority=0)
        dispatch(Returning.s(label=result, large=True), task_id=result)
        load.write("sent", result)
        dispatch(Simple.si(step) | Simple.si(f"{step}>next").set(task_id=f"{step}>next"))
        load.write("sent", step)
        fleet.wait_for("end", [outcome, result, step])


def drop_wake_ups(fleet, worker):
    """No later job shares the limit of these, so nothing else would wake the blocked ones."""
    switch = Path(f"{fleet.site.ledger}.no-wake-ups")
    labels = [fleet.label("limited", n) for n in range(3)]
    switch.touch()
    with suppress(QueueUnavailable):
        for label in labels:
            fleet.send(Limited, label, labels[0], seconds=0.3)
    time.sleep(LEASE + 1)
    switch.unlink()


# What users do


def reuse_ids(fleet, worker):
    jobs, id = fleet.site.jobs, fleet.label("id")
    with suppress(QueueUnavailable):
        # An id is cancelled while its job waits, and while it runs, and is used again each time.
        waiting, running = fleet.label("cancelled"), fleet.label("running")
        due = time.monotonic() + LEASE
        # SQLite's clock is each process's own, and that of this one has not jumped.
        behind = 3600 * _clock_jumps(fleet) * bool(fleet.sqlite)
        dispatch(Simple.s(waiting), task_id=id, delay=LEASE + behind)
        jobs.cancel(id)
        if time.monotonic() < due:
            load.write("withdrawn", waiting)
        dispatch(Simple.s(running, seconds=0.5), task_id=id, priority=9)
        fleet.wait_for("start", [running])
        jobs.cancel(id)
        fleet.send(Simple, fleet.label("reused"), task_id=id)

        # Two jobs fail under the id while two others run under it.
        for n in range(2):
            fleet.send(Simple, fleet.label("shared", n), seconds=1, task_id=id)
            fleet.send(Doomed, fleet.label("doomed", n), task_id=id)
        fleet.wait_for("end", [fleet.label("shared", n) for n in range(2)])


def roll_back(fleet, worker):
    """A user's transaction dispatches against the locks of live jobs, outlasts the lease, and is
    rolled back. Those jobs must run as if it had never been."""
    import psycopg

    key = fleet.label("key")
    with suppress(QueueUnavailable), closing(psycopg.connect(fleet.server.url)) as connection:
        running = [fleet.label("limited"), fleet.label("debounced")]
        fleet.send(Limited, running[0], key, seconds=1.5)
        fleet.send(Debounced, running[1], f"{key}.running", seconds=1.5)
        fleet.send(Limited, fleet.label("limited", 1), key)
        fleet.wait_for("start", running)
        fleet.send(Debounced, fleet.label("debounced", 1), f"{key}.waiting", delay=1)

        calls = [(Limited, key), (Debounced, f"{key}.running"), (Debounced, f"{key}.waiting")]
        calls += [(Distinct, key), (Distinct, fleet.rng.randrange(load.KEYS)), (Simple, 0)]
        for n, (job, its_key) in enumerate(calls):
            load.write("withdrawn", label := fleet.label("rolled-back", n))
            dispatch(job.s(label, its_key), priority=9, connection=connection)
        time.sleep(LEASE + 1)
        connection.rollback()
        fleet.send(Distinct, fleet.label("unique"), key)


def applicable(fleet):
    """The faults that can hit this fleet, each as often as it should happen."""
    kinds = [kill_child] * 4 + [kill_worker] * 3 + [kill_sender, deploy, rotate_key, jump_clock]
    kinds += [freeze_worker, freeze_server, stall_server, refuse_writes, drop_wake_ups, reuse_ids]
    kinds += [deploy_with_kill] + [deploy_while_reconnecting] * bool(fleet.server)
    kinds += [fill_disk] * fleet.disk.can_fill
    kinds += [restart_server, cut_connections, cut_connections] * bool(fleet.server)
    kinds += [fail_over, crash_master, fill_redis] * ("redis" in fleet.name)
    return kinds + [roll_back] * ("postgresql" in fleet.name)
