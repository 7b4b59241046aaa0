"""Data under `reseed=False`: the script's own loader, drawing from the script's own generators.

A resume puts the generators back as they were when the pass began. Map-style data then seeks, as `seeking`
describes, and a library's loader with a true `state_dict` loads that. Anything else is replayed. Training draws from
the generators too, between two batches. So wherever the loader drew after someone else had, their state is recorded.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Subset

from resumer.cpython import statements
from resumer.job import values
from resumer.rundir.findings import Found
from resumer.snapshot import kinds
from resumer.training import extensions
from resumer.training.data import base, indexed, own_position, seeking
from resumer.training.data.base import END, Context
from resumer.training.data.iterated import Replaying
from resumer.training.data.loader_state import MAX_RECORDS, TAKES_TURNS
from resumer.training.data.pass_start import held_at_start
from resumer.training.state import randomness

READ_AHEAD = 4
ESTIMATE_SECONDS = 20.0
"""How often the time of a replay is estimated."""
LONG_REPLAY = 0.1
"""The share of the time limit from which a replay is worth a warning."""
_HIDDEN_WORKERS = (
    "the loop's data comes through a wrapper from persistent workers, whose dataset changes containers of its own. "
    "A resume would start them anew. Set persistent_workers=False."
)


class Native(Replaying):
    """A pass of the script's own loader. `iterate` begins it, given its epoch, in place of the loader's `__iter__`."""

    def __init__(self, loader: Any, iterate: Callable[[int], Iterator[Any]] | None = None) -> None:
        super().__init__(loader)
        self.saves_itself = iterate is None and own_position.is_in_loader(loader)
        self.can_hold_loops = not self.saves_itself
        self._is_of_framework = iterate is not None
        self._iterate = iterate or (lambda _: iter(loader))
        self._samplers = base.samplers_of(loader)
        # A library's sampler draws its order at the start. What a sample draws matters only for that sample.
        is_stream = isinstance(self.dataset, IterableDataset) or not hasattr(
            type(self.dataset), "__getitem__"
        )
        is_of_script = any(kinds.is_of_script(type(part)) for part in (loader, *self._samplers))
        self._forgets_old_draws = not (is_stream or is_of_script)

    def open(self, context: Context, saved: Mapping[str, Any] | None) -> None:
        """Begin the script's loader, with the generators and the samplers as they were when the pass first began."""
        parts = () if self.saves_itself else (self.loader, self.dataset, *self._samplers)
        by_id = {id(part): part for part in parts if extensions.exact_state.ask(part) is None}
        holders = list(by_id.values())
        private = base.distinct({**context.tracked_generators, **randomness.find(holders, "data")})
        self._generators = {**randomness.GLOBAL, **private}
        self._held = held_at_start(context, holders, saved)
        self._context = context
        self._beneath: Any = None
        """torch's iterator, while it has been seen to give one batch for each of this pass."""
        self._ahead = 0
        """How many batches a wrapper holds that it has taken from there."""
        self._redealt: tuple[int, int] | None = None
        # The states that generators must have before a batch is fetched, by the number of that batch.
        self._draws: dict[int, dict[str, Any]] = dict(saved["draws"]) if saved else {}
        if saved:
            randomness.set_states(self._generators, saved["random"])
        self._at_start = randomness.states(self._generators)
        self._begun_at = own_position.persistent_starts(self.loader, saved.get("begun") if saved else None)
        self._own = self._own_position()
        own = saved.get("own") if saved else None
        if own:
            self._own.before_iterating(own)
        with (
            seeking.noting_use() as used,
            seeking.ahead_of_seek(self.loader if self._will_seek(saved) else None),
        ):
            self._batches = self._iterate(context.epoch)
        self.in_use = used
        self._own.iterating(self._batches, own)
        self._cost = _ReplayCost()
        self._taken = 0
        self._after_fetch = randomness.states(self._generators)

    def _will_seek(self, saved: Mapping[str, Any] | None) -> bool:
        """Return whether `go_to` is certain to seek in the very iterator that the loader is about to give."""
        is_plain = type(self.loader) is DataLoader and not self._is_of_framework
        place = saved.get("place") if saved and is_plain and self._index else None
        return place is not None and _leads_to(place, self._index) and bool(place["is_exact"])

    def _own_position(self) -> own_position.OwnPosition:
        if self.saves_itself:
            return own_position.InLoader(
                self.loader, self._generators, lambda: self._at_start | self._draws.get(0, {})
            )
        if self._is_of_framework:  # It may read ahead.
            return own_position.InIterator()
        return own_position.of_data(self.loader)

    def go_on_with(self, iterator: Iterator[Any]) -> None:
        super().go_on_with(iterator)
        self._own = self._own_position()
        self._beneath = None

    def built(self) -> Any:
        return own_position.built_for(self.given)

    def has_stale_state(self) -> bool:
        return self.saves_itself and not self._taken and inspect.isgenerator(self._batches)

    def restores_workers(self) -> bool:
        return all(map(seeking.at_rest, self._persistent))

    def go_to(self, context: Context, index: int, saved: Mapping[str, Any] | None) -> int:
        """Move to this batch by the data's own position, by a seek, or else by a replay. Return how far it has got."""
        assert saved is not None
        if saved.get("own"):
            self._taken = index
            return index
        place: Any = saved.get("place")
        is_resized = self.is_resized(context, saved)
        is_usable = _leads_to(place, index) and (self._is_direct or index > place["ahead"])
        if not is_usable or not (place["is_exact"] or place["redealt"] or is_resized):
            if len(self._draws) >= MAX_RECORDS:
                context.reporter.unrestored(TAKES_TURNS)
            return super().go_to(context, index, saved)
        if self._is_direct:
            self._beneath = self._batches
        elif self.fetch() is END:  # The wrapper begins its loader.
            return 0
        if not isinstance(self._beneath, seeking.Seeking):
            return index if self._is_direct else 1 + self._drop(context, index - 1)
        order = self._order_after_resize(saved) if is_resized or place["redealt"] else None
        to_drop = 0 if self._is_direct else index - 1
        if is_resized:
            place = {**place, "workers": {}, "seed": None, "unfinished": [], "states": []}
        self._beneath.seek(place, stand_ins=to_drop - self._ahead, order=order)
        passes_on = statements.only_passes_on(self.loader)
        inner = statements.iterator_of(self.loader) if passes_on else self._batches
        dropped = sum(1 for _ in itertools.islice(inner, to_drop))
        self._taken = self._this_pass["fetches"] = index
        return index - to_drop + dropped

    def _order_after_resize(self, saved: Mapping[str, Any]) -> Iterator[Any]:
        """Return the indices that are left for this rank. Only a DistributedSampler's can be dealt anew."""
        place = saved["place"]
        index = place["taken"]
        sampler = self._beneath._index_sampler
        if not indexed.is_distributed(sampler):
            self._context.reporter.warn(indexed.MAY_REPEAT)
            return itertools.islice(sampler, index, None)
        used, since = place["redealt"] or (0, 0)
        if (place["batch_size"], saved["world_size"]) != (sampler.batch_size, self.world_size):
            used += (index - since) * place["batch_size"] * saved["world_size"]
            since = index
        self._redealt = used, since
        return itertools.islice(indexed.rest_of_epoch(sampler, used), index - since, None)

    @property
    def _is_direct(self) -> bool:
        """Return whether the batches come from torch's iterator with no wrapper around it."""
        return isinstance(self._batches, seeking.Seeking)

    def _place(self) -> dict[str, Any] | None:
        """Return where torch's iterator has to seek to, if it can."""
        place: dict[str, Any] | None = None if self._beneath is None else self._beneath.place(self._taken)
        if place is None:
            return None
        # A wrapper gets stand-ins for the batches that are skipped, so it must not depend on what is in them.
        is_frameworks = self._is_of_framework and type(self.loader).__iter__ is DataLoader.__iter__
        is_known = is_frameworks or extensions.is_a(self.loader, "DataLoaderShard")
        return place | {
            "is_exact": self._is_direct or is_known or statements.only_passes_on(self.loader),
            "ahead": self._ahead,
            "redealt": self._redealt,
            "batch_size": getattr(self._beneath._index_sampler, "batch_size", None),
        }

    def _warn_of_long_replay(self) -> None:
        """Warn, once, if the data cannot seek and a whole pass would take long to load again."""
        limit = self._context.time_limit
        seconds = self._cost.seconds() * max(1.0, (self.length or 0) / self._taken)
        if not limit or seconds < LONG_REPLAY * limit:
            return
        self._cost.is_settled = True
        place = self._place()
        if not (place and place["is_exact"]) and not self._own.get():
            self._context.reporter.warn(
                f"this data cannot seek, so a resume late in a pass loads it again for about "
                f"{values.show_duration(round(seconds))}. Use a map-style dataset that changes no containers of its "
                "own, directly in the loop, or a loader with a `state_dict`."
            )

    def _follow_beneath(self, used: list[Any]) -> None:
        """Note torch's iterator after a fetch, if that is the only one, and keeps the same way ahead."""
        self.in_use += [iterator for iterator in used if iterator not in self.in_use]
        if len(used) > 1:
            self._beneath = None
            return
        (iterator,) = used
        ahead = iterator.tape.taken - self._taken
        if self._taken == 1 and 0 <= ahead <= seeking.MOST_AHEAD:
            self._beneath = iterator
            self._ahead = ahead
            if ahead or not self._context.is_saved(_whole(iterator.loader.dataset)):
                iterator.carry()
        elif iterator is not self._beneath or (ahead != self._ahead and not iterator.tape.has_ended):
            self._beneath = None

    def close(self) -> None:
        super().close()
        if not self.saves_itself:
            self._own = own_position.OwnPosition()
        self._beneath = None
        self.in_use = []

    def begin(self, context: Context, index: int, saved: Mapping[str, Any] | None) -> None:
        if saved and not self.saves_itself and self.is_resized(context, saved):
            saved = {**saved, "own": None}  # It is a position in the old rank's share.
        self._index = index
        super().begin(context, index, saved)
        if saved:
            randomness.set_states(self._generators, saved["now"])

    def start(self) -> dict[str, Any]:
        return {
            "random": self._at_start,
            "draws": self._draws,
            "begun": self._begun_at,
            **self._held,
        }

    def position(self) -> dict[str, Any]:
        for loader in (iterator.loader for iterator in self.in_use):
            if loader.persistent_workers and not seeking.is_whole(loader) and loader not in self._persistent:
                self._context.reporter.found(Found.UNSEEN, _HIDDEN_WORKERS)
        return {
            **super().position(),
            "now": randomness.states(self._generators),
            "place": self._place(),
            "own": self._own.get(),
        }

    def next_batch(self) -> Any:
        """Fetch a batch, and record the state of each generator that both the loader and training draw from."""
        number = self._taken
        randomness.set_states(self._generators, self._draws.get(number, {}))
        may_draw = not isinstance(self._batches, seeking.Seeking) or self._batches.may_draw()
        generators = self._generators if may_draw else {}
        before = randomness.states(generators)
        began = time.monotonic()
        with seeking.noting_use() as used:
            batch = next(self._batches, END)
        is_due = self._cost.add(began)
        after = randomness.states(generators)
        drawn = randomness.differing(before, after)
        contested = randomness.differing(drawn, self._after_fetch)  # Someone else has drawn from these too.
        self._own.fetched(has_drawn=bool(drawn))
        self._after_fetch |= after
        self._taken = number + 1
        if used:  # After the loader's end a wrapper hands on what it holds.
            self._follow_beneath(used)
        if is_due and self._taken > READ_AHEAD and self._context.rank == 0:
            self._warn_of_long_replay()
        if contested and len(self._draws) < MAX_RECORDS:
            self._draws.setdefault(number, contested)
        if self._forgets_old_draws and number - READ_AHEAD in self._draws:
            self._forget_before(number - READ_AHEAD)
        return batch

    def _forget_before(self, number: int) -> None:
        """Drop the earlier states of the generators that this batch has a state for. The first batch keeps its own."""
        replaced = self._draws[number].keys()
        for earlier in [earlier for earlier in self._draws if 0 < earlier < number]:
            states = self._draws.pop(earlier)
            if not states.keys() <= replaced:
                self._draws[earlier] = {name: states[name] for name in states.keys() - replaced}


