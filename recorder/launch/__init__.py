"""The parts of `python -m recorder`. Those that need torch are loaded only once the program has imported it."""
