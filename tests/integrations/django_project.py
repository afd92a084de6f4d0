"""A Django project on PostgreSQL, whose Jobs report on their connection.

As a script, it runs them in this process in the way that its argument names.
"""

import asyncio
import sys
import time

import django
from asgiref.sync import sync_to_async
from celery import signals
from django.core.management import call_command
from django.db import connection
from django.test import TestCase
from django.utils import timezone

import celery_jobs
from celery_jobs import Job
from tests.support.shop import app, write

django.setup()


def query(sql, *values):
    with connection.cursor() as cursor:
        cursor.execute(sql, values or None)
        return cursor.fetchone()[0] if cursor.description else None


@signals.task_prerun.connect
def set_up(task_id, **_):
    connection.shop_job = query("SELECT %s", task_id)  # Where django-tenants keeps its tenant.
    timezone.activate("Asia/Tokyo")


def report(task, label, zone):
    is_own = connection.shop_job == task.request.id
    write(app, "end", label, is_own=is_own, rows=query("SELECT count(*) FROM orders"), zone=zone)


class Query(Job):
    name = "query"

    def handle(self, label):
        self.update_state(state="PROGRESS")
        report(self, label, timezone.get_current_timezone_name())


class AsyncQuery(Job):
    name = "async_query"

    async def handle(self, label):
        self.update_state(state="PROGRESS")
        await asyncio.sleep(0.05)
        await sync_to_async(report)(self, label, timezone.get_current_timezone_name())


class SlowQuery(Job):
    name = "slow_query"
    timeout = 1
    max_attempts = 2
    retry_delay = 0

    async def handle(self):
        await sync_to_async(query)("SELECT pg_sleep(30)")


if __name__ == "__main__":
    jobs, how = celery_jobs.install(app), sys.argv[1]
    if how == "migrate":
        call_command("migrate")
        query("CREATE TABLE orders (id int)")
    elif how == "test":
        TestCase._enter_atomics()
        query("INSERT INTO orders VALUES (1)")
        jobs.process()
    elif how == "runner":
        with jobs.runner():
            time.sleep(600)
    while how == "process":
        jobs.process()
        time.sleep(0.05)
