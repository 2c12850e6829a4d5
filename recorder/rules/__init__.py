"""What the recorder and the analyzer must agree on: what counts as harm. Needs no torch."""
