"""Rules about which jobs may be stored and when they may start. One rule to a file."""
