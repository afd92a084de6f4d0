"""One kombu transport over any storage."""
