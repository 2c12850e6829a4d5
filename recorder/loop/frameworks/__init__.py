"""Follows training frameworks that wrap the optimizer, and scale the loss themselves."""
