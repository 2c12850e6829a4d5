import shlex
from pathlib import Path

import click

from analyzer.commands.one_op import check_writable, force_option, op_option, paths_and_op, target_argument
from analyzer.commands.shared import OutputFile, json_option, rank_option
from analyzer.errors import AnalysisError


@click.command("replay")
@target_argument
@op_option
@click.option(
    "--script",
    type=OutputFile(),
    help="Write a standalone reproduction here, with its data beside it as .npz.",
)
@force_option
@rank_option
@json_option
def command(
    words: tuple[str, ...], op_id: str | None, script: Path | None, force: bool, rank: int | None, as_json: bool
) -> None:
    """Run an op again, also in wider dtypes. OP is STEP:INDEX; by default the culprit."""
    from analyzer.commands.opening import open_run
    from analyzer.findings.replay import replay
    from analyzer.findings.show import choose_op
    from analyzer.render import replay as render
    from analyzer.render import terminal

    if script and script.suffix != ".py":
        raise click.BadParameter("the name must end in .py", param_hint="--script")
    paths, op_id = paths_and_op(words, op_id)
    files = [script, script.with_suffix(".npz")] if script else []
    with open_run(paths) as run:
        check_writable(files, [trace.path for trace in run.traces.values()], force)
        op = choose_op(run, op_id, rank)
        finding = replay(run.trace(op.rank), op)
    if as_json:
        click.echo(render.to_json(finding))
    else:
        terminal.print_lines(terminal.make_console(), render.to_lines(finding))
    if script and finding.recipe:
        from analyzer.findings.replay.script import write_script

        write_script(finding.recipe, script)
        written = f"{files[0]} and {files[1]}; run it with `python {shlex.quote(str(script))}`"
        terminal.make_console(stderr=True).print(terminal.labelled("wrote", written))
    elif script:
        raise AnalysisError(f"{script} was not written: {finding.reason}")
