"""Gets a Job's arguments to its handler unchanged, or says at dispatch why it cannot."""
