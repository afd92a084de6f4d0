"""What the dashboard's buttons do. A GET asks for confirmation, and a POST acts."""

from typing import Any

from flask import Blueprint

from celery_jobs.admin import actions, confirmations
from celery_jobs.admin.plans import ON_FAILED, Plan, Report
from celery_jobs.admin.selection import FIELDS, Scan, full_storage
from celery_jobs.admin.web import api, links
from celery_jobs.admin.web.notices import go_to
from celery_jobs.admin.web.rendering import render
from celery_jobs.admin.web.requests import filled, flag, runtime, selection
from celery_jobs.errors import ConfigurationError, JobNotFound
from celery_jobs.target import Target

routes = Blueprint("forms", __name__)


def _back(action: str, given: dict[str, str]) -> str:
    return links.checked(given.get("back"), "failed" if action in ON_FAILED else "pending")


def _plan_for_one(action: str, given: dict[str, str]) -> Plan:
    return Plan.of_target(runtime(), action, Target.parse(given.get("id"), given.get("key")))


@routes.get(f"/{api.ACTIONS}")
def ask(action: str) -> str:
    given = filled(*FIELDS, "key", "id", "back")
    filters, unread = {name: given[name] for name in FIELDS if name in given}, 0
    if "key" in given or "id" in given:
        plan = _plan_for_one(action, given)
    else:
        plan = Plan.of_selection(scan := Scan(runtime(), selection(given)), action)
        unread = scan.search.unread if scan.search else 0
    return render(
        "confirm.html",
        action=action,
        plan=plan,
        token=confirmations.save(full_storage(runtime()), plan),
        filters=filters,
        unread=unread,
        back=_back(action, given),
    )


@routes.post(f"/{api.ACTIONS}")
def act(action: str) -> Any:
    """For a confirmed `plan`, or for one job as it was when its button was `shown`."""
    given, storage = (
        filled("plan", "key", "id", "shown", "alone", "stop", "back"),
        full_storage(runtime()),
    )
    alone, stop, back = flag(given, "alone"), flag(given, "stop"), _back(action, given)
    if "plan" in given:
        plan = confirmations.load(storage, given["plan"], action)
        report = confirmations.once(
            storage, given["plan"], lambda: plan.apply(runtime(), alone=alone, stop=stop)
        )
        return go_to(back, report)
    if action not in ("retry", "run-now") or "key" not in given:
        raise ConfigurationError(f"To {action} jobs, confirm it on the page that asks")

    def apply() -> Report:
        try:
            return _plan_for_one(action, given).apply(runtime(), alone=alone)
        except JobNotFound:
            return {"gone": 1}

    report = confirmations.once(storage, f"{action}:{given['key']}:{given.get('shown')}", apply)
    page = links.address("job", key=given["key"], id=given.get("id"), back=given.get("back"))
    return go_to(page, report)


@routes.post("/<any(pause, resume):action>")
def pause(action: str) -> Any:
    given = filled("queue", "back")
    actions.set_paused(runtime(), given.get("queue", ""), action == "pause")
    return go_to(links.checked(given.get("back"), ""))


@routes.post("/cancel-batch")
def cancel_batch() -> Any:
    given = filled("id", "back")
    actions.cancel_batch(runtime(), given.get("id", ""))
    return go_to(links.checked(given.get("back"), "batches"))
