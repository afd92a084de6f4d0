# The image of the worker, the example web app and the dashboard in docker-compose.yml.
FROM python:3.15-slim
WORKDIR /src
COPY pyproject.toml README.md ./
COPY celery_jobs celery_jobs
RUN pip install --no-cache-dir ".[redis,postgres,web]" gunicorn
COPY examples/web /app
WORKDIR /app
USER nobody
