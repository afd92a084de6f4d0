"""Django: dispatch from a view, once its transaction has committed.

gunicorn django_shop:application
celery -A django_shop worker
"""

import os
from pathlib import Path

import django
from celery import Celery
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import transaction
from django.http import JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST

import celery_jobs
from celery_jobs import Job, dispatch

database = Path(__file__).resolve().with_name("jobs.db")
settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["127.0.0.1", "localhost"],
    SECRET_KEY=os.environ.get("SECRET_KEY") or os.urandom(32).hex(),
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}},
    CELERY_BROKER_URL=os.environ.get("BROKER_URL", f"jobs+sqlite:///{database}"),
    CELERY_RESULT_BACKEND="jobs",
)
django.setup()

app = Celery("django_shop")
app.config_from_object("django.conf:settings", namespace="CELERY")
jobs = celery_jobs.install(app)


class SendWelcomeEmail(Job):
    after_commit = True  # If the view fails and rolls back, no email goes out.

    def handle(self, email: str) -> str:
        return f"Welcome, {email}"


@require_POST
@transaction.atomic
def sign_up(request):
    result = dispatch(SendWelcomeEmail.s(request.GET["email"]), priority=10)
    return JsonResponse({"id": result.id}, status=202)


def show_job(request, id):
    result = app.AsyncResult(id)
    return JsonResponse(
        {"state": result.state, "result": result.result if result.successful() else None}
    )


urlpatterns = [path("signup", sign_up), path("jobs/<id>", show_job)]
application = get_wsgi_application()
