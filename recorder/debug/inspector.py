"""Looks at each op's operands and results, and says where inf and nan come from."""

import math
import os
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from recorder.debug import places
from recorder.debug.counts import Counts, count, describe_layout
from recorder.debug.reports import Reports
from recorder.internals.dispatch import run_with_keys, with_numbers_as_tensors
from recorder.internals.operators import Operator
from recorder.internals.private import Unobserved
from recorder.internals.tensors import unwrapped
from recorder.rules.masks import may_be_mask
from recorder.tracefile.messages import warn
from recorder.tracefile.schema import OperandFlag
from recorder.tracefile.strings import Strings


class Content(Enum):
    """What is known of a storage. One that is not known was made before the call."""

    PLAIN = auto()
    MASK = auto()  # any inf in it is there on purpose
    UNWRITTEN = auto()  # in part at least, so it may hold anything


class Operand(NamedTuple):
    tensor: torch.Tensor
    counts: Counts
    mask: torch.Tensor | None  # where its intended infs are


class Inspector:
    def __init__(self, reports: Reports, *, lists_ops: bool) -> None:
        self._reports = reports
        self._lists_ops = lists_ops
        self._operators: dict[Any, Operator] = {}
        self._contents: Any = WeakIdKeyDictionary()
        self._process = os.getpid()  # a forked DataLoader worker inherits the mode
        self._op_count = 0
        self._fault: str | None = None

    def handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func not in self._operators:
            self._operators[func] = Operator(func, Strings())
        operator = self._operators[func]
        args = with_numbers_as_tensors(operator, args)
        is_silent = self._reports.is_over or operator.is_ignored or os.getpid() != self._process
        if is_silent or FakeTensor in map(type, tree_leaves((args, kwargs))):
            return run_with_keys(operator, args, kwargs)
        self._op_count += 1
        if self._lists_ops:
            self._reports.write(f"--- op {func.name()}")
        given = dict(zip([each.name for each in operator.arguments] or map(str, range(len(args))), args, strict=False))
        given |= kwargs
        operands = self._safely(self._read_operands, operator, given)
        result = run_with_keys(operator, args, kwargs)
        if operands is not None and not operator.is_view:
            self._safely(self._examine, operator, given, operands, result)
        return result

    def conclude(self, result: object) -> None:
        reports = self._reports
        self._safely(self._examine_result, result)
        if self._fault is not None:
            reports.write(f"some ops could not be checked ({self._fault})")
        elif not reports.found:
            exception = ", apart from those above" if reports.mentioned else ""
            reports.write(f"all values stayed finite through {self._op_count:,} ops{exception}")

    def _examine_result(self, result: object) -> None:
        for tensor in _tensors(result):
            if not self._reports.found and (counts := count(tensor)):
                self._reports.add(f"--> {counts.label} in the result: {counts.describe(tensor)}")

    def _safely(self, action: Any, *args: Any) -> Any:
        try:
            with Unobserved():
                return action(*args)
        except Exception as error:
            if self._fault is None:
                self._fault = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
                warn(f"`debug_inf_nan` could not check an op ({self._fault})")
            return None

    def _read_operands(self, operator: Operator, given: dict[str, Any]) -> list[Operand]:
        operands = []
        for name, argument in given.items():
            is_read = bool(operator.access(name, given) & OperandFlag.READ)
            for tensor in _tensors(argument):
                content = self._contents.get(_storage(tensor))
                is_new_parameter = content is None and isinstance(tensor, torch.nn.Parameter)
                if content is Content.UNWRITTEN or not (is_read or is_new_parameter):
                    continue
                counts = count(tensor)
                if content is None and counts:
                    content = self._meet_outsider(operator, tensor, counts)
                is_mask = content is Content.MASK and bool(counts) and not counts.nan
                operands.append(Operand(tensor, counts, unwrapped(tensor).isinf() if is_mask else None))
        return operands

    def _meet_outsider(self, operator: Operator, tensor: torch.Tensor, counts: Counts) -> Content:
        name, could_be_mask = places.name_of(tensor), may_be_mask(counts.kinds)
        verdict = "held -inf already, perhaps as a mask" if could_be_mask else "was broken already"
        self._reports.mention(
            f"--> {name} {verdict}, before `{operator.name}` read it: {counts.describe(tensor)}\n"
            + places.current_stack()
        )
        content = self._contents[_storage(tensor)] = Content.MASK if could_be_mask else Content.PLAIN
        return content

    def _examine(self, operator: Operator, given: dict[str, Any], operands: list[Operand], result: Any) -> None:
        written = [
            tensor
            for name, argument in given.items()
            if operator.access(name, given) & OperandFlag.WRITTEN
            for tensor in _tensors(argument)
        ]
        returned = _tensors(result)
        if operator.allocates or operator.is_collective or operator.facts.work_space:
            first = 0 if operator.allocates or operator.is_collective else 1
            for tensor in returned[first:]:
                self._contents[_storage(tensor)] = Content.UNWRITTEN
            returned = returned[:first]
        for tensor in {id(each): each for each in (*returned, *([] if operator.is_collective else written))}.values():
            self._examine_output(operator, given, operands, tensor)

    def _examine_output(
        self, operator: Operator, given: dict[str, Any], operands: list[Operand], output: torch.Tensor
    ) -> None:
        storage = _storage(output)
        before = self._contents.get(storage)
        literals = [item for item in tree_leaves(given) if isinstance(item, float) and not math.isfinite(item)]
        if before is Content.UNWRITTEN and operator.moves and not literals and not any(o.counts for o in operands):
            return  # the elements that it left alone are still garbage
        counts = count(output)
        if not counts:
            if before is None or _fills(output, storage):
                self._contents[storage] = Content.PLAIN
        elif not counts.nan and _is_intended(operator, operands, bool(literals), output):
            self._contents[storage] = Content.MASK
            if not any(operand.counts for operand in operands):
                self._reports.mention(
                    f"--- inf in {operator.name}, from a constant, so taken as a mask: {counts.describe(output)}\n"
                    + places.current_stack()
                )
        else:
            self._contents[storage] = Content.PLAIN
            node = torch._C._current_autograd_node()
            self._reports.add(_describe(operator, operands, output, counts, node), node)


