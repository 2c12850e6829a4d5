"""FSDP2 computes with gathered copies of its parameters, which no module holds once the pass is over."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch


def gathered_parameters(roots: Iterable[torch.nn.Module]) -> Iterator[tuple[torch.Tensor, str]]:
    """Each gathered copy, with its parameter's path."""
    for module in (part for root in roots for part in root.modules() if hasattr(type(part), "_get_fsdp_state")):
        state: Any = module._get_fsdp_state()  # type: ignore[operator]
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for parameter in (parameter for group in groups if group for parameter in group.fsdp_params):
            if (gathered := getattr(parameter, "_unsharded_param", None)) is not None:
                yield gathered, parameter._param_fqn
