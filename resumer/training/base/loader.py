"""Bring a checkpoint's tensors into this process, in place where possible, and decode its state."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash

from resumer.checkpoint import check
from resumer.checkpoint.format import rankfile, sharded, tensors
from resumer.checkpoint.format.rankfile import BLOCK, Block, adjacent
from resumer.checkpoint.format.trees import Decoder, State
from resumer.checkpoint.interop.load import Joiner
from resumer.checkpoint.reader import Checkpoint, Target
from resumer.cpython import garbage
from resumer.device import cuda
from resumer.device.base import HOST
from resumer.errors import Damaged, Refused
from resumer.ipc.status_page import Outcome, RankStatus
from resumer.rundir import files
from resumer.training.coordination.group import Group, Spread

_SERIAL = itertools.count()
LARGE_BYTES = 64 * 1024**2
"""Checking a smaller checkpoint first takes no time worth saving."""


class _Span(NamedTuple):
    """The bytes of a tensor that one block of a rank's file holds."""

    target: Target
    offset: int
    size: int
    part_length: int
    """In the first block of the rank's part of the tensor, the length of that part. Otherwise 0."""


class CheckpointLoader:
    """Reads one checkpoint on one rank. Creating it is collective."""

    @garbage.paused()
    def __init__(self, checkpoint: Checkpoint, group: Group, unchecked: Unchecked | None = None) -> None:
        self.checkpoint = checkpoint
        self.group = group
        self._unchecked = unchecked
        manifest = checkpoint.manifest
        self.resized = not manifest.elastic and manifest.world_size != group.size
        hosted = rankfile.hosted(group.rank, group.size, manifest.world_size)
        self.home = hosted[0] if manifest.elastic else group.rank % manifest.world_size
        # From one machine's own disk the page cache reads each byte once. A network file system may have none.
        one_host = group.same(xxhash.xxh3_64_intdigest(group.host.encode()))
        one_disk = one_host and group.on_first(lambda: checkpoint.folder.is_local)
        if checkpoint.folder.is_in_memory:
            one_disk = group.nodes == 1
        self.over_network = group.size > 1 and not one_disk
        with self.reading():
            self._shared = group.on_first(checkpoint.shared) if self.over_network else checkpoint.shared()
            self.index = self._shared.under(checkpoint.own(self.home))
        self._spread: Spread | None = None
        if self.over_network:
            self._spread = Spread(group, f"restore/{checkpoint.folder.name}/{next(_SERIAL)}")

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """Return the context for any read. If the checkpoint was not checked first, damage ends the process."""
        if self._unchecked:
            return self._unchecked.reading(self.checkpoint.folder.name)
        return contextlib.nullcontext()

    def small(self, name: str, rank: int | None = None) -> Any:
        """Return one object, which this process reads alone. With `rank`, it is from that rank's own state."""
        with self.reading():
            index = self.index if rank is None else self.checkpoint.own(rank)
            decode = Decoder(self.checkpoint.on_demand(index, self._device()), _refuse_dtensor)
            return decode(index.trees[name], name)

    def load(self, name: str, live: State) -> Any:
        """Return one object that refers to no other's tensors. Collective."""
        loaded = self.read(self.names(name.__eq__), live)
        return self.decoder(loaded, live)(self.index.trees[name], name)

    def names(self, wanted: Callable[[str], bool]) -> set[str]:
        """Return the names of the tensors of those objects whose name is `wanted`."""
        return {name for name in self.index.tensors if wanted(name.partition("/")[0])}

    def read(self, names: Collection[str], live: State) -> dict[str, torch.Tensor]:
        """Return the tensors of these names. Those that are writable in `live` are filled in place. Collective."""
        if self._unchecked:
            self._unchecked.stop_reading_ahead()
        with self.reading():
            targets = self._targets(names, live)
            broadcast = []
            if self._spread:
                shared = [name for name in self._shared.tensors if name in targets]
                if self.group.same(xxhash.xxh3_64_intdigest(repr(shared).encode())):
                    self._read_and_broadcast([targets[name] for name in shared], self._spread)
                    broadcast = shared
            self.checkpoint.fill([targets[name] for name in targets.keys() - set(broadcast)])
            return {name: tensor for name, (_, tensor) in targets.items()}

    def on_demand(self) -> Mapping[str, torch.Tensor]:
        """Return a mapping that reads each tensor when it is asked for, in this process alone."""
        return self.checkpoint.on_demand(self.index, self._device())

    def decoder(self, loaded: Mapping[str, torch.Tensor], live: State) -> Decoder:
        """Return a decoder that builds objects around the `loaded` tensors, sharded as those of `live` are."""
        by_layout = {sharded.layout(dtensor): dtensor for dtensor in live.distributed.values()}
        joiner = Joiner(self.checkpoint)
        # After a resize, an optimizer's state is laid out as the parameter is that had the same shape and layout.
        by_old_form = {}
        if self.resized:
            for node in sharded.nodes(list(self.index.trees.values())):
                if node[0] in live.distributed:
                    by_old_form[_form(node[1])] = live.distributed[node[0]]

        def make_dtensor(path: str, description: dict[str, Any], shard: Callable[[], torch.Tensor]) -> Any:
            if self.resized:
                template = live.distributed.get(path, by_old_form.get(_form(description)))
                if template is not None:
                    return sharded.cut_like(template, joiner.join(path))
            elif description["layout"] == sharded.FLAT:
                return shard()
            elif description["layout"] in by_layout:
                return sharded.like(by_layout[description["layout"]], shard(), description)
            raise Refused(
                f"{path} was saved sharded as {description['layout']}, and nothing tracked is sharded that way now.\n"
                "Shard the model as before, or pass --fresh to start a new run."
            )

        return Decoder(loaded, make_dtensor)

    def fingerprints(self, live: State) -> dict[str, list[int]]:
        """Return the fingerprints of a state that was just loaded.

        In host memory they are the blocks' checksums, which the files have. Across machines a process has not
        opened the others' files, and hashing is cheaper than that.
        """
        known: dict[str, list[int]] = {}
        with self.reading():
            for name, tensor in live.tensors.items():
                if tensor.is_cpu and name in self.index.tensors and not (self.resized or self.over_network):
                    stored = self.index.tensors[name]
                    blocks = (self.checkpoint.blocks(stored, *part)[1] for part in stored.parts)
                    known[name] = [block.checksum for block in itertools.chain.from_iterable(blocks)]
        unknown = {name: tensor for name, tensor in live.tensors.items() if name not in known}
        return known | tensors.fingerprint_all(unknown)

    def _device(self) -> torch.device:
        """Return where tensors go that were on a device. The script may use a GPU of which the job says nothing."""
        used = cuda.in_use()
        if len(used) == 1:
            return torch.device("cuda", *used)
        return cuda.current() if used else self.group.device

    def _targets(self, names: Collection[str], live: State) -> dict[str, Target]:
        """Pair each stored tensor with the one to read it into: the live one if that fits, or else a new one."""
        sharded_anew = set()
        if self.resized:
            sharded_anew = {node[0] for node in sharded.nodes(list(self.index.trees.values()))}
        usual_device = self._device()
        targets = {}
        for name, stored in self.index.tensors.items():
            if name not in names or name in sharded_anew:
                continue
            tensor = live.tensors.get(name)
            device = usual_device if tensor is None or tensor.is_cpu else tensor.device
            if (
                tensor is None
                or name not in live.writable
                or (tensor.dtype, tensor.shape) != (stored.dtype, stored.shape)
            ):
                tensor = tensors.allocate(stored.shape, stored.dtype, HOST if stored.on_cpu else device)
            targets[name] = (stored, tensor)
        return targets

    def _read_and_broadcast(self, targets: list[Target], spread: Spread) -> None:
        """Fill tensors that all ranks share. Each process reads its own files, and sends them to the others."""
        by_file = _spans_by_file(targets)
        buffer = torch.empty(check.BATCH_BYTES + BLOCK if by_file else 0, dtype=torch.uint8, device="cpu")
        for rank, frozen in sorted(by_file):
            reader = rankfile.host_of(rank, self.group.size, self.checkpoint.manifest.world_size)
            blocks = self._blocks(rank, by_file[rank, frozen])
            for batch in check.batched(by_file[rank, frozen], lambda span: span.size):
                sizes = [span.size for span in batch]
                if reader == self.group.rank:
                    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
                    pairs = [(next(blocks), tensors.memory(buffer)[start:end]) for start, end in bounds]
                    self.checkpoint.file(rank, frozen).read(adjacent(pairs, lambda pair: pair[0]))
                parts = spread.send(buffer[: sum(sizes)], reader).split(sizes)
                for ((_, tensor), offset, size, _), part in zip(batch, parts, strict=True):
                    tensors.as_bytes(tensor.detach())[offset : offset + size].copy_(part)
                self.checkpoint.beat()

    def _blocks(self, rank: int, spans: list[_Span]) -> Iterator[Block]:
        """Yield the block of each span. The rank's file is opened only when the first is asked for."""
        for span in spans:
            if span.part_length:
                yield from self.checkpoint.blocks(span.target[0], rank, span.part_length)[1]


