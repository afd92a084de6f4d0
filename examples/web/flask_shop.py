"""Flask: a Job that runs inside the app context, as Flask's Celery guide sets it up.

gunicorn flask_shop:web
celery -A flask_shop worker
"""

import os
from pathlib import Path

from celery import Celery, Task
from flask import Flask, current_app, request

import celery_jobs
from celery_jobs import Job, dispatch

web = Flask(__name__)
web.config["GREETING"] = "Welcome"


class InAppContext(Task):
    def __call__(self, *args, **kwargs):
        with web.app_context():
            return self.run(*args, **kwargs)


database = Path(__file__).resolve().with_name("jobs.db")
broker = os.environ.get("BROKER_URL", f"jobs+sqlite:///{database}")
app = Celery("flask_shop", broker=broker, backend="jobs", task_cls=InAppContext)
jobs = celery_jobs.install(app)
if not broker.startswith("jobs+"):
    app.conf.jobs_database_url = os.environ.get("JOBS_DATABASE_URL")


class SendWelcomeEmail(Job):
    def handle(self, email: str) -> str:
        return f"{current_app.config['GREETING']}, {email}"


@web.post("/signup")
def sign_up():
    return {"id": dispatch(SendWelcomeEmail.s(request.args["email"]), priority=10).id}, 202


@web.get("/jobs/<id>")
def show_job(id):
    result = app.AsyncResult(id)
    return {"state": result.state, "result": result.result if result.successful() else None}


@web.get("/health")
def health():
    return {"waiting": jobs.pending_count()}
