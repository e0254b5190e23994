"""Stores an unfinished run: its identity, its latest checkpoint and its progress."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor

from ray_persona.errors import InputError
from ray_persona.storage.location import Location

FORMAT_VERSION = 1
IDENTITY_FILE, CHECKPOINT_FILE, PROGRESS_FILE = "run.json", "checkpoint.safetensors", "progress.json"
TRAINER_STATE_KEY = "position/json"  # the tensor that holds `TrainerState` as UTF-8 JSON
MAX_LISTED_DIFFERENCES = 5

StateDict = dict[str, Tensor]


@dataclass
class TrainerState:
    """The trainer's counters. Checkpoints store them under these field names."""

    step: int = 0  # counted over all epochs
    loss_sum: float = 0.0  # over the `loss_steps` steps of the current epoch
    loss_steps: int = 0
    history: list[dict] = field(default_factory=list)  # an entry per finished epoch


@dataclass(frozen=True)
class CheckpointStore:
    """The checkpoint directory of one run. Each file in it is replaced atomically."""

    directory: Location

    def is_claimed(self) -> bool:
        """Return whether a run has started in this directory."""
        return (self.directory / IDENTITY_FILE).exists()

    def claim(self, identity: dict[str, Any], overwrite: bool, *, replaces_model: bool = False) -> None:
        """Record `identity`. Keep a checkpoint of the same run; discard another run's only with `overwrite`.

        With `replaces_model`, a finished model is in the output directory. Only the run that was
        started with `overwrite` may resume and replace it without `overwrite`.
        """
        identity = json.loads(json.dumps({"format_version": FORMAT_VERSION, **identity}))
        identity_file, checkpoint_file = self.directory / IDENTITY_FILE, self.directory / CHECKPOINT_FILE
        stored_identity = json.loads(identity_file.read_bytes()) if identity_file.exists() else {}
        if changed_keys := [key for key in identity if stored_identity.get(key) != identity[key]]:
            differences = ", ".join(changed_keys[:MAX_LISTED_DIFFERENCES])
            if replaces_model and not overwrite:
                raise InputError(
                    f"{self.directory.parent} already holds a finished model, and an interrupted run that "
                    f"differs in: {differences}. Give -o a new directory, or pass --overwrite."
                )
            if checkpoint_file.exists() and not overwrite:
                raise InputError(
                    f"{self.directory.parent} holds an unfinished run that differs in: {differences}. "
                    "Repeat that run's command to resume it, or pass --overwrite to discard it."
                )
            checkpoint_file.delete()
        (self.directory / PROGRESS_FILE).delete()
        identity_file.write_bytes(json.dumps(identity).encode())

    def save(self, state: TrainerState, state_dicts: dict[str, StateDict]) -> None:
        """Replace the checkpoint. Each tensor is stored as `<state dict name>/<tensor name>`."""
        tensors = {
            f"{prefix}/{name}": tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
            for prefix, state_dict in state_dicts.items()
            for name, tensor in state_dict.items()
        }
        tensors[TRAINER_STATE_KEY] = torch.tensor(list(json.dumps(asdict(state)).encode()), dtype=torch.uint8)
        (self.directory / CHECKPOINT_FILE).write_bytes(save(tensors))

    def load(self) -> tuple[TrainerState, dict[str, StateDict]] | None:
        """Load the arguments of the last `save`, or return None if there is no checkpoint."""
        checkpoint_file = self.directory / CHECKPOINT_FILE
        if not checkpoint_file.exists():
            return None
        tensors = load(checkpoint_file.read_bytes())
        state = TrainerState(**json.loads(bytes(tensors.pop(TRAINER_STATE_KEY).tolist())))
        state_dicts: dict[str, StateDict] = {}
        for key, tensor in tensors.items():
            prefix, _, name = key.partition("/")
            state_dicts.setdefault(prefix, {})[name] = tensor
        return state, state_dicts

    def write_progress(self, completed: int, total: int, metrics: dict[str, float]) -> None:
        """Write the progress for the driver, which polls it with `read_progress`."""
        content = {"completed": completed, "total": total, "metrics": metrics}
        (self.directory / PROGRESS_FILE).write_bytes(json.dumps(content).encode())

    def read_progress(self) -> dict[str, Any] | None:
        """Read the arguments of the last `write_progress`, or return None if they are unavailable."""
        try:
            return json.loads((self.directory / PROGRESS_FILE).read_bytes())
        except OSError, json.JSONDecodeError:  # not written yet, or being replaced
            return None
