"""Bring a checkpoint's tensors into this process, in place where possible, and decode its state."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
import xxhash

from resumer.checkpoint import check, plan
from resumer.checkpoint.format import sharded, tensors
from resumer.checkpoint.format.decode import Decoder
from resumer.checkpoint.format.encode import State
from resumer.checkpoint.format.rankfile import BLOCK, Block, adjacent
from resumer.checkpoint.interop.load import Joiner
from resumer.checkpoint.reader import Checkpoint, Index, Target
from resumer.cpython import garbage
from resumer.device import cuda
from resumer.device.base import HOST
from resumer.errors import Refused
from resumer.training.base.unchecked import Unchecked
from resumer.training.coordination.group import Group
from resumer.training.coordination.spread import Spread

_SERIAL = itertools.count()


class Loader:
    """Reads one checkpoint on one rank. Creating it is collective."""

    @garbage.paused()
    def __init__(self, checkpoint: Checkpoint, group: Group, unchecked: Unchecked | None = None) -> None:
        self.checkpoint, self.group, self._unchecked = checkpoint, group, unchecked
        manifest = checkpoint.manifest
        self.resized = not manifest.elastic and manifest.world_size != group.size
        hosted = plan.hosted(group.rank, group.size, manifest.world_size)
        self.home = hosted[0] if manifest.elastic else group.rank % manifest.world_size
        # From one machine's own disk the page cache reads each byte once. A network file system may have none.
        one_host = group.same(xxhash.xxh3_64_intdigest(group.host.encode()))
        one_disk = one_host and group.on_first(lambda: checkpoint.folder.is_local)
        if checkpoint.folder.is_in_memory:
            one_disk = group.nodes == 1
        self.over_network = group.size > 1 and not one_disk
        with self.reading():
            shared = group.on_first(checkpoint.shared) if self.over_network else checkpoint.shared()
            self.index = shared.under(checkpoint.own(self.home))
        self._shared = shared
        self._spread = (
            Spread(group, f"restore/{checkpoint.folder.name}/{next(_SERIAL)}") if self.over_network else None
        )

    def reading(self) -> contextlib.AbstractContextManager[None]:
        return (
            self._unchecked.reading(self.checkpoint.folder.name)
            if self._unchecked
            else contextlib.nullcontext()
        )

    def _device(self) -> torch.device:
        """Where tensors go that were on a device. The script may use a GPU of which the job says nothing."""
        used = cuda.in_use()
        if len(used) == 1:
            return torch.device("cuda", *used)
        return cuda.current() if used else self.group.device

    def small(self, name: str, rank: int | None = None) -> Any:
        """One object, read by this process alone."""
        with self.reading():
            index = self.index if rank is None else self.checkpoint.own(rank)
            return Decoder(self.checkpoint.on_demand(index, self._device()), _no_dtensor)(
                index.trees[name], name
            )

    def fingerprints(self, live: State) -> dict[str, list[int]]:
        """Of a state that was just loaded. In host memory they are the blocks' checksums, which the files have.

        Across machines a process has not opened the others' files, and hashing is cheaper than that.
        """
        stored, known = self.index.tensors, {}
        with self.reading():
            for name, tensor in live.tensors.items():
                if tensor.is_cpu and name in stored and not self.resized and not self.over_network:
                    blocks = (self.checkpoint.blocks(stored[name], *part)[1] for part in stored[name].parts)
                    known[name] = [block.checksum for block in itertools.chain.from_iterable(blocks)]
        return known | tensors.fingerprint_all({n: t for n, t in live.tensors.items() if n not in known})

    def read(self, names: Collection[str], live: State) -> dict[str, torch.Tensor]:
        """Collective. The tensors of these names. Those that are writable in `live` are filled in place."""
        if self._unchecked:
            self._unchecked.stop_reading_ahead()
        with self.reading():
            return self._read(names, live)

    def on_demand(self) -> Mapping[str, torch.Tensor]:
        """Each tensor is read when it is asked for, by this process alone."""
        return self.checkpoint.on_demand(self.index, self._device())

    def decoder(self, found: Mapping[str, torch.Tensor], live: State) -> Decoder:
        return Decoder(found, self._dtensor_maker(live))

    def names(self, wanted: Callable[[str], bool]) -> set[str]:
        """Of the tensors of the objects that are wanted."""
        return {name for name in self.index.tensors if wanted(name.partition("/")[0])}

    def load(self, name: str, live: State) -> Any:
        """Collective. One object that refers to no other's tensors."""
        return self.decoder(self.read(self.names(name.__eq__), live), live)(self.index.trees[name], name)

    def _read(self, names: Collection[str], live: State) -> dict[str, torch.Tensor]:
        index = self.index
        sharded_anew = _paths_of_shards(index) if self.resized else set()
        targets, usual = {}, self._device()
        for name, stored in index.tensors.items():
            if name in names and name not in sharded_anew:
                twin = live.tensors.get(name)
                device = HOST if stored.on_cpu else usual if twin is None or twin.is_cpu else twin.device
                tensor = live.tensors.get(name) if name in live.writable else None
                if tensor is None or (tensor.dtype, tensor.shape) != (stored.dtype, stored.shape):
                    tensor = tensors.allocate(stored.shape, stored.dtype, device)
                targets[name] = (stored, tensor)
        passed_on = [name for name in self._shared.tensors if name in targets] if self.over_network else []
        if self._spread and self.group.same(xxhash.xxh3_64_intdigest(repr(passed_on).encode())):
            self._share([targets[name] for name in passed_on], self._spread)
        else:
            passed_on = []
        self.checkpoint.fill([targets[name] for name in targets.keys() - set(passed_on)])
        return {name: tensor for name, (_, tensor) in targets.items()}

    def _share(self, targets: list[Target], spread: Spread) -> None:
        """Each process reads its own files, and sends them to the others."""
        group, ranks = self.group, self.checkpoint.manifest.world_size
        spans: dict[tuple[int, bool], list[tuple[Target, int, int, int]]] = {}
        for target in targets:
            offset = 0
            for rank, length in target[0].parts:
                for number, start in enumerate(range(0, length, BLOCK)):
                    span = (target, offset + start, min(BLOCK, length - start), length if number == 0 else 0)
                    spans.setdefault((rank, target[0].frozen), []).append(span)
                offset += length
        buffer = torch.empty(check.BATCH_BYTES + BLOCK if spans else 0, dtype=torch.uint8, device="cpu")
        for (rank, frozen), all_spans in sorted(spans.items(), key=lambda item: item[0]):
            source = plan.host_of(rank, group.size, ranks)
            blocks = self._blocks(rank, all_spans)
            for batch in check.batched(all_spans, lambda span: span[2]):
                views, end = [], 0
                for _, _, size, _ in batch:
                    views.append(tensors.memory(buffer)[end : (end := end + size)])
                if source == group.rank:
                    pairs = [(next(blocks), view) for view in views]
                    self.checkpoint.file(rank, frozen).read(adjacent(pairs, lambda pair: pair[0]))
                parts = spread.send(buffer[:end], source).split([size for _, _, size, _ in batch])
                for ((_, tensor), offset, size, _), part in zip(batch, parts, strict=True):
                    tensors.as_bytes(tensor.detach())[offset : offset + size].copy_(part)
                self.checkpoint.beat()

    def _blocks(self, rank: int, spans: list[tuple[Target, int, int, int]]) -> Iterator[Block]:
        for (stored, _), _, _, length in spans:
            if length:
                yield from self.checkpoint.blocks(stored, rank, length)[1]

    def _dtensor_maker(self, live: State) -> Callable[..., Any]:
        by_layout = {sharded.layout(each): each for each in live.distributed.values()}
        joiner = Joiner(self.checkpoint)
        saved = sharded.nodes(list(self.index.trees.values())) if self.resized else ()
        twins = {_form(each[1]): live.distributed[each[0]] for each in saved if each[0] in live.distributed}

        def make(path: str, description: dict[str, Any], shard: Callable[[], torch.Tensor]) -> Any:
            if not self.resized and description["layout"] == sharded.FLAT:
                return shard()
            if not self.resized and description["layout"] in by_layout:
                return sharded.like(by_layout[description["layout"]], shard(), description)
            # An optimizer's state is laid out as the parameter is that had the same shape and layout.
            if (
                self.resized
                and (model := live.distributed.get(path, twins.get(_form(description)))) is not None
            ):
                return sharded.cut_like(model, joiner.join(path))
            raise Refused(
                f"{path} was saved sharded as {description['layout']}, and nothing tracked is sharded that way now.\n"
                "Shard the model as before, or pass --fresh to start a new run."
            )

        return make


def _form(description: dict[str, Any]) -> tuple[Any, ...]:
    return description["layout"], *description["shape"]


def _no_dtensor(path: str, *_: object) -> None:
    raise Refused(f"{path} is sharded, and cannot belong to one rank.")


def _paths_of_shards(index: Index) -> set[str]:
    return {node[0] for node in sharded.nodes(list(index.trees.values()))}
