"""The signals with which a scheduler, a launcher or a closed terminal ends a job."""

import signal

_NAMES = ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP")
ENDING_SIGNALS: frozenset[int] = frozenset(getattr(signal, name) for name in _NAMES if hasattr(signal, name))
