"""Callbacks for training libraries. Each module imports its library, so import only the one that you use."""
