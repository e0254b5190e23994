"""The training loop of all neural architectures. It runs alone, or as one worker of a process group."""

import time
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ray_persona.datasets.shards import Shards
from ray_persona.errors import InputError
from ray_persona.models.network import Network
from ray_persona.models.settings import Settings
from ray_persona.training.batches import BatchSampler, TrainingBatch, get_rank_and_world_size
from ray_persona.training.calibration import Validator
from ray_persona.training.checkpoint import CheckpointStore, StateDict, TrainerState

PROGRESS_INTERVAL_SECONDS = 2
CHECKPOINT_INTERVAL_SECONDS = 300  # within an epoch; every epoch also ends with a checkpoint
LOSS_SYNC_INTERVAL_STEPS = 10  # reading a loss synchronises with the GPU
WARMUP_FRACTION = 0.05
INITIALIZATION_SAMPLE_SIZE = 4096


class LossModule(nn.Module):
    """Exposes `Network.compute_loss` as `forward`, the only call whose gradients DDP synchronises."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Sequence[Any], labels: Tensor) -> Tensor:
        """Compute the loss of each example."""
        return self.network.compute_loss(inputs, labels)


class TrainStep:
    """The optimizer step, data-parallel over the workers."""

    def __init__(self, network: Network, settings: Settings) -> None:
        self.network, self.settings = network, settings
        _, self.world_size = get_rank_and_world_size()
        self.loss_module: nn.Module = LossModule(network)
        if self.world_size > 1:
            self.loss_module = DistributedDataParallel(
                self.loss_module,
                find_unused_parameters=True,
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
            )
        self.optimizer = torch.optim.AdamW(
            network.get_parameter_groups(),
            lr=settings.learning_rate,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        groups = self.optimizer.param_groups
        self.peak_learning_rates = [group["lr"] for group in groups]
        self.parameters = [parameter for group in groups for parameter in group["params"]]

    def create_autocast(self) -> torch.autocast:
        """Create the bf16 autocast context. Unless `mixed_precision` is set, it is enabled only on a GPU."""
        device_type, requested = self.network.device.type, self.settings.mixed_precision
        enabled = device_type == "cuda" if requested is None else requested
        return torch.autocast(device_type, torch.bfloat16, enabled=enabled)

    def run(self, batch: TrainingBatch, learning_rate_factor: float) -> Tensor:
        """Update the weights once. Return this worker's term of the batch loss."""
        for group, peak in zip(self.optimizer.param_groups, self.peak_learning_rates, strict=True):
            group["lr"] = peak * learning_rate_factor
        with self.create_autocast():
            loss = (self.loss_module(batch.inputs, batch.labels).float() * batch.weights).sum()
        (loss * self.world_size).backward()  # DDP averages the workers' gradients, but they must be summed
        if self.settings.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.settings.clip_norm, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