def _is_intended(operator: Operator, operands: list[Operand], has_literal: bool, output: torch.Tensor) -> bool:
    """Whether each inf in `output` is a constant, or stands where a mask had one."""
    if any(operand.counts and operand.mask is None for operand in operands):
        return False
    masks = [operand.mask for operand in operands if operand.mask is not None]
    if has_literal or (masks and operator.moves):
        return True
    unexplained = unwrapped(output).isinf()
    for mask in masks:
        sizes = zip(reversed(mask.shape), reversed(unexplained.shape), strict=False)
        if mask.dim() <= unexplained.dim() and all(size in (1, whole) for size, whole in sizes):
            unexplained &= ~mask.to(unexplained.device)
    return not unexplained.any()


def _describe(operator: Operator, operands: list[Operand], output: torch.Tensor, counts: Counts, node: Any) -> str:
    inputs = [each.counts.describe(each.tensor) for each in operands if each.counts]
    finite = ", ".join(describe_layout(each.tensor) for each in operands[:4])
    lines = [f"--> {counts.label} in {operator.name}: {counts.describe(output)}"]
    if inputs:
        lines.append(f"    its inputs held {'; '.join(inputs[:4])}")
    else:
        lines.append("    born here" + (f", from finite inputs: {finite}" if finite else ""))
    if module := places.current_module():
        lines.append(f"    in module `{module}`")
    stack = places.current_stack()
    if node is not None and (forward := places.forward_stack(node)):
        lines += [f"    in backward, in `{node.name()}`, which this forward code made:", forward.rstrip("\n")]
        stack = stack and f"    while running:\n{stack}"
    elif node is not None:
        owner = f" for {places.name_of(node.variable)}" if hasattr(node, "variable") else ""
        lines.append(f"    in backward, in `{node.name()}`{owner}")
    return "\n".join([*lines, stack])


def _tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _storage(tensor: torch.Tensor) -> Any:
    """What views share; the tensor itself if it has no plain storage."""
    inner = unwrapped(tensor)
    return inner.untyped_storage() if inner.layout is torch.strided and torch._C._has_storage(inner) else tensor


def _fills(tensor: torch.Tensor, storage: Any) -> bool:
    return storage is tensor or tensor.numel() * tensor.element_size() >= storage.nbytes()
