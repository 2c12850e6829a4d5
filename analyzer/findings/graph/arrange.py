"""Decides which box each vertex of a flow goes into, and links the boxes."""

from dataclasses import dataclass

from analyzer.findings.graph import fold
from analyzer.findings.graph.answer import Box, Link, View
from analyzer.findings.graph.boxes import Boxes
from analyzer.findings.graph.flow import Flow
from analyzer.findings.graph.marks import Marks, pinned, spread
from analyzer.findings.graph.modules import Modules, common_path
from analyzer.reading.trace import Trace

_OVERVIEW_RUNS, _OVERVIEW_WIDEST = 22, 16
_FOCUSED_RUNS, _FOCUSED_WIDEST = 13, 5
_LARGE_SHARE, _FEW_OPS = 1 / 3, 4
_LEAVES_DRAWN = 12


@dataclass(frozen=True)
class _Group:
    members: list[int]
    leaves: list[int]
    folded: bool
    whole: bool = False


class Arrangement:
    """Knows how many boxes there will be before any is described, which is the slow part."""

    def __init__(self, trace: Trace, flow: Flow, marks: Marks, view: View) -> None:
        self._flow = flow
        self._view = view
        self._modules = Modules(flow)
        self._order = list(view.fold.members) if view.fold else self._modules.inside(view.module)
        self.reached, self._hops = spread(flow, marks)
        self._boxes = Boxes(trace, flow, marks, self.reached)
        self._pins = marks.vertices if view.part or view.depth else pinned(flow, marks)
        self._path = self._with_gaps_filled(marks.path)
        self._focused = bool(marks.vertices or marks.path) and not view.part
        self._groups = self._with_leaves(self._runs())
        self.box_of = {
            vertex: at for at, group in enumerate(self._groups) for vertex in (*group.members, *group.leaves)
        }

    def __len__(self) -> int:
        return len(self._groups)

    def _with_gaps_filled(self, path: tuple[int, ...]) -> set[int]:
        """A path is a list of ops, so it skips the autograd nodes that pass a gradient on without running one."""
        on_path = set(path)
        places = [at for at, vertex in enumerate(self._order) if vertex in on_path]
        return on_path | self.reached.intersection(self._order[places[0] : places[-1]] if places else ())

    def _runs(self) -> list[_Group]:
        order, view = self._order, self._view
        if view.full or (view.fold and len(order) <= _OVERVIEW_WIDEST):
            return [_Group([vertex], [], folded=False) for vertex in order]
        paths = [self._modules.paths[vertex] for vertex in order]
        runs = fold.between(len(order), [at for at, vertex in enumerate(order) if vertex in self._pins])
        if view.depth:
            runs = fold.to_depth(runs, paths, view.depth + self._modules.depth(view.module))
        elif self._focused:
            runs = fold.to_budget(runs, paths, _FOCUSED_RUNS, _FOCUSED_WIDEST, self._is_worth_opening_beside_a_mark)
        else:
            runs = fold.to_budget(runs, paths, _OVERVIEW_RUNS, _OVERVIEW_WIDEST, self._is_worth_opening_in_overview)
        groups = []
        for run in runs:
            shared = common_path(paths[run.start : run.stop])
            beside = [paths[at] for at in (run.start - 1, run.stop) if 0 <= at < len(paths)]
            whole = all(path[: len(shared)] != shared for path in beside)
            folded = len(run) > 1 or (run.is_module and whole and order[run.start] not in self._pins)
            groups.append(_Group(order[run.start : run.stop], [], folded, whole))
        return groups

    def _is_worth_opening_beside_a_mark(self, run: fold.Run) -> bool:
        return self._spans_modules(run) or not self._path.isdisjoint(self._order[run.start : run.stop])

    def _is_worth_opening_in_overview(self, run: fold.Run) -> bool:
        is_a_few_ops = not run.is_module and len(run) <= _FEW_OPS
        return self._spans_modules(run) or is_a_few_ops or len(run) > _LARGE_SHARE * len(self._order)

    def _spans_modules(self, run: fold.Run) -> bool:
        paths = {self._modules.paths[vertex] for vertex in self._order[run.start : run.stop]}
        return not run.is_module and len(paths) > 1

    def _with_leaves(self, runs: list[_Group]) -> list[_Group]:
        """A leaf gets a box of its own just before its first reader, or is counted inside a folded reader."""
        flow = self._flow
        readers: dict[int, list[int]] = {}
        for at, group in enumerate(runs):
            for leaf in (
                source for vertex in group.members for source in flow.sources[vertex] if source in flow.leaves
            ):
                readers.setdefault(leaf, []).append(at)
        drawn = set(readers) if self._view.full else self._leaves_to_draw(runs, readers)
        before: dict[int, list[_Group]] = {}
        for leaf, (first, *_) in readers.items():
            if leaf in drawn:
                before.setdefault(first, []).append(_Group([leaf], [], folded=False))
            else:
                runs[first].leaves.append(leaf)
        return [group for at, run in enumerate(runs) for group in (*before.get(at, ()), run)]

    def _leaves_to_draw(self, runs: list[_Group], readers: dict[int, list[int]]) -> set[int]:
        flow = self._flow
        marked = {at for at, group in enumerate(runs) if group.members[0] in self._pins}

        def rank(leaf: int) -> int:
            if not marked.isdisjoint(readers[leaf]) or leaf in flow.names:
                return 0
            if any(not runs[at].folded for at in readers[leaf]):
                return 1
            return 2 if self._boxes.is_data(leaf) else 3

        worth_a_box = sorted((leaf for leaf in readers if rank(leaf) < 3), key=rank)
        return {*worth_a_box[:_LEAVES_DRAWN], *(self._pins & set(readers))}

    def boxes(self) -> list[Box]:
        return [self._box(group) for group in self._groups]

    def _box(self, group: _Group) -> Box:
        if not group.folded:
            return self._boxes.single(group.members[0], group.leaves)
        paths = [self._modules.paths[vertex] for vertex in group.members]
        return self._boxes.fold(group.members, paths, group.leaves, group.whole)

    def links(self) -> list[Link]:
        """With only a part drawn, index `len(self)` stands for all that feeds it and the next for all that it feeds."""
        flow, reached = self._flow, self.reached
        inside = set(self._order)
        edges = [(vertex, to, bad) for vertex, targets in flow.downstream.items() for to, bad in targets.items()]
        carries: dict[tuple[int, int], bool] = {}
        for source, target, bad in edges + [(source, target, True) for source, target in self._hops]:
            if source in inside or target in inside:
                pair = self.box_of.get(source, len(self)), self.box_of.get(target, len(self) + 1)
                carries[pair] = (bad and source in reached) or carries.get(pair, False)
        return [Link(source, target, bad) for (source, target), bad in sorted(carries.items()) if source != target]
