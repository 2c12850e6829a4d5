"""Where each module sits in its model."""

from collections.abc import Sequence

from analyzer.errors import unknown
from analyzer.findings.graph.flow import Flow
from analyzer.model import Frame

Path = tuple[str, ...]


def module_path(module: str) -> Path:
    """`encoder.layer.3` is two levels down: an index belongs to the name of its list."""
    parts: list[str] = []
    for part in module.split(".") if module else ():
        if part.isdigit() and parts and not parts[-1].rpartition(".")[2].isdigit():
            parts[-1] += f".{part}"
        else:
            parts.append(part)
    return tuple(parts)


def common_path(paths: Sequence[Path]) -> Path:
    first, last = min(paths), max(paths)
    shared = next((at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
    return first[:shared]


class Modules:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        samples = {flow.modules[vertex]: vertex for vertex in flow.order}
        self._roots = _unprefixed_roots({module: flow.stack(vertex) for module, vertex in samples.items() if module})
        self.paths = {module: () if module in self._roots else module_path(module) for module in samples}

    def depth(self, module: str | None) -> int:
        return 0 if module is None or module in self._roots else len(module_path(module))

    def inside(self, module: str | None) -> list[int]:
        """The vertices of this module and its parts, in order."""
        flow = self._flow
        if module is None:
            return flow.order
        prefix = "" if module in self._roots else f"{module}."
        names = {name for name in self.paths if name and f"{name}.".startswith(prefix)}
        if not names:
            parts = (name.split(".") for name in self.paths if name)
            raise unknown("module", module, (".".join(path[: at + 1]) for path in parts for at in range(len(path))))
        return [vertex for vertex in flow.order if flow.modules[vertex] in names]


def _unprefixed_roots(stacks: dict[str, tuple[Frame, ...]]) -> set[str]:
    """The first model's parts do not start with its name, so its own ops would pass for one more part.

    It is the outermost call around a part that is more calls deep than its name is long.
    """
    calls = {
        module: [at for at, frame in enumerate(stack) if frame.function.rpartition(".")[2] == "_call_impl"]
        for module, stack in stacks.items()
    }
    models = {stacks[module][: at[0]] for module, at in calls.items() if len(at) > len(module_path(module))}
    return {module for module, at in calls.items() if len(at) == 1 and stacks[module][: at[0]] in models}
