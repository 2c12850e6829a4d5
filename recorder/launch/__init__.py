"""The parts of `python -m recorder`. None imports torch before the program does."""
