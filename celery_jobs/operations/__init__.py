"""What the command line, the dashboard and the HTTP API have in common."""
