"""`watch=True`: tapes the calls of a live step, checks it cheaply, and records a replay of it if it went bad."""
