"""`celery_jobs:Pool`: children that claim for themselves, under a main process that supervises."""
