"""The dashboard, the HTTP API and the metrics. `celery_jobs.web` has the public names."""