class Trainer:
    """Runs epochs with validation, early stopping, weight averaging and checkpoints."""

    def __init__(
        self,
        network: Network,
        example_shards: Shards,
        validator: Validator,
        checkpoint_store: CheckpointStore,
    ) -> None:
        self.network, self.validator, self.checkpoint_store = network, validator, checkpoint_store
        self.settings = validator.recipe.settings
        self.rank, self.world_size = get_rank_and_world_size()
        self.sampler = BatchSampler(example_shards, network, self.settings)
        if not validator.recipe.init:
            network.initialize_from_examples(*self.sampler.sample_examples(INITIALIZATION_SAMPLE_SIZE))
        self.train_step = TrainStep(network, self.settings)
        self.state = TrainerState()
        self.selected_weights: StateDict = {}  # of the epoch that the setting `keep` selects
        self.ema_weights: StateDict = self._copy_weights() if self.settings.averaging else {}
        # Keyed like `ema_weights`: `named_parameters` gives attribute names, which can differ from the keys.
        self._parameters = {
            key: tensor
            for key, tensor in network.state_dict(keep_vars=True).items()
            if isinstance(tensor, nn.Parameter)
        }
        self._dev_inputs: Sequence[Any] | None = None
        self._last_progress_time = self._last_checkpoint_time = time.monotonic()

    def train(self) -> list[dict]:
        """Train or resume, and load the selected epoch's weights. Return an entry per epoch."""
        self._restore_checkpoint()
        while not self._should_stop():
            self._train_epoch()
            self._validate_epoch()
            self._save_checkpoint()
        self.network.load_state_dict(self.selected_weights)
        return self.state.history

    def _should_stop(self) -> bool:
        epoch_count = len(self.state.history)
        if epoch_count >= self.settings.epochs:
            return True
        return epoch_count > 0 and epoch_count - self._select_epoch() >= self.settings.patience

    def _select_epoch(self) -> int:
        if self.settings.keep == "last":
            return len(self.state.history)
        return min(self.state.history, key=itemgetter("dev_loss"))["epoch"]

    def _train_epoch(self) -> None:
        state, epoch = self.state, len(self.state.history)
        self.network.train()
        losses = []
        for batch in self.sampler.iter_epoch(epoch, skip_count=state.step - epoch * len(self.sampler)):
            # Dropout is seeded by the step, so a resumed run reproduces it without a stored RNG state.
            seed = np.random.SeedSequence([self.settings.seed, state.step, self.rank]).generate_state(1)
            torch.manual_seed(int(seed[0]))
            losses.append(self.train_step.run(batch, self._compute_learning_rate_factor()))
            state.step += 1
            self._update_ema_weights()
            if len(losses) == LOSS_SYNC_INTERVAL_STEPS or state.step % len(self.sampler) == 0:
                self._accumulate_losses(losses)
                self._run_periodic_writes()
                losses = []

    def _compute_learning_rate_factor(self) -> float:
        step, steps_per_epoch = self.state.step, len(self.sampler)
        if self.settings.schedule == "linear":
            total_steps = steps_per_epoch * self.settings.epochs
            return min((step + 1) / (WARMUP_FRACTION * total_steps), 1) * (1 - step / total_steps)
        return 0.5 ** (step // steps_per_epoch) if self.settings.schedule == "halving" else 1.0

    def _update_ema_weights(self) -> None:
        if not self.ema_weights:
            return
        # The span starts short, so that the random initial weights decay quickly.
        span = max(min(self.settings.averaging * len(self.sampler), self.state.step / 3), 1)
        for name, weight in self._parameters.items():
            self.ema_weights[name].lerp_(weight.detach(), 1 / span)

    def _accumulate_losses(self, losses: list[Tensor]) -> None:
        loss_sum = torch.stack(losses).sum()
        if self.world_size > 1:
            distributed.all_reduce(loss_sum)
        self.state.loss_sum += loss_sum.item()
        self.state.loss_steps += len(losses)
        self._require_finite(self.state.loss_sum)

    def _run_periodic_writes(self) -> None:
        now = time.monotonic()
        if now - self._last_progress_time > PROGRESS_INTERVAL_SECONDS:
            self._last_progress_time = now
            self._write_progress(self.state.loss_sum / self.state.loss_steps)
        if now - self._last_checkpoint_time > CHECKPOINT_INTERVAL_SECONDS:
            self._save_checkpoint()

    def _require_finite(self, values: float | np.ndarray) -> None:
        if not np.isfinite(values).all():
            raise InputError(
                f"The loss is not finite at step {self.state.step}. Lower learning_rate from "
                f"{self.settings.learning_rate}, and check the labels for extreme values."
            )

    def _validate_epoch(self) -> None:
        state, training_weights = self.state, self._copy_weights()
        self.network.load_state_dict(self.ema_weights or training_weights)
        epoch, loss = len(state.history) + 1, state.loss_sum / state.loss_steps
        result = self.validator.validate(self._compute_dev_outputs())
        state.history.append(
            {"epoch": epoch, "loss": loss, "dev_loss": result.loss, "dev_metric": result.primary_metric}
        )
        state.loss_sum, state.loss_steps = 0.0, 0
        if self._select_epoch() == epoch:
            self.selected_weights = self._copy_weights()
        self.network.load_state_dict(training_weights)
        self._write_progress(loss)

    def _compute_dev_outputs(self) -> np.ndarray:
        """Compute the [examples, targets] outputs. Each worker computes a slice, and all get the result."""
        examples, batch_size = self.validator.examples, self.settings.batch_size
        indices = np.argsort(examples.lengths, kind="stable")[self.rank :: self.world_size]
        if self._dev_inputs is None:
            self._dev_inputs = self.network.prepare(examples.inputs.take(indices)) if len(indices) else []
        target_count = len(self.validator.task.targets)
        outputs = torch.zeros(len(examples.inputs), target_count, device=self.network.device)
        self.network.eval()
        with torch.no_grad(), self.train_step.create_autocast():
            for start in range(0, len(indices), batch_size):
                batch = slice(start, start + batch_size)
                outputs[indices[batch]] = self.network(self._dev_inputs[batch]).float()
        if self.world_size > 1:
            distributed.all_reduce(outputs)
        self._require_finite(gathered_outputs := outputs.cpu().numpy())
        return gathered_outputs

    def _write_progress(self, loss: float) -> None:
        if self.rank == 0:
            last_epoch = self.state.history[-1] if self.state.history else {}
            total_steps = len(self.sampler) * self.settings.epochs
            self.checkpoint_store.write_progress(self.state.step, total_steps, last_epoch | {"loss": loss})

    def _copy_weights(self) -> StateDict:
        return {name: weight.clone() for name, weight in self.network.state_dict().items()}

    def _save_checkpoint(self) -> None:
        self._last_checkpoint_time = time.monotonic()
        if self.rank != 0:
            return
        optimizer_tensors = {
            f"{index}/{name}": tensor
            for index, parameter_state in self.train_step.optimizer.state_dict()["state"].items()
            for name, tensor in parameter_state.items()
        }
        state_dicts = {  # these keys are part of the checkpoint format
            "weights": self.network.state_dict(),
            "kept": self.selected_weights,
            "average": self.ema_weights,
            "optimiser": optimizer_tensors,
        }
        self.checkpoint_store.save(self.state, state_dicts)

    def _restore_checkpoint(self) -> None:
        if not (checkpoint := self.checkpoint_store.load()):
            return
        self.state, state_dicts = checkpoint
        self.network.load_state_dict(state_dicts["weights"])
        self.selected_weights = state_dicts.get("kept", {})
        self.ema_weights = {
            name: weight.to(self.network.device) for name, weight in state_dicts.get("average", {}).items()
        }
        optimizer_state = self.train_step.optimizer.state_dict()
        for key, tensor in state_dicts["optimiser"].items():
            index, _, name = key.partition("/")
            optimizer_state["state"].setdefault(int(index), {})[name] = tensor
        self.train_step.optimizer.load_state_dict(optimizer_state)
