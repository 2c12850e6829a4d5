"""Fills the samples of torch's own `op_db` with 0, -1, 1 and a huge number, and counts the faults that get a cause.

A fault is a sample whose result is not finite, or with `--backward` one whose result is finite and whose gradient is
not. Each cause is checked by running the whole sample in float64. Exits 1 if that contradicts one, or if under 95% of
the faults are explained.

python -m tests.benchmarks.causes [--dtype float16] [--backward] [--mixed] [--traces FOLDER] [--all] [OP_NAME ...]
"""

import argparse
import itertools
import json
import math
import sys
import tempfile
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import recorder
from tests.support.traces import analyse

SAMPLES_TRIED = 12  # for each op and fill
POLES = ("zero-over-zero", "division-by-zero", "log-of-zero", "log-of-negative", "out-of-domain")
NEAR_POLE = 1e30  # rounding can leave a pole finite, but not small


def filled(sample, fill, dtype, options):
    """The sample's arguments. With `--mixed`, only about a third of the elements are replaced."""
    import torch
    from torch.utils._pytree import tree_map

    generator = torch.Generator().manual_seed(0)

    def replace(item):
        if isinstance(item, torch.dtype) and item == getattr(torch, options.dtype):
            return dtype
        if not (torch.is_tensor(item) and item.is_floating_point() and item.layout is torch.strided):
            return item
        chosen = torch.rand(item.shape, generator=generator) < (1 / 3 if options.mixed else 1)
        return item.detach().masked_fill(chosen, fill).to(dtype).requires_grad_(options.backward)

    return tree_map(replace, ((sample.input, *sample.args), sample.kwargs))


def bad_elements(op, make_arguments, backward, limit):
    """Runs the sample, and returns what is not finite, or over `limit`, in its results, or else in its gradients."""
    import torch
    from torch.utils._pytree import tree_leaves

    def bad(tensors, limit=limit):
        dense = [each.detach() for each in tensors if torch.is_tensor(each) and each.layout is torch.strided]
        real = [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in dense]
        real = [each.masked_fill(each.abs() > limit, math.inf) for each in real] if limit else real
        return [part for each in real if (part := each[~each.isfinite()]).numel()]

    args, kwargs = make_arguments()
    results = tree_leaves(op(*args, **kwargs))
    if not backward:
        return bad(results)
    roots = [each for each in results if torch.is_tensor(each) and each.requires_grad]
    if bad(results, limit=None) or not roots:
        return []
    torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
    return bad([each.grad for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)])


def goes_bad(run):
    """None if the sample does not run."""
    try:
        return bool(run())
    except Exception:
        return None


def record_faults(folder, options):
    import torch
    from torch.testing._internal.common_methods_invocations import op_db

    dtype, faults = getattr(torch, options.dtype), []
    huge = {"float16": 6e4, "float64": 1e308}.get(options.dtype, 3e38)
    for op in op_db:
        is_wanted = op.name in (options.ops or [op.name]) and not op.has_nondeterministic_output
        if not is_wanted or dtype not in op.supported_dtypes("cpu") or "empty" in op.name:
            continue
        samples = list(itertools.islice(op.sample_inputs("cpu", dtype), SAMPLES_TRIED))
        crashes_torch = options.backward and "grid_sample" in op.name  # at huge coordinates, with no recorder too
        for fill in (0, -1, 1) if crashes_torch else (0, -1, 1, huge):

            def run(sample, dtype=dtype, limit=None, fill=fill, op=op):
                return bad_elements(op, partial(filled, sample, fill, dtype, options), options.backward, limit)

            faulty = (sample for sample in samples if goes_bad(partial(run, sample)))
            for sample in itertools.islice(faulty, options.each):
                trace = f"{len(faults)}.h5"
                recorder.record(lambda sample=sample: sum(part.sum() for part in run(sample)), folder / trace)
                in_float64 = goes_bad(partial(run, sample, torch.float64, None if fill == huge else NEAR_POLE))
                faults.append({"op": op.full_name, "fill": fill, "trace": trace, "bad_in_float64": in_float64})
    return faults


def is_contradicted(culprit, fault):
    """A pole or a lack of precision must stay or go in float64. So must an overflow, unless the operands are huge."""
    is_huge, bad_in_float64 = fault["fill"] > 1, fault["bad_in_float64"]
    if culprit.cause in POLES:  # in half precision, an earlier op may have rounded the operand onto the pole
        return bad_in_float64 is False and culprit.value.dtype not in ("float16", "bfloat16")
    return bool(bad_in_float64) and (culprit.cause == "precision" or (culprit.cause == "overflow" and not is_huge))


def report(folder, faults, show_all):
    causes, contradicted = Counter(), 0
    for fault in faults:
        culprit = analyse(folder / fault["trace"]).culprit
        cause = culprit.cause if culprit else "unknown"
        is_wrong = bool(culprit) and is_contradicted(culprit, fault)
        causes[cause] += 1
        contradicted += is_wrong
        if show_all or is_wrong or cause == "unknown":
            said = f"{culprit.op.operator.family}: {culprit.explanation}" if culprit else "no culprit"
            wider = {True: "bad", False: "finite", None: "not run"}[fault["bad_in_float64"]]
            label = (
                f"{'CONTRADICTED ' * is_wrong}{fault['op']} of {fault['fill']:g} ({fault['trace']}; float64 {wider})"
            )
            print(f"{label}: {cause} in {said}" + (f" | {culprit.remedy}" if show_all and culprit else ""))
    share = 1 - causes["unknown"] / max(len(faults), 1)
    print(", ".join(f"{count} {cause}" for cause, count in causes.most_common()))
    print(f"{len(faults)} faults, {share:.1%} explained, {contradicted} contradicted by float64")
    return share >= 0.95 and not contradicted


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("ops", nargs="*", metavar="OP_NAME")
    parser.add_argument("--dtype", default="float32", choices=["float16", "bfloat16", "float32", "float64"])
    parser.add_argument("--backward", action="store_true", help="look for faults in the gradients")
    parser.add_argument("--mixed", action="store_true", help="keep two thirds of each sample's own numbers")
    parser.add_argument("--each", type=int, default=1, help="how many faults to take for each op and fill")
    parser.add_argument("--traces", type=Path, help="keep the traces here, or analyse those that it holds")
    parser.add_argument("--all", action="store_true", help="list the explained faults too")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.traces or Path(scratch)
        folder.mkdir(exist_ok=True)
        if not (index := folder / "faults.json").exists():
            index.write_text(json.dumps(record_faults(folder, options)))
        sys.exit(not report(folder, json.loads(index.read_text()), options.all))


if __name__ == "__main__":
    main()
