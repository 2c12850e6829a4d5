"""Notices a bad step while the run goes on, and does what `on_bad` asks."""
