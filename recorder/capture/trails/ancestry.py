"""Works out where the infs and nans in an op's result come from: its operands', or a new birth."""

from dataclasses import replace
from weakref import WeakSet

from recorder.capture.ledger.storages import Storage, Value
from recorder.capture.trails.births import Birth, Pins, Strand
from recorder.capture.trails.passages import Passage
from recorder.capture.trails.trained import Trained
from recorder.rules import standing
from recorder.rules.standing import Act, Origin, Standing
from recorder.tracefile.schema import NO_ROW, NO_TEXT, Kind, ValueFlag

_NAN, _INF = int(Kind.NAN), int(Kind.POS_INF | Kind.NEG_INF)


def kinds_in(value: Value) -> list[bool]:
    """The `is_nan` of each kind that it holds."""
    return [is_nan for is_nan, bits in ((True, _NAN), (False, _INF)) if value.kinds & bits]


class Ancestry:
    def __init__(self, pins: Pins, trained: Trained) -> None:
        self._pins = pins
        self._trained = trained
        self.last_item: tuple[Strand, ...] = ()  # what `.item()` last took out, which may come back as a number
        self._scaled_arrivals: WeakSet[Storage] = WeakSet()

    def note_arrival(self, passage: Passage) -> None:
        """For a collective. An overflow on one rank reaches all, and their scalers all skip the update."""
        storages = filter(None, passage.targets)
        if passage.setting.is_scaled:
            self._scaled_arrivals.update(storages)
        else:
            self._scaled_arrivals.difference_update(storages)

    def of_stranger(self, value: Value, reader: Passage | None, *, is_nan: bool) -> Strand:
        """For an inf or a nan that no op of this rank was seen to make."""
        found = standing.from_outside(is_nan=is_nan, is_negative=not value.kinds & Kind.POS_INF)
        lifter = reader if reader is not None and reader.operator.lifts else None
        if lifter and lifter.setting.is_expected:
            found = Standing(Origin.EXPECTED, is_nan)
        elif lifter and (value.layout.numel == 1 or lifter.spells(is_nan=is_nan)):
            if came_back := self._came_back(lifter, is_nan):
                return came_back[0]
            found = standing.from_python(is_nan=is_nan, is_constant=lifter.spells(is_nan=is_nan), is_padding=False)
        elif not value.flags & ValueFlag.OUTSIDE and value.storage() in self._scaled_arrivals:
            found = Standing(Origin.SCALED, is_nan)
        elif not value.flags & (ValueFlag.OUTSIDE | ValueFlag.PENDING):
            found = Standing(Origin.UNWRITTEN, is_nan)
        return Strand(self._birth(reader, value, is_nan), found)

    def of_result(self, passage: Passage, output: int, held: dict[int, tuple[Strand, ...]]) -> list[Strand]:
        """`held` has the strands of each operand that holds any, by its place."""
        made, places = passage.outputs[output], passage.read_positions(output)
        found = [(passage.inputs[place].layout.numel, strand) for place in places for strand in held.get(place, ())]
        if not (made.kinds or (found and made.measurement is None)):
            return []
        act = passage.act(output, places, on_trained_line=self._trained.has_line(passage.site.stack_id))
        carried = [Strand(birth, standing.passed(past, act, numel)) for numel, (birth, past) in found]
        if made.measurement is None:  # as while a collective is under way
            return carried
        strands = [strand for strand in carried if strand.standing.is_nan in kinds_in(made)]
        gains_nan, gains_inf = _gains(passage, made, places)
        if gains_nan:
            strands += self._turned(passage, made, act, carried) or self._born(passage, made, act, is_nan=True)
        if gains_inf:
            strands += self._born(passage, made, act, is_nan=False)
        return strands

    def _turned(self, passage: Passage, made: Value, act: Act, carried: list[Strand]) -> list[Strand]:
        """An unintended inf that turns into nan keeps its standing."""
        infs = [each for each in carried if not (each.standing.is_nan or each.standing.is_intended or act.is_expected)]
        if not infs:
            return []
        turn = replace(self._birth(passage, made, is_nan=True), was_told=all(birth.was_told for birth, _ in infs))
        return [Strand(turn, past._replace(is_nan=True)) for _, past in infs]

    def _born(self, passage: Passage, made: Value, act: Act, *, is_nan: bool) -> list[Strand]:
        came_back = self._came_back(passage, is_nan) if passage.takes_number(is_nan=is_nan) else []
        strands = [Strand(birth, standing.passed(past, act, 1)) for birth, past in came_back]
        return strands or [Strand(self._birth(passage, made, is_nan), standing.born(act, is_nan=is_nan))]

    def _came_back(self, passage: Passage, is_nan: bool) -> list[Strand]:
        if passage.spells(is_nan=is_nan) or passage.setting.in_backward or (passage.operator.moves and not is_nan):
            return []
        return [strand for strand in self.last_item if strand.standing.is_nan is is_nan]

    def _birth(self, passage: Passage | None, value: Value, is_nan: bool) -> Birth:
        if passage is None:
            return Birth(self._pins.at((NO_TEXT, NO_TEXT)), NO_ROW, value.index, is_nan, is_gradient=False)
        pin = self._pins.at((passage.site.stack_id, passage.operator.string_id))
        return Birth(pin, passage.index, value.index, is_nan, passage.setting.in_backward)


def _gains(passage: Passage, made: Value, places: list[int]) -> tuple[bool, bool]:
    """Whether the result may hold a nan, and an inf, that no operand's accounts for."""
    operator, numel = passage.operator, made.layout.numel
    is_counted = operator.is_pointwise and not operator.moves
    nan, inf = 0, 0
    for operand in (passage.inputs[place] for place in places):
        counts = operand.counts
        repeats = numel // max(operand.layout.numel, 1) if is_counted else numel
        nan, inf = nan + counts[0] * repeats, inf + (counts[1] + counts[2]) * repeats
    if operator.moves:  # what it fills in is new, whatever else is there
        nan, inf = nan * (not passage.takes_number(is_nan=True)), inf * (not passage.takes_number(is_nan=False))
    counts = made.counts
    return counts[0] > nan, counts[1] + counts[2] > inf
