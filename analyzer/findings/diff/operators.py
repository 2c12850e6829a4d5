"""The facts that a comparison needs about an operator, as bits, so that arrays can hold them."""

from enum import IntFlag

from analyzer.reading.model import Operator

# IDLE makes no elements, and FOREIGN is not one of torch's own kernels. The others are facts of the op table.
Trait = IntFlag(
    "Trait", "IDLE FOREIGN DUPLICATES EXACT COMMUTES CANCELS REDUCES JUMPS STEEP EXPONENTIAL INVARIANT TF32"
)


def traits_of(operator: Operator) -> Trait:
    facts = operator.facts
    traits = Trait(sum(trait for name, trait in Trait.__members__.items() if getattr(facts, name.lower(), False)))
    if operator.traits & {"view", "allocates"} and not facts.duplicates:
        traits |= Trait.IDLE
    if not operator.name.startswith(("aten.", "c10d.", "_c10d_functional.")):
        traits = Trait.FOREIGN | traits & Trait.IDLE
    return traits


def scratch_mask(operator: Operator) -> int:
    """A bit for each output that must not be compared."""
    return sum(1 << slot for slot in operator.facts.scratch)
