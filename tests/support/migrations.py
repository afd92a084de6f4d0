def finish_migration(storage):
    """A worker's maintenance loop takes the same steps, a second apart."""
    storage.check()
    while not storage.is_backfilled:
        storage.maintain()
