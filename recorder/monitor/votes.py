"""Lets the ranks of a run agree on whether a step went bad.

They meet in the process group's key-value store, not in a collective: a collective that one rank never joins hangs the
others, or pairs up with one of the program's own. Here the first verdict written to a round's key holds for every rank,
and a rank that leaves, or one that has waited too long, writes a verdict too.
"""

import json
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import timedelta
from typing import Any

from recorder.monitor.harm import Harm
from recorder.ranks import group_store
from recorder.sink import Sink
from recorder.tracefile.messages import warn

_BAD, _UNFINISHED = 1 << 20, 1 << 40  # a round's counter holds three tallies; the lowest counts arrivals
_EXCUSED, _LEFT, _LATE = "excused", "left", "late"
_YES = Harm(0, "", "", "")


class Votes:
    def __init__(self, sink: Sink, timeout: float, topic: str = "steps") -> None:
        self._sink = sink  # its rank and run id change if the process group forms later
        self._topic = topic
        self._timeout = timeout
        self._store: Any = None
        self._series = 0  # each ends when every rank has polled with `last`
        self._round = 0
        self._spent_key: str | None = None
        self._has_given_up = False
        self._is_excused = False  # for the rest of this series
        self.in_step_with_all = True  # whether every rank took part in the latest poll

    @property
    def is_alone(self) -> bool:
        return self._sink.rank.world_size == 1 or self._has_given_up or group_store() is None

    def poll(self, harm: Harm | None, *, last: bool) -> Harm | None:
        """The same harm on every rank, if any has one. With `last`, answers others until they have polled so too."""
        if harm is not None and self._sink.rank.world_size > 1 and harm.rank is None:
            harm = replace(harm, rank=self._sink.rank.number)
        if self._has_given_up or self._is_excused or not self.is_alone:
            harm = self._poll_others(harm, last)
        if last:
            self._next_series()
        return harm

    def any(self, is_so: bool, *, last: bool = True) -> bool:
        """Whether something is so on any rank. A rank that missed the latest poll does not know to answer."""
        if not self.in_step_with_all:
            return is_so
        return self.poll(_YES if is_so else None, last=last) is not None

    def agree_on(self, response: str, *, last: bool) -> str:
        """The most drastic of the responses that the ranks' `on_bad` functions gave."""
        if self.is_alone:
            return response
        raises, skips = self.any(response == "raise", last=last), self.any(response != "continue", last=last)
        return "raise" if raises else "skip" if skips else "continue"

    def excuse(self) -> None:
        """This rank's step raised, so the others must not wait for it until the next one."""
        self._post(_EXCUSED)
        self._next_series()

    def leave(self) -> None:
        self._post(_LEFT)
        self._has_given_up = True
        self._store = None

    def _poll_others(self, harm: Harm | None, last: bool) -> Harm | None:
        while not (self._has_given_up or self._is_excused):
            try:
                verdict = self._vote(harm, last)
            except RuntimeError:  # the store went down with its host
                verdict = _LEFT
            if verdict == _EXCUSED:
                self._is_excused = True
            elif verdict in (_LEFT, _LATE):
                self._give_up(verdict)
            else:
                found, unfinished = json.loads(verdict)
                harm = Harm(**found) if found else harm
                if not (last and unfinished):
                    self.in_step_with_all = True
                    return harm
        self.in_step_with_all = False
        return harm

    def _vote(self, harm: Harm | None, last: bool) -> str:
        store, key = self._connect(), self._key()
        self._round += 1
        if harm is not None:
            store.compare_set(f"{key}/harm", "", json.dumps(asdict(harm)))
        tally = store.add(f"{key}/tally", 1 + (_BAD if harm else 0) + (0 if last else _UNFINISHED))
        spent, self._spent_key = self._spent_key, key
        if tally % _BAD < self._sink.rank.world_size:
            with suppress(RuntimeError):
                store.wait([key], timedelta(seconds=self._timeout))
            return _settle(store, key, _LATE)
        found = json.loads(store.get(f"{key}/harm")) if tally % _UNFINISHED >= _BAD else None
        verdict = _settle(store, key, json.dumps([found, tally >= _UNFINISHED]))
        if spent is not None:  # every rank is here, so none still reads it
            for suffix in ("", "/tally", "/harm"):
                store.delete_key(spent + suffix)
        return verdict

    def _connect(self) -> Any:
        if self._store is None:
            store = group_store()
            self._store = store.clone() if hasattr(store, "clone") else store  # a wait blocks a whole connection
        return self._store

    def _key(self) -> str:
        return f"nananalyze/{self._sink.run_id}/{self._topic}/{self._series}.{self._round}"

    def _next_series(self) -> None:
        self._series, self._round, self._is_excused = self._series + 1, 0, False

    def _post(self, verdict: str) -> None:
        if not self.is_alone:
            with suppress(RuntimeError):
                _settle(self._connect(), self._key(), verdict)

    def _give_up(self, verdict: str) -> None:
        self._has_given_up = True
        reason = "has stopped recording" if verdict == _LEFT else f"did not answer within {self._timeout:g} s"
        warn(f"another rank {reason}; from now on each rank judges its steps alone, and none is run again")


def _settle(store: Any, key: str, proposal: str) -> str:
    return bytes(store.compare_set(key, "", proposal)).decode()
