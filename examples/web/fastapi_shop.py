"""FastAPI: dispatch from an async handler, to an async Job with a typed argument.

uvicorn fastapi_shop:web
celery -A fastapi_shop worker
"""

import os
from pathlib import Path

from celery import Celery
from fastapi import FastAPI
from pydantic import BaseModel

import celery_jobs
from celery_jobs import Job, adispatch

web = FastAPI()
database = Path(__file__).resolve().with_name("jobs.db")
broker = os.environ.get("BROKER_URL", f"jobs+sqlite:///{database}")
app = Celery("fastapi_shop", broker=broker, backend="jobs")
jobs = celery_jobs.install(app)


class Customer(BaseModel):
    email: str


class SendWelcomeEmail(Job):
    async def handle(self, customer: Customer) -> str:
        return f"Welcome, {customer.email}"


@web.post("/signup", status_code=202)
async def sign_up(email: str):
    result = await adispatch(SendWelcomeEmail.s(Customer(email=email)), priority=10)
    return {"id": result.id}


@web.get("/jobs/{id}")
def show_job(id: str):
    result = app.AsyncResult(id)
    return {"state": result.state, "result": result.result if result.successful() else None}
