"""Where each module sits in its model."""

from collections.abc import Sequence
from itertools import groupby

from analyzer.errors import unknown
from analyzer.findings.graph.flow import Flow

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
    """A module's name gives its place, but for two kinds, which the depth of their calls gives away."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        samples = {flow.modules[vertex]: vertex for vertex in flow.order}
        self._stacks = {module: flow.stack(vertex) for module, vertex in samples.items()}
        self._calls = {
            module: [at for at, frame in enumerate(stack) if frame.function.rpartition(".")[2] == "_call_impl"]
            for module, stack in self._stacks.items()
        }
        self._roots = self._unprefixed_roots()
        self._named_paths = {module: () if module in self._roots else module_path(module) for module in samples}
        self.paths = self._paths_of_vertices()

    def depth(self, module: str | None) -> int:
        return 0 if module is None or module in self._roots else len(module_path(module))

    def inside(self, module: str | None) -> list[int]:
        """The vertices of this module and its parts, in order."""
        flow = self._flow
        if module is None:
            return flow.order
        if module in self._roots:
            return [vertex for vertex in flow.order if flow.modules[vertex]]
        within = {path for path in set(self.paths.values()) if f"{'.'.join(path)}.".startswith(f"{module}.")}
        inside = [vertex for vertex in flow.order if self.paths[vertex] in within or flow.modules[vertex] == module]
        if not inside:
            parts = (name.split(".") for name in self._calls if name)
            raise unknown("module", module, (".".join(path[: at + 1]) for path in parts for at in range(len(path))))
        return inside

    def _unprefixed_roots(self) -> set[str]:
        """The first model's parts do not start with its name, so its own ops would pass for one more part.

        It is the outermost call around a part that is more calls deep than its name is long.
        """
        callers = {module: self._stacks[module][: at[0]] for module, at in self._calls.items() if module and at}
        models = {caller for module, caller in callers.items() if len(self._calls[module]) > len(module_path(module))}
        return {module for module, caller in callers.items() if len(self._calls[module]) == 1 and caller in models}

    def _paths_of_vertices(self) -> dict[int, Path]:
        runs = [(module, list(run)) for module, run in groupby(self._flow.order, self._flow.modules.__getitem__)]
        paths = [self._named_paths[module] for module, _ in runs]
        for at in range(1, len(runs) - 1):
            if len(paths[at]) == 1:
                paths[at] = self._host(runs[at][0], runs[at - 1][0], runs[at + 1][0]) or paths[at]
        return {vertex: path for (_, run), path in zip(runs, paths, strict=True) for vertex in run}

    def _host(self, module: str, before: str, after: str) -> Path:
        """A module that is no attribute of its caller has a bare name, and would cut that caller in two."""
        host = common_path([self._named_paths[before], self._named_paths[after]])
        calls_to_host = len(self._calls[before]) - (len(self._named_paths[before]) - len(host))
        return host if len(self._calls[module]) > calls_to_host else ()
