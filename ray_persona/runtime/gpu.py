"""Validates a GPU from a Ray worker, because the driver may have none."""

import ray

# Small enough to be scheduled on a GPU that other jobs share.
_PROBE_GPU_FRACTION = 0.001


def require_usable_gpu() -> None:
    """Raise the worker's InputError if torch cannot use a GPU that Ray assigns to it.

    Does nothing while the cluster has no GPU: `require_capacity` reports that, or waits for the autoscaler.
    """
    if ray.cluster_resources().get("GPU"):
        # With max_calls=1 the worker process exits, which releases its CUDA context.
        probe = ray.remote(num_cpus=0, num_gpus=_PROBE_GPU_FRACTION, max_calls=1)(require_cuda)
        ray.get(probe.remote())


def require_cuda() -> None:
    """Raise InputError unless torch can use a GPU in this process. Only this call imports torch."""
    from ray_persona.models.devices import require_device

    require_device("cuda")
