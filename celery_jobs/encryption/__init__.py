"""AES-256-GCM for payloads, results and errors, and what keeps them out of logs and events."""
