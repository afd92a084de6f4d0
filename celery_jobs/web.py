"""The dashboard, the HTTP API and the metrics. They need the extra `web`."""

from celery_jobs.admin.web.mounts import django_urls, mount_fastapi, mount_flask

__all__ = ["django_urls", "mount_fastapi", "mount_flask"]
