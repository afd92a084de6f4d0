"""The private names of other libraries that the package uses. Each has a test that it is still
where the package expects it, and only the modules listed here may use it."""

import inspect
from pkgutil import resolve_name

import celery
import kombu
import pytest
from celery.app import trace
from celery.worker.request import Request

from tests.seams.scan import names_of, scan_package

APP, TASK = "celery.app.base:Celery", "celery.app.task:Task"
KEY_VALUE, REDIS = (
    "celery.backends.base:BaseKeyValueStoreBackend",
    "celery.backends.redis:RedisBackend",
)
BILLIARD = "billiard.pool:Pool"
SERIALIZERS = "kombu.serialization:SerializerRegistry"
SESSION, CANCEL_SCOPE = "sqlalchemy.orm:Session", "anyio._backends._asyncio:CancelScope"

#: By name: the classes, functions or modules that have it, and the modules that use it.
SEAMS = {
    # Celery
    "__bound__": (TASK, "definition.class_form job definition.arguments.annotations"),
    "__header__": (APP, "definition.class_form definition.arguments.steps publish.template"),
    "__trace__": ("celery.app.trace:fast_trace_task", "execution.ending worker.consumer"),
    "_announce_revoked": ("celery.worker.request:Request", "worker.request"),
    "_apply_result": ("celery.worker.request:Request", "worker.prefork"),
    "_backend": (APP, "installer"),
    "_backend_cache": (APP, "testing.fixture"),
    "_cache": (f"celery.backends.base:Backend {BILLIARD}", "backend.sealed_results worker.prefork"),
    "_call_task_errbacks": ("celery.backends.base:Backend", "backend"),
    "_chord_zset": (REDIS, "backend.sealed_chords"),
    "_decorated": (APP, "definition.class_form"),
    "_dump_pydantic_arguments": (APP, "publish.template"),
    "_finalize_mutex": (APP, "definition.class_form"),
    "_get_active_apps": ("celery._state", "definition.class_form"),
    "_get_info": ("celery.concurrency.base:BasePool", "worker.pool.pool"),
    "_encode": ("celery.backends.base:Backend", "backend.store"),
    "_get_result_meta": ("celery.backends.base:Backend", "backend.store"),
    "_get_task_meta_for": (KEY_VALUE, "backend.sealed_results backend.store"),
    "_mget_to_results": (KEY_VALUE, "backend.sealed_results"),
    "_pool": (f"{APP} {BILLIARD}", "testing.fixture worker.prefork"),
    "_producer_pool": ("celery.app.amqp:AMQP", "testing.fixture"),
    "_restore_group": (KEY_VALUE, "backend.sealed_chords"),
    "_state": ("celery.app.base", "definition.class_form execution.task_stack"),
    "_task_stack": ("celery._state", "execution.task_stack"),
    "_tasks": (APP, "publish.amqp"),
    "_to_keys": ("celery.utils.collections:ConfigurationView", "runtime"),
    "_unpack_chord_result": (REDIS, "backend.sealed_chords"),
    **dict.fromkeys(
        ("_flush_writer", "_on_hard_timeout", "_write_to", "_writer"),
        ("celery.concurrency.asynpool:AsynPool", "worker.prefork"),
    ),
    # kombu, billiard and redis-py
    "_decoders": (SERIALIZERS, "codec"),
    "_encoders": (SERIALIZERS, "codec"),
    "_q_for_pri": ("kombu.transport.redis:Channel", "broker.backlog"),
    "_queue_bind": ("kombu.transport.redis:Channel", "broker.full_redis"),
    "_create_client": ("kombu.transport.redis:Channel", "broker.full_redis"),
    "_accepted": ("billiard.pool:ApplyResult", "worker.prefork"),
    "_do_exit": ("billiard.pool:Worker", "worker.prefork"),
    "_config": ("billiard.process:BaseProcess", "worker.pool.child_main"),
    "_sock": ("redis.connection:AbstractConnection", "storage.redis.connection"),
    # The transactions that `after_commit` follows
    "_autobegin": ("sqlalchemy.engine:Connection", "integrations.sqlalchemy_core"),
    "_connection_for_bind": ("sqlalchemy.orm:SessionTransaction", "integrations.sqlalchemy_core"),
    "_do_close": ("sqlalchemy.engine:RootTransaction", "integrations.sqlalchemy_core"),
    "_do_rollback": ("sqlalchemy.engine:RootTransaction", "integrations.sqlalchemy_core"),
    "_on_connect_isolation_level": (
        "sqlalchemy.engine.default:DefaultDialect",
        "integrations.sqlalchemy_core",
    ),
    "_deleted": (SESSION, "integrations.sqlalchemy_orm"),
    "_modified": ("sqlalchemy.orm.identity:IdentityMap", "integrations.sqlalchemy_orm"),
    "_new": (SESSION, "integrations.sqlalchemy_orm"),
    "_sessions": ("sqlalchemy.orm.session", "integrations.sqlalchemy_orm"),
    "_child_scopes": (CANCEL_SCOPE, "integrations.caller"),
    "_host_task": (CANCEL_SCOPE, "integrations.caller"),
    "_from_testcase": ("django.db.transaction:Atomic", "integrations.django"),
    "_restore_context": ("asgiref.sync", "execution.awaiting"),
    # Python
    "_set_running_loop": ("asyncio.events", "execution.loop"),
    "_name": ("typing:_SpecialForm", "definition.arguments.annotations"),
}
#: The package's own, those that Python documents, and text that only looks like a name.
NOT_SEAMS = {
    *(
        "_celery_jobs_identity",
        "_class_form_jobs",
        "_fire",
        "_for_app",
        "_job",
        "_prepare",
        "_work",
    ),
    *("_asdict", "_exit", "_fields", "_make", "_replace"),
    *("_at", "_schema_name"),
}


@pytest.mark.parametrize("name", SEAMS)
def test_a_private_name_is_still_where_it_is_expected(name):
    for owner in SEAMS[name][0].split():
        assert name in names_of(resolve_name(owner))


def test_no_other_private_name_is_used_and_none_elsewhere():
    found = {name: users for name, users in scan_package().items() if name not in NOT_SEAMS}
    assert found == {name: set(users.split()) for name, (_, users) in SEAMS.items()}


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
