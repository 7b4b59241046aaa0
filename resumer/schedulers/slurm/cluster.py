"""The cluster's own settings, as `scontrol` reports them."""

from __future__ import annotations

import re
from dataclasses import dataclass

from resumer.job import values
from resumer.schedulers.slurm import commands


@dataclass(frozen=True)
class Partition:
    name: str
    default: bool
    tier: int
    preempt_mode: str
    grace: int
    max_time: float
    nodes: int


@dataclass(frozen=True)
class Cluster:
    version: str
    preempt_type: str
    kill_wait: int
    requeue_by_default: bool
    accounting: bool
    partitions: tuple[Partition, ...]

    def preemptible(self, partition: Partition) -> bool:
        if self.preempt_type in ("preempt/none", "(null)", "") or partition.preempt_mode.endswith("OFF"):
            return False
        by_partition = self.preempt_type == "preempt/partition_prio"
        return not by_partition or any(other.tier > partition.tier for other in self.partitions)

    def seconds_to_save(self, partition: Partition) -> int | None:
        """From the first signal of a preemption to KILL. None if no preemption ends jobs there."""
        if not self.preemptible(partition) or "SUSPEND" in partition.preempt_mode:
            return None
        return partition.grace + self.kill_wait


def read(patience: float = 10) -> Cluster:
    lines = commands.run(["scontrol", "show", "config"], patience=patience)
    config = dict(re.findall(r"^(\w+)\s*= (.*?)\s*$", lines, re.MULTILINE))
    rows = commands.run(["scontrol", "--oneliner", "show", "partition"], patience=patience).splitlines()
    return Cluster(
        version=config.get("SLURM_VERSION", "unknown"),
        preempt_type=config.get("PreemptType", ""),
        kill_wait=int(config.get("KillWait", "30").split()[0]),
        requeue_by_default=config.get("JobRequeue") != "0",
        accounting="slurmdbd" in config.get("AccountingStorageType", ""),
        partitions=tuple(_partition(row) for row in rows if row.startswith("PartitionName=")),
    )


def _partition(row: str) -> Partition:
    fields = dict(re.findall(r"(\w+)=(\S+)", row))
    return Partition(
        name=fields["PartitionName"],
        default=fields.get("Default") == "YES",
        tier=int(fields.get("PriorityTier", 1)),
        preempt_mode=fields.get("PreemptMode", "OFF"),
        grace=int(fields.get("GraceTime", 0)),
        max_time=values.time_limit(fields.get("MaxTime", "unlimited")),
        nodes=int(fields.get("TotalNodes", 0)),
    )
