"""An attempt, from its start to the outcome that storage applies."""
