from pathlib import Path

import click

from analyzer.commands.output import check_output, force_option
from analyzer.commands.shared import OutputFile, above_option, json_option, rank_option, traces_argument
from recorder.rules.spellings import whole_number


@click.command("graph")
@traces_argument
@click.option("-o", "--output", type=OutputFile(), help="An .svg, .png, .pdf or .dot file.")
@click.option("--step", type=whole_number, metavar="N", help="-1 is the last.  [default: the culprit's, or the last]")
@click.option("--backward/--forward", default=None, help="Autograd graph or forward ops.  [default: the culprit's]")
@click.option("--module", metavar="NAME", help="Draw only the inside of this module.")
@click.option("--around", metavar="OP", help="Open the graph around this op, STEP:INDEX.")
@click.option("--depth", type=click.IntRange(min=1), help="Fold modules this many levels down.")
@click.option("--full", is_flag=True, help="Draw every op and leaf, views too.")
@click.option("--against", metavar="TRACE", help="Mark where this other run parts from the first.")
@above_option
@rank_option
@force_option
@json_option
def command(
    paths: tuple[str, ...],
    output: Path | None,
    step: int | None,
    backward: bool | None,
    module: str | None,
    around: str | None,
    depth: int | None,
    full: bool,
    against: str | None,
    above: float | None,
    rank: int | None,
    force: bool,
    as_json: bool,
) -> None:
    """Draw one step: the path from culprit to harm, with the rest folded into modules.

    With no -o, print it as a tree.
    """
    if full and depth:
        raise click.UsageError("--full folds nothing, so it does not go with --depth")
    if output:
        check_output(output, (".svg", ".png", ".pdf", ".dot"), force)

    from analyzer.commands.opening import open_run
    from analyzer.findings.first_bad import first_bad
    from analyzer.findings.graph import View, graph, trace_to_draw
    from analyzer.render import graph as tree
    from analyzer.render import graph_dot, graph_picture, terminal

    suffix = output.suffix.lower()[1:] if output else None
    most_boxes = None if suffix in (None, "dot") else graph_picture.MOST_BOXES
    with open_run(paths) as run:
        found = first_bad(run, above=above)
        difference = None
        if against:
            from analyzer.findings.diff import diff

            with open_run([against]) as other:
                difference = diff(run, other)
        view = View(step, backward, found.above, module, around, depth, full)
        finding = graph(trace_to_draw(run, found, difference, rank), found, view, difference, most_boxes)

    if output and suffix:
        output.write_bytes(
            graph_dot.to_dot(finding).encode() if suffix == "dot" else graph_picture.draw(finding, suffix)
        )
    if as_json:
        click.echo(tree.to_json(finding))
        return
    console = terminal.make_console()
    if output:
        terminal.print_lines(console, tree.written_lines(finding, str(output)))
    else:
        terminal.print_lines(console, tree.to_lines(finding))
