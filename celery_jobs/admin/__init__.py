"""What operators use: the actions in this folder, through `cli/` and `web/`."""
