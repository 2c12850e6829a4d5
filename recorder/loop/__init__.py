"""The events of a training loop, for any number of listeners."""
