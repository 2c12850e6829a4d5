"""Launches the Triton kernels on the current stream."""

from functools import cache
from typing import Final

import torch
from triton.runtime import JITFunction

from recorder.stats import jobs, rows
from recorder.stats.patterns import tables_on
from recorder.stats.triton_kernels import VERSION, join_parts, read_parts

IS_INTERPRETED: Final = not isinstance(read_parts, JITFunction)
READ_WARPS: Final = 2
JOIN_WARPS: Final = 4
JOIN_TILE: Final = 512


def launch(table: torch.Tensor, part_count: int, results: torch.Tensor) -> None:
    """Fills a row of `results` for each job in `table`. Their device is the current one."""
    keys, signs, byte_values = _constants_on(table.device)
    parts = table.new_empty(rows.SAMPLE * part_count)
    read_parts[(part_count,)](table, parts, keys, signs, byte_values, len(table), VERSION, num_warps=READ_WARPS)
    columns = len(table), rows.WIDTH
    join_parts[columns](table, parts, results, byte_values, part_count, JOIN_TILE, VERSION, num_warps=JOIN_WARPS)


@cache
def _constants_on(device: torch.device) -> list[torch.Tensor]:
    return [each.to(device) for each in jobs.constants(tables_on(torch.device("cpu")))]
