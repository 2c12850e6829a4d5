from contextlib import nullcontext
from pathlib import Path

import click

from analyzer.commands.output import check_output, force_option
from analyzer.commands.shared import OutputFile, above_option, rank_option, traces_argument


@click.command("report")
@traces_argument
@click.option(
    "-o",
    "--output",
    type=OutputFile(),
    default="report.html",
    show_default=True,
    help="The file to write.",
)
@click.option("--against", metavar="TRACE", help="Add the diff with this other run.")
@above_option
@rank_option
@force_option
def command(
    paths: tuple[str, ...], output: Path, against: str | None, above: float | None, rank: int | None, force: bool
) -> None:
    """Write every analysis into one HTML file that works offline."""
    check_output(output, (".html", ".htm"), force)

    from analyzer.commands.opening import open_run
    from analyzer.findings.report import report
    from analyzer.render import terminal
    from analyzer.render.report import to_html

    with open_run(paths) as run, open_run([against]) if against else nullcontext() as other:
        finding = report(run, other, above=above, rank=rank)
    page, left_out = to_html(finding)
    output.write_bytes(page)
    lines = [
        terminal.text(finding.headline, "bold"),
        *terminal.gap_lines(finding.first_bad.gaps),
        *(terminal.labelled("left out", what) for what in left_out),
        terminal.text(f"wrote {output} ({len(page) / 1e6:.2f} MB)"),
    ]
    terminal.print_lines(terminal.make_console(), lines)
