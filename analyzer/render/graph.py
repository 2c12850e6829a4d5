"""A graph as a tree in the terminal, and as JSON."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from rich.text import Text

from analyzer.findings.graph import Box, Graph, Leaf
from analyzer.render import graph_words as words
from analyzer.render.json_output import dumps, frame_json, value_json
from analyzer.render.terminal import drawable, gap_lines, labelled, text
from analyzer.words import contents, counted, form, number

_SIGNS = {"culprit": "X", "carries": "!", "holds": "~", "plain": "o"}
_STYLES = {"culprit": "bold white on red", "carries": "red", "holds": "bold", "plain": "bold"}


def to_lines(graph: Graph) -> Iterator[Text]:
    yield text(graph.headline, "bold")
    reading = "sends its gradient to" if graph.backward else "is made from"
    yield text(f"{words.subject(graph)}: each line {reading} what hangs below it", "dim")
    yield Text()
    plain = str.maketrans("│├╰─", drawable("│├╰─", "||`-"))
    harm = [("", _box_line(box, graph)) for box in graph.boxes if box.kind == "harm"]
    for prefix, line in chain(_tree(graph), harm) if graph.backward else chain(harm, _tree(graph)):
        yield Text.assemble((prefix.translate(plain), "dim"), line)
    bad = words.badness(graph)
    meanings = {"culprit": "culprit", "carries": f"carries its {bad}", "holds": words.other_badness(graph)}
    used = {box.status for box in graph.boxes}
    legend = [f"{_SIGNS[status]} {meaning}" for status, meaning in meanings.items() if status in used]
    yield Text()
    yield labelled("legend", "   ".join([*legend, "[folded]", "^ listed elsewhere"]))
    yield from (labelled("note", remark) for remark in graph.remarks)
    yield from gap_lines(graph.gaps)


def written_lines(graph: Graph, path: str) -> Iterator[Text]:
    yield text(graph.headline, "bold")
    yield from (labelled("note", remark) for remark in graph.remarks)
    yield from gap_lines(graph.gaps)
    yield text(
        f"wrote {path}: {len(graph.boxes):,} {'box' if len(graph.boxes) == 1 else 'boxes'} for {words.subject(graph)}"
    )


def _tree(graph: Graph) -> Iterator[tuple[str, Text]]:
    """The largest branch goes straight on, so a chain does not indent and no line is over log2(boxes) levels deep."""
    boxes = graph.boxes
    sources, owner, weight = _spanning_tree(graph)
    roots = [at for at, box in enumerate(boxes) if at not in owner and box.kind != "harm"]
    pending: list[tuple[int, str, str, bool]] = [(root, "", "", True) for root in roots]
    while pending:
        at, lead, indent, expand = pending.pop()
        box = boxes[at]
        if box.kind == "leaf" or not expand:
            yield lead, _box_line(box, graph) if box.kind == "leaf" else text(f"^ {_title(box)}", "dim")
            continue
        if at not in owner and at != roots[-1]:
            yield "", Text()
        yield lead, _box_line(box, graph)
        own = [source for source in sources[at] if owner[source] == at and boxes[source].kind != "leaf"]
        trunk = max(own, key=weight.__getitem__, default=None)
        branches = [source for source in sources[at] if source != trunk]
        hidden = list(_hidden_leaves(box))
        for count, line in enumerate(hidden, 1):
            is_last = count == len(hidden) and trunk is None and not branches
            yield indent + ("╰─ " if is_last else "├─ "), line
        if trunk is not None:
            pending.append((trunk, indent, indent, True))
        for source in reversed(branches):
            is_last = trunk is None and source == branches[-1]
            fork, stem = ("╰─ ", "   ") if is_last else ("├─ ", "│  ")
            pending.append((source, indent + fork, indent + stem, owner[source] == at))


def _spanning_tree(graph: Graph) -> tuple[list[list[int]], dict[int, int], list[int]]:
    """Each box's sources, the first reader that lists it in full, and how many boxes hang below it."""
    boxes = graph.boxes
    pairs = [(link.source, link.target) for link in graph.links if boxes[link.target].kind != "harm"]
    sources: list[list[int]] = [[] for _ in boxes]
    owner: dict[int, int] = {}
    for source, reader in sorted(pair[::-1] if graph.backward else pair for pair in pairs):
        if source < reader or "outside" in (boxes[source].kind, boxes[reader].kind):
            sources[reader].append(source)
            owner.setdefault(source, reader)
    weight = [1] * len(boxes)
    for source in sorted(owner):
        weight[owner[source]] += weight[source]
    return sources, owner, weight


def _title(box: Box) -> str:
    return f"[{box.title}]" if box.kind == "fold" else box.title


def _box_line(box: Box, graph: Graph) -> Text:
    style = "bold magenta" if box.parts and box.status != "culprit" else _STYLES[box.status]
    if box.kind == "leaf":
        sign = "" if box.status == "plain" else f"{_SIGNS[box.status]} "
        parts = [text(sign + box.title, "cyan" if box.status == "plain" else style), text(_leaf_facts(box.leaves[0]))]
        parts += [text(words.result(box, graph))] * graph.backward
    else:
        parts = [text(f"{_SIGNS[box.status]} {_title(box)}", style), text(words.result(box, graph))]
        op_id = f"op {box.op.id}" if box.op else ""
        parts += [text(words.where(box, graph), "dim"), text(op_id, "dim")]
    parts += [text(f'named "{name}"', "bold yellow") for name in box.names[:3]]
    parts += [text(f"<- {tag}", style) for tag in words.tags(box)]
    return Text("  ").join(part for part in parts if part)


def _hidden_leaves(box: Box) -> Iterator[Text]:
    for leaf in box.leaves:
        yield Text.assemble(text(leaf.name, "cyan"), "  ", text(_leaf_facts(leaf)))
    if box.leaf_count > len(box.leaves):
        option = f"--module {box.module}" if box.module else "--full"
        yield text(f"{counted(box.leaf_count - len(box.leaves), 'more leaf tensor')} ({option})", "dim")


def _leaf_facts(leaf: Leaf) -> str:
    variance = "unknown" if leaf.variance is None else number(leaf.variance)
    non_finite = f"; {contents(leaf.value)}" if leaf.value.kinds else ""
    return f"{form(leaf.value)}, variance {variance}{non_finite}"


def to_json(graph: Graph) -> str:
    answer = {
        "step": graph.step,
        "backward": graph.backward,
        "headline": graph.headline,
        "remarks": graph.remarks,
        "boxes": [_box_json(box) for box in graph.boxes],
        "links": [{"source": link.source, "target": link.target, "carries": link.carries} for link in graph.links],
    }
    return dumps(answer, ops=graph.ops, gaps=graph.gaps)


def _box_json(box: Box) -> dict[str, Any]:
    return {
        **{key: getattr(box, key) for key in ("kind", "title", "status", "remark", "names", "parts", "chosen")},
        "module": box.module,
        "location": frame_json(box.location),
        "op": box.op.id if box.op else None,
        "value": value_json(box.value) if box.value else None,
        "size": box.size,
        "leaves": [{**value_json(leaf.value), "name": leaf.name, "variance": leaf.variance} for leaf in box.leaves],
        "leaf_count": box.leaf_count,
    }
