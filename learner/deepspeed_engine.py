"""DeepSpeed ZeRO, reduced to the operations that the learner uses."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from learner.muon import compute_muon_update, select_muon_parameters
from learner.types import LearnerSpec, MicroBatch, Objective
from policy.base import FlowPolicy
from policy.weights import NumpyStateDict

ADAM_STATE_KEYS = ("exp_avg", "exp_avg_sq")
_MAX_REDUCE_BUCKET_SIZE = 50_000_000  # elements


class PeerFailedError(Exception):
    """Another rank raised an exception in its forward or backward pass."""


class _LossModule(nn.Module):
    """DeepSpeed requires that every use of the parameters occurs in one module's forward pass.

    Only the trainable parameters are registered, so DeepSpeed neither broadcasts nor casts the
    frozen ones, and does not change the model's mode.
    """

    def __init__(self, model: nn.Module, objective: Objective[Any]) -> None:
        super().__init__()
        self.trainable_parameters = nn.ParameterList(
            parameter for parameter in model.parameters() if parameter.requires_grad
        )
        self.compute_loss = partial(objective.compute_loss, model)

    def forward(self, batch: MicroBatch[Any]) -> tuple[Tensor, dict[str, Tensor]]:
        return self.compute_loss(batch.inputs)


class DeepSpeedEngine:
    """AdamW and Muon under ZeRO. Every method is a collective operation of all ranks."""

    def __init__(
        self, policy: FlowPolicy, model: nn.Module, objective: Objective[Any], spec: LearnerSpec
    ) -> None:
        logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
        import deepspeed

        # On a CPU, DeepSpeed would compile this operator, which only inference uses.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self.trainable_parameters = {
            name: parameter
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }
        settings = spec.optimizer
        self.weight_decay = settings.weight_decay
        # Muon's parameters form an AdamW group with a learning rate of 0, which tracks momentum.
        self.muon_parameters = select_muon_parameters(policy, model, settings.muon)
        muon_ids = set(map(id, self.muon_parameters))
        parameters = self.trainable_parameters.values()
        adam_parameters = [parameter for parameter in parameters if id(parameter) not in muon_ids]
        groups = [{"params": group} for group in (adam_parameters, self.muon_parameters) if group]
        self.adam = torch.optim.AdamW(
            groups, lr=0, betas=settings.betas, weight_decay=settings.weight_decay, fused=True
        )
        bucket_size = min(sum(map(Tensor.numel, parameters)), _MAX_REDUCE_BUCKET_SIZE)
        self.engine, self.zero_optimizer, _, _ = deepspeed.initialize(
            model=_LossModule(model, objective),
            optimizer=self.adam,
            config={
                # Unused, because every call of `engine.step` is an accumulation boundary.
                "train_micro_batch_size_per_gpu": 1,
                "gradient_clipping": settings.max_gradient_norm,
                "zero_optimization": {"stage": spec.zero_stage, "reduce_bucket_size": bucket_size},
            },
        )
        self.optimizer_call_count = 0
        self._init_optimizer_state()

    def run_optimizer_step(
        self, batches: Iterable[MicroBatch[Any]], learning_rate: float
    ) -> dict[str, float] | None:
        """Apply one update for the weighted sum of all ranks' losses, and return its metrics.

        Return None, with the weights unchanged, if the gradient is not finite. If a rank's loss
        raises, the others raise `PeerFailedError`, and no weight changes.
        """
        self._set_learning_rate(learning_rate)
        totals = self._accumulate_gradients(batches)
        self.optimizer_call_count += 1
        self.engine.step()
        if not self.engine.was_step_applied():
            return None
        self._apply_muon_update(learning_rate)
        values = torch.stack(list(totals.values()))
        distributed.all_reduce(values)
        means = dict(zip(totals, values.tolist(), strict=True))
        return means | {"gradient_norm": float(self.engine.get_global_grad_norm())}

    def gather_optimizer_state(self, state_key: str, names: Iterable[str]) -> NumpyStateDict:
        """Return one of `ADAM_STATE_KEYS` for the parameters `names`, unsharded, so that any number
        of ranks can load it."""
        from deepspeed.utils import safe_get_full_optimizer_state

        parameters = self.trainable_parameters
        return {
            name: safe_get_full_optimizer_state(parameters[name], state_key).cpu().numpy()
            for name in names
        }

    def load_optimizer_state(self, state_key: str, values: NumpyStateDict) -> None:
        """Restore a result of `gather_optimizer_state`."""
        from deepspeed.utils import safe_set_full_optimizer_state

        for name, parameter in self.trainable_parameters.items():
            if name in values:
                safe_set_full_optimizer_state(parameter, torch.tensor(values[name]), state_key)

    def set_update_count(self, update_count: int) -> None:
        """Set Adam's step count, which determines its bias correction."""
        for state in self.adam.state.values():
            state["step"].fill_(update_count)

    def _accumulate_gradients(self, batches: Iterable[MicroBatch[Any]]) -> dict[str, Tensor]:
        """Run all backward passes, then reduce the gradients once. Return the weighted metrics."""
        totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self.engine.device))
        with self.engine.coalesce_grad_reduction(), self._synchronize_failures():
            for batch in batches:
                loss, metrics = self.engine(batch)
                # DeepSpeed averages over ranks, but the loss weights already sum to 1 across them.
                self.engine.backward(loss * batch.loss_weight * distributed.get_world_size())
                for name, value in {"loss": loss, **metrics}.items():
                    totals[name] += batch.loss_weight * value.detach()
        return totals

    @contextmanager
    def _synchronize_failures(self) -> Iterator[None]:
        """Raise on all ranks if the block raises on any, so that none is left in a collective
        operation and a checkpoint can be saved."""
        failure_count = torch.ones((), device=self.engine.device)
        try:
            yield
            failure_count.zero_()
        finally:
            distributed.all_reduce(failure_count)
            if has_failed := bool(failure_count):
                for parameter in self.trainable_parameters.values():
                    parameter.grad = None  # the ranks would reduce different sets of gradients
        if has_failed:
            raise PeerFailedError

    @torch.no_grad()
    def _apply_muon_update(self, learning_rate: float) -> None:
        """One rank computes each update, because different GPU models round differently."""
        from deepspeed.utils import safe_get_full_optimizer_state, safe_set_full_fp32_param

        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        for matrices in itertools.batched(self.muon_parameters, world_size, strict=False):
            updates = [safe_get_full_optimizer_state(matrix, "exp_avg") for matrix in matrices]
            if rank < len(updates):
                updates[rank] = compute_muon_update(updates[rank]).contiguous()
            for source_rank, (matrix, update) in enumerate(zip(matrices, updates, strict=True)):
                distributed.broadcast(update, source_rank)
                matrix.mul_(1 - learning_rate * self.weight_decay).sub_(update, alpha=learning_rate)
                safe_set_full_fp32_param(matrix, matrix)  # ZeRO's master copy

    def _init_optimizer_state(self) -> None:
        """Adam allocates its state in its first step, so run a step that changes no weight."""
        self._set_learning_rate(0)
        self.engine.set_gradient_accumulation_boundary(True)
        parameters = self.trainable_parameters.values()
        self.engine.backward(sum(parameter.sum() for parameter in parameters) * 0)
        self.engine.step()
        self.set_update_count(0)
        # DeepSpeed links the state after the first group's step, when a second group has none.
        self.zero_optimizer._relink_hp_params_optimizer_state()

    def _set_learning_rate(self, learning_rate: float) -> None:
        self.adam.param_groups[0]["lr"] = learning_rate
