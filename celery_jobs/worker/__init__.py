"""Celery's worker side: from a delivered message, through a pool, to the finishing step."""