def _leads_to(place: Mapping[str, Any] | None, index: int) -> bool:
    """Return whether a seek to the place would go on at this batch, and is known to restore all that loading needs."""
    return place is not None and place["taken"] == index and not place.get("is_unchecked")


def _whole(dataset: Any) -> Any:
    """Return the dataset beneath any `Subset`."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


class _ReplayCost:
    """Estimates how long it would take to load the batches so far again, with no training to hide that behind.

    That is the time that training has waited for them, or that the busiest worker has computed, whichever is more.
    """

    def __init__(self) -> None:
        self.is_settled = False
        self._waited = 0.0
        self._estimated_at = time.monotonic()
        self._at_start = _cpu_seconds()

    def add(self, began: float) -> bool:
        """Count a fetch that has just ended. Return whether it is time for a new estimate."""
        now = time.monotonic()
        self._waited += now - began
        if self.is_settled or now - self._estimated_at < ESTIMATE_SECONDS:
            return False
        self._estimated_at = now
        return True

    def seconds(self) -> float:
        computed = (seconds - self._at_start.get(pid, 0.0) for pid, seconds in _cpu_seconds().items())
        return max([self._waited, *computed])


def _cpu_seconds() -> dict[int | None, float]:
    """Return how long each child process has computed."""
    by_process = {}
    for child in multiprocessing.active_children():
        with contextlib.suppress(OSError):
            by_process[child.pid] = int(Path(f"/proc/{child.pid}/schedstat").read_text().split()[0]) / 1e9
    return by_process
