"""An attempt at a claimed job: decoding it, running it, and deciding its outcome."""
