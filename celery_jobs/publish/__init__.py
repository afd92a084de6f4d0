"""From `apply_async` to the storage or the broker."""
