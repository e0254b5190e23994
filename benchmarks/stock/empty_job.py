"""An empty Ray Data job with one actor per core. The actors import the modules named on the command line."""

import sys
from importlib import import_module

import pyarrow as pa

from ray_persona.runtime.session import start_session


class IdentityActor:
    """Imports `modules`, and returns each batch unchanged."""

    def __init__(self, modules: list[str]) -> None:
        for module in modules:
            import_module(module)

    def __call__(self, batch: pa.Table) -> pa.Table:
        return batch


if __name__ == "__main__":
    with start_session() as session:  # the product's start-up, which is faster than Ray's default
        from ray import data

        blocks = data.from_blocks([pa.table({"item": [item]}) for item in range(session.workers)])
        pool = data.ActorPoolStrategy(size=session.workers)
        blocks.map_batches(
            IdentityActor, compute=pool, fn_constructor_args=[sys.argv[1:]], batch_format="pyarrow"
        ).take_all()
