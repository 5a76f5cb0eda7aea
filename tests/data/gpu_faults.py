"""A loss and a reward that raise the errors of CUDA and NCCL, once for each marker file."""

from pathlib import Path

import torch

from learner.algorithms.nft import NFT


def raise_sticky_error():
    raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")


def raise_fault(directory):
    """Delete the first file of `directory`, if any, and raise its text."""
    for marker in sorted(Path(directory).iterdir())[:1]:
        message = marker.read_text()
        marker.unlink()
        if "illegal memory access" in message:
            torch.cuda.is_initialized, torch.cuda.current_stream = lambda: True, raise_sticky_error
        raise (torch.distributed.DistBackendError if "NCCL" in message else RuntimeError)(message)


class FaultyNFT(NFT):
    def __init__(self, directory):
        super().__init__()
        self.directory = directory

    def build_loss_term(self, policy, batch):
        if batch.group.version.step >= 2:
            raise_fault(self.directory)
        return super().build_loss_term(policy, batch)


class FaultyReward:
    def __init__(self, directory, fault_call):
        self.directory, self.remaining_calls = directory, fault_call

    def __call__(self, clips):
        self.remaining_calls -= 1
        if self.remaining_calls <= 0:
            raise_fault(self.directory)
        return [-float(clip.audio.std()) for clip in clips]
