"""One step as a graph small enough to read: what matters op by op, and the rest folded into modules."""

from analyzer.findings.graph.answer import Box, Graph, Leaf, Link, View
from analyzer.findings.graph.build import graph, trace_to_draw

__all__ = ["Box", "Graph", "Leaf", "Link", "View", "graph", "trace_to_draw"]
