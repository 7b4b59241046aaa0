"""The other ways to save in the background, at their best: in a process, and staging beside the forward pass.

`save` returns two functions. One waits until the state is copied, and the other says whether the save is over.
"""

import importlib.util
import itertools

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType


class AsyncSave:
    def __init__(self, folder, cuda):
        self.folder = folder / "async_save"
        self.options = StagingOptions(cuda, True, True, cuda)
        self.stager = None
        self.planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        self.group = dist.new_group(backend="gloo")

    def save(self, state):
        if self.stager is None or torch.__version__ < "2.12":  # That cannot use a stager twice.
            self.close()
            self.stager = DefaultStager(self.options)
        response = dcp.async_save(
            state,
            checkpoint_id=self.folder,
            planner=self.planner,
            process_group=self.group,
            async_checkpointer_type=AsyncCheckpointerType.PROCESS,
            async_stager=self.stager,
        )
        return response.staging_completion.result, lambda: is_over(response.upload_completion)

    def close(self):
        if self.stager:
            self.stager.close()


class TorchCheckpointing:
    def __init__(self, folder, cuda):
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        self.folder = folder / "torch-checkpointing"
        self.serials = itertools.count()
        # Its direct writes are not aligned, and ext4 refuses them.
        storage = LocalFileSystemStorageConfig(use_direct_io=False)
        self.manager = CheckpointManager.Config(storage_config=storage).build()

    def save(self, state):
        written = self.manager.save(str(self.folder / str(next(self.serials))), state)
        return self.copied, lambda: is_over(written)

    def copied(self):
        with self.manager.lock():
            pass

    def close(self):
        self.manager.close()


def is_over(future):
    if future.done():
        future.result()  # A save that has failed must not count as fast.
    return future.done()


PEERS = {"async_save": AsyncSave}
if importlib.util.find_spec("torch_checkpointing"):
    PEERS["torch-checkpointing"] = TorchCheckpointing
