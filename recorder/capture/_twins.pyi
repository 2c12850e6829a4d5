from collections.abc import Mapping

def bind(objects: Mapping[str, object], /) -> None:
    """Hands over the objects that csrc/twins.h lists. Every other function is the twin of the method of its name."""
