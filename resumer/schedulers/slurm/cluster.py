"""The cluster's own settings, as `scontrol` and `sacctmgr` report them."""

from __future__ import annotations

import re
from dataclasses import dataclass

from resumer.job import values
from resumer.schedulers.slurm import commands

_BY_QOS = "preempt/qos"
_DEFAULT_REQUEUE_WAIT = ("cred_expire", 120)
_ACCOUNTS_SECONDS = 10.0
"""Compute nodes often cannot reach the accounting database at all."""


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
class Qos:
    name: str
    preempt_mode: str
    grace: int


@dataclass(frozen=True)
class Cluster:
    version: str
    preempt_type: str
    kill_wait: int
    requeue_by_default: bool
    accounting: bool
    partitions: tuple[Partition, ...]
    preemptible_qos: tuple[Qos, ...]
    max_batch_requeue: int
    """When Slurm requeues a job at its exit this often, it holds it, and only an operator can release it."""
    qos_problem: str | None = None
    """Why `preemptible_qos` could not be read."""
    requeue_wait: tuple[str, int] = _DEFAULT_REQUEUE_WAIT
    """The setting that keeps a requeued job from starting again, and its seconds."""

    @property
    def by_qos(self) -> bool:
        """Whether preemption goes by QOS. Slurm then ignores the partitions' PreemptMode and GraceTime."""
        return self.preempt_type == _BY_QOS

    @property
    def remembers_preemption(self) -> bool:
        """Whether a job that got a grace time counts as preempted when it next exits, as it does from 24.05 on."""
        return self.version[:1].isdigit() and self.version >= "24.05"

    def requeues(self, partition: str, qos: str | None) -> bool:
        """Return whether such a job's mode of preemption is REQUEUE."""
        rules = self.preemptible_qos if self.by_qos else self.partitions
        return any(
            rule.name == (qos if self.by_qos else partition) and "REQUEUE" in rule.preempt_mode
            for rule in rules
        )

    def preemptible(self, partition: Partition) -> bool:
        if self.preempt_type in ("preempt/none", "(null)", "") or partition.preempt_mode.endswith("OFF"):
            return False
        by_partition = self.preempt_type == "preempt/partition_prio"
        return not by_partition or any(other.tier > partition.tier for other in self.partitions)

    def seconds_under(self, rule: Partition | Qos) -> int | None:
        """Return the time from the first signal of a preemption to KILL, or None if the job is only suspended."""
        return None if "SUSPEND" in rule.preempt_mode else rule.grace + self.kill_wait

    def seconds_to_save(self, partition: Partition, qos: str | None = None) -> int | None:
        """Return the time to save, or None if no preemption ends such a job. With no QOS, the least that any gives."""
        if not self.by_qos:
            return self.seconds_under(partition) if self.preemptible(partition) else None
        seconds = (self.seconds_under(rule) for rule in self.preemptible_qos if qos in (None, rule.name))
        return min((limit for limit in seconds if limit is not None), default=None)


def settings(patience: float = 10) -> dict[str, str]:
    lines = commands.run(["scontrol", "show", "config"], patience=patience)
    return dict(re.findall(r"^(\w+)\s*= (.*?)\s*$", lines, re.MULTILINE))


def read(patience: float = 10) -> Cluster:
    config = settings(patience)
    command = ["scontrol", "--all", "--oneliner", "show", "partition"]
    rows = commands.run(command, patience=patience).splitlines()
    qos: tuple[Qos, ...] = ()
    qos_problem = None
    if config.get("PreemptType") == _BY_QOS:
        try:
            qos = _preemptible_qos(config.get("PreemptMode", "OFF"), patience)
        except (commands.SlurmError, ValueError) as error:
            qos_problem = str(error)
    return Cluster(
        version=config.get("SLURM_VERSION", "unknown"),
        preempt_type=config.get("PreemptType", ""),
        kill_wait=int(config.get("KillWait", "30").split()[0]),
        requeue_by_default=config.get("JobRequeue") != "0",
        accounting="slurmdbd" in config.get("AccountingStorageType", ""),
        partitions=tuple(_partition(row) for row in rows if row.startswith("PartitionName=")),
        preemptible_qos=qos,
        qos_problem=qos_problem,
        max_batch_requeue=int(config.get("MaxBatchRequeue", 5)),
        requeue_wait=_requeue_wait(config),
    )


def _requeue_wait(config: dict[str, str]) -> tuple[str, int]:
    for key, name in (("SchedulerParameters", "requeue_delay"), ("AuthInfo", "cred_expire")):
        match = re.search(rf"\b{name}=(\d+)", config.get(key, ""))
        if match:
            return name, int(match[1])
    return _DEFAULT_REQUEUE_WAIT


def _preemptible_qos(cluster_mode: str, patience: float) -> tuple[Qos, ...]:
    command = ["sacctmgr", "-nP", "show", "qos", "format=Name,GraceTime,Preempt,PreemptMode"]
    lines = commands.run(command, patience=patience, timeout=_ACCOUNTS_SECONDS).splitlines()
    rows = [line.split("|") for line in lines if "|" in line]
    victims = {name for _, _, preempts, _ in rows for name in preempts.split(",")}
    found = []
    for name, grace, _, modes in rows:
        own_modes = [mode for mode in modes.upper().split(",") if mode not in ("", "CLUSTER", "WITHIN")]
        preempts_itself = "WITHIN" in f"{modes},{cluster_mode}".upper()
        if name in victims or preempts_itself:
            found.append(Qos(name, ",".join(own_modes) or cluster_mode, int(values.duration(grace or "0s"))))
    return tuple(found)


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
