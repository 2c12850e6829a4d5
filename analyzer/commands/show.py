from pathlib import Path

import click

from analyzer.commands.one_op import check_writable, force_option, op_option, paths_and_op, target_argument
from analyzer.commands.shared import OutputFile, json_option, rank_option
from analyzer.errors import AnalysisError


@click.command("show")
@target_argument
@op_option
@click.option("--save", type=OutputFile(), help="Export its saved tensors as .npz.")
@force_option
@rank_option
@json_option
def command(
    words: tuple[str, ...], op_id: str | None, save: Path | None, force: bool, rank: int | None, as_json: bool
) -> None:
    """Show one op in full. OP is STEP:INDEX; by default the culprit."""
    import numpy as np

    from analyzer.commands.opening import open_run
    from analyzer.findings.show import choose_op, show
    from analyzer.render import show as render
    from analyzer.render import terminal

    paths, op_id = paths_and_op(words, op_id)
    with open_run(paths) as run:
        op = choose_op(run, op_id, rank)
        details = show(run.trace(op.rank), op.id)
        check_writable([save] if save else [], [trace.path for trace in run.traces.values()], force)
    if save:
        arrays = details.arrays()
        if not arrays:
            raise AnalysisError(
                f"no tensor of op {op.id} was saved; record with `save_ops=[{op.operator.short_name!r}]`"
            )
        with save.open("wb") as file:
            np.savez_compressed(file, **arrays)  # type: ignore[arg-type]
        terminal.make_console(stderr=True).print(terminal.labelled("wrote", f"{', '.join(arrays)} to {save}"))
    if as_json:
        click.echo(render.to_json(details))
    else:
        terminal.print_lines(terminal.make_console(), render.to_lines(details))
