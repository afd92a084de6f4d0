"""The Celery app and its Jobs. Run as a script, it dispatches each Job once for each tenant."""

import asyncio
import json
import os

import django
from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import connection

import celery_jobs
from celery_jobs import Job
from tests.support import shop

given = json.loads(os.environ["SHOP_SETTINGS"])
apps = ["django_tenants", "django.contrib.contenttypes", "tests.integrations.tenancy"]
settings.configure(
    DATABASES={"default": given["shop_database"]},
    DATABASE_ROUTERS=["django_tenants.routers.TenantSyncRouter"],
    INSTALLED_APPS=apps,
    SHARED_APPS=apps,
    TENANT_APPS=apps[1:2],
    TENANT_MODEL="tenancy.Tenant",
    TENANT_DOMAIN_MODEL="tenancy.Domain",
)
django.setup()

from django_tenants.utils import get_tenant_model, schema_context  # noqa: E402
from tenant_schemas_celery.app import CeleryApp  # noqa: E402

app = CeleryApp("tenancy")
celery_jobs.install(app)
app.conf.update(given)


def note(what, sender):
    with connection.cursor() as cursor:
        cursor.execute("SELECT current_schema()")
        shop.write(app, "ran", what, sender=sender, schema=cursor.fetchone()[0])


class Unique(Job):
    name = "tenancy.unique"
    unique = celery_jobs.Unique(key=lambda sender: "invoice 1")

    def handle(self, sender):
        note("unique", sender)
        self.context.on_success(lambda context: note("on_success", sender))


class Debounced(Job):
    name = "tenancy.debounced"
    debounce = celery_jobs.Debounce(0.2, key=lambda sender: "invoice 1")

    def handle(self, sender):
        note("debounced", sender)


class Bulk(Job):
    name = "tenancy.bulk"
    bulk = True

    def handle(self, payloads):
        note("bulk", " ".join(set(payloads.values())))


class Awaiting(Job):
    name = "tenancy.awaiting"

    async def handle(self, sender):
        await asyncio.sleep(0.1)
        await sync_to_async(note)("async", sender)
        Child.delay(sender)


class Child(Job):
    name = "tenancy.child"

    def handle(self, sender):
        note("child", sender)


class Failing(Job):
    name = "tenancy.failing"
    max_attempts = 2
    retry_delay = 0

    def handle(self, sender):
        self.context.on_temporary_failure(lambda *_: note("on_temporary_failure", sender))
        self.context.on_failure(lambda *_: note("on_failure", sender))
        raise ValueError(sender)

    def failed(self, exc, job):
        note("failed", job.args[0])


if __name__ == "__main__":
    with connection.schema_editor() as editor:
        editor.create_model(get_tenant_model())
    for name in ("north", "south"):
        connection.cursor().execute(f"CREATE SCHEMA {name}")
        get_tenant_model().objects.bulk_create([get_tenant_model()(schema_name=name)])
    for job in (Unique, Unique, Debounced, Debounced, Bulk, Bulk, Awaiting, Failing):
        for name in ("north", "south"):
            with schema_context(name):
                job.delay(name)
