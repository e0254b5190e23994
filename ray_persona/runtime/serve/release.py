"""One version of the served models. This module does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ray_persona.inference.api import read_configs
from ray_persona.models.config import ModelConfig, ModelSource, locate_model, resolve_model_source
from ray_persona.profiles.norms import Norms
from ray_persona.profiles.run import read_norms
from ray_persona.runtime.serve.options import ServeOptions

FileStats = list[tuple[int | None, int | None]]


@dataclass(frozen=True)
class ModelRelease:
    """The models and norms of a deployment. `sources` and `configs` are parallel lists."""

    sources: list[ModelSource]
    configs: list[ModelConfig]
    norms: Norms | None

    @classmethod
    def from_options(cls, options: ServeOptions, sources: Sequence[ModelSource] = ()) -> Self:
        """Read the current configs of `options.model`, and the norms of `options.norms`.

        Pass the `sources` of an earlier release to keep the commits of its Hub models.
        """
        sources = [resolve_model_source(source) for source in sources or options.model]
        configs = read_configs(sources, options.languages)
        return cls(list(sources), configs, read_norms(options.norms, configs) if options.norms else None)

    def read_file_stats(self) -> FileStats:
        """Return the size and modification time of every model file."""
        models = zip(map(locate_model, self.sources), self.configs, strict=True)
        infos = ((directory / name).get_info() for directory, config in models for name in config.files)
        return [(info.size, info.mtime_ns) for info in infos]

    @property
    def per_post_configs(self) -> list[ModelConfig]:
        """The configs of the models that score single posts."""
        return [config for config in self.configs if not config.per_user]