def _spans_by_file(targets: list[Target]) -> dict[tuple[int, bool], list[_Span]]:
    """Cut the tensors into spans, by the rank that wrote them and whether they are in its file of frozen weights."""
    by_file: dict[tuple[int, bool], list[_Span]] = {}
    for target in targets:
        offset = 0
        for rank, length in target[0].parts:
            for start in range(0, length, BLOCK):
                span = _Span(target, offset + start, min(BLOCK, length - start), length if start == 0 else 0)
                by_file.setdefault((rank, target[0].frozen), []).append(span)
            offset += length
    return by_file


def _form(description: dict[str, Any]) -> tuple[Any, ...]:
    return description["layout"], *description["shape"]


def _refuse_dtensor(path: str, *_: object) -> None:
    raise Refused(f"{path} is sharded, and cannot belong to one rank.")


class Unchecked:
    """This process's files of a checkpoint whose headers hold, and whose other bytes nobody has read yet.

    A large checkpoint is read once, and checked on its way into the tensors. A check ahead of that would hold up the
    script's set-up for a whole read from shared storage. Damage then shows only when part of the state is overwritten.
    So the attempt ends, and the next one checks all bytes first and falls back to the checkpoint before.
    """

    def __init__(self, paths: Sequence[Path], page: RankStatus) -> None:
        self._paths = paths
        self._page = page
        self._stopped = threading.Event()

    def read_ahead(self) -> None:
        """Start to fill the page cache, where there is one, while the script sets itself up."""
        if self._paths and files.has_page_cache(self._paths[0]):
            threading.Thread(target=self._read_ahead, name="resumer-read-ahead", daemon=True).start()

    def _read_ahead(self) -> None:
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            for path in self._paths:
                with path.open("rb") as file:
                    while not self._stopped.is_set() and os.sendfile(
                        nowhere.fileno(), file.fileno(), None, check.BATCH_BYTES
                    ):
                        self._page.beat()

    def stop_reading_ahead(self) -> None:
        self._stopped.set()

    @contextlib.contextmanager
    def reading(self, folder: object) -> Iterator[None]:
        """End the process at once if the block finds damage, so that no handler of the script's can go on."""
        try:
            yield
        except Damaged as problem:
            self._page.fail(Outcome.DAMAGED, f"{folder} is damaged: {problem}.")
            os._exit(1)
