"""The options of `serve`. This module imports neither Ray nor the HTTP libraries."""

from typing import Literal, Self

from pydantic import Field, model_validator

from ray_persona.models.config import MODEL_SOURCE_HELP, STARTERS
from ray_persona.options.base import Options
from ray_persona.text.languages import LanguageOptions

API_KEY_VARIABLE = "RAY_PERSONA_API_KEY"


class ServeOptions(LanguageOptions):
    """The flags of `ray-persona serve`, which are also the `args` of a Serve config."""

    model: tuple[str, ...] = Field(
        STARTERS, title="[NAME=]SOURCE", description=f"{MODEL_SOURCE_HELP} (default: all starters)"
    )
    precision: Literal["auto", "fp32"] = Field(
        "auto", description="auto uses 16 or 8 bits where that is faster"
    )
    norms: str | None = Field(None, title="OUT", description="compute percentiles against this run's users")
    allow_no_key: bool = Field(
        False, description=f"allow a non-loopback host although {API_KEY_VARIABLE} is not set"
    )
    min_replicas: int = Field(1, ge=0, title="N", description="minimum replicas of each pool; may be 0")
    max_replicas: int | None = Field(
        None, ge=1, title="N", description="maximum replicas of each pool (default: one per worker)"
    )
    min_profile_replicas: int | None = Field(
        None, ge=0, title="N", description="overrides --min-replicas for /v1/profile"
    )
    max_profile_replicas: int | None = Field(
        None, ge=1, title="N", description="overrides --max-replicas for /v1/profile"
    )
    gpu_share: float = Field(0, ge=0, le=1, description="fraction of a GPU per replica; 0.25 with --gpu")
    upscale_delay: float = Field(
        3, ge=0, title="SECONDS", description="duration of high load before a replica is added"
    )
    downscale_delay: float = Field(
        300, ge=0, title="SECONDS", description="duration of low load before a replica is removed"
    )
    batch_tokens: int = Field(25_000, ge=64, title="N", description="maximum tokens in one model call")
    max_queue: int = Field(
        256, ge=1, title="N", description="maximum pending requests per pool; further requests get 429"
    )
    timeout: float = Field(300, gt=0, title="SECONDS", description="a request that takes longer gets 503")

    def get_replica_range(self, pool_name: str) -> tuple[int, int]:
        """Return a pool's minimum and maximum replica counts. An unset bound adapts to the other one."""
        min_count, max_count = self.min_replicas, self.max_replicas
        if pool_name == "profiles":
            max_count = self.max_profile_replicas or max_count
            if self.min_profile_replicas is not None:
                min_count = self.min_profile_replicas
            elif max_count:
                min_count = min(min_count, max_count)
        return min_count, max(min_count, max_count or 1)

    @model_validator(mode="after")
    def _check_replica_ranges(self) -> Self:
        for min_name, max_name in (
            ("min_replicas", "max_replicas"),
            ("min_profile_replicas", "max_profile_replicas" if self.max_profile_replicas else "max_replicas"),
        ):
            min_count, max_count = getattr(self, min_name), getattr(self, max_name)
            if min_count and max_count and min_count > max_count:
                raise ValueError(
                    f"{min_name} = {min_count} exceeds {max_name} = {max_count}. Change one of them."
                )
        return self


class ListenOptions(Options):
    """The address that `ray-persona serve` listens on."""

    host: str = Field(
        "127.0.0.1", min_length=1, description=f"a non-loopback host requires {API_KEY_VARIABLE}"
    )
    port: int = Field(8000, ge=0, le=65535, description="0 selects a free port")
