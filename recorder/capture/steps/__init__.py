"""Begins and ends steps, marks their tensors, and hands their rows to the sink."""
