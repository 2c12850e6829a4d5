"""What a box says, in a picture and in the terminal."""

from analyzer.findings.graph import Box, Graph, Leaf
from analyzer.words import contents, counted, form, number, place


def subject(graph: Graph) -> str:
    return f"{counted(graph.size, 'autograd node' if graph.backward else 'op')} of step {graph.step}"


def caption(graph: Graph) -> str:
    return f"{subject(graph)}; arrows follow the {'gradients' if graph.backward else 'values'}"


def badness(graph: Graph) -> str:
    return "inf or nan" if graph.above is None else f"inf, nan or over {number(graph.above)}"


def other_badness(graph: Graph) -> str:
    has_culprit = any(box.status == "culprit" for box in graph.boxes)
    return f"{badness(graph)} not traced to the culprit" if has_culprit else f"holds {badness(graph)}"


def tags(box: Box) -> list[str]:
    """Says in words what the colours say."""
    return [*filter(None, [box.remark]), *["the runs part here"] * box.parts, *["chosen op"] * box.chosen]


def where(box: Box, graph: Graph) -> str:
    if box.kind == "fold":
        parts = [counted(box.size, "node" if graph.backward else "op")]
        if box.leaf_count > len(box.leaves):
            parts.append(counted(box.leaf_count, "leaf tensor"))
        if box.title != box.module and box.location:
            parts.append(f"in {box.module}" if box.module else f"from {place(box.location)}")
        return ", ".join(parts)
    return " in ".join(filter(None, [place(box.location) if box.location else None, box.module]))


def result(box: Box, graph: Graph) -> str:
    """`float32 [6, 6]: 6 inf, -1.0 to 2.0`. The numbers are left out of folds that have nothing wrong."""
    if box.value is None:
        return ""
    if box.kind == "leaf" and graph.backward:
        return f"gradient: {contents(box.value)}"
    if box.kind == "fold" and box.status == "plain":
        return form(box.value)
    return f"{form(box.value)}: {contents(box.value)}"


def short_name(leaf: Leaf, box: Box) -> str:
    return leaf.name.removeprefix(f"{box.module}.")
