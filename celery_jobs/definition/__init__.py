"""What is settled when a Job is defined: its registration, options and arguments."""
