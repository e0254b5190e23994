"""The serving baseline: FastAPI, calling the stock models once per request.

There is one uvicorn worker per core, each with one torch thread. The handlers block the event loop, which
avoids thread-pool contention, and bypass FastAPI's slow JSON encoder. A profile has only the mean scores and
the type's scores: no language detection, deduplication, standard errors or estimates.

    python -m benchmarks.stock.fastapi_server PORT WORKERS BIG5 MBTI EMOTION
"""

import multiprocessing
import os
import signal
import socket
import sys

import pyarrow as pa
import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from ray_persona.text.normalization import clean_texts, mask_texts


class PostBody(BaseModel):
    """One post in a request."""

    text: str


class RequestBody(BaseModel):
    """The body of both endpoints."""

    posts: list[PostBody]
    user_id: str | None = None

    def build_texts(self) -> list[str]:
        """Clean and mask the posts."""
        return mask_texts(clean_texts(pa.array([post.text for post in self.posts]))).to_pylist()


def create_app() -> FastAPI:
    """Load the models named on the command line, and define the endpoints."""
    import torch

    from benchmarks.stock.c2w2s4pt import StockC2W2S4PT
    from benchmarks.stock.su4mlc import StockSU4MLC
    from benchmarks.stock.trignet import StockTrigNet
    from ray_persona.models.serialization import load_model

    torch.set_num_threads(1)
    big5, mbti, emotion = map(load_model, sys.argv[3:])
    trait_model = StockC2W2S4PT(big5.network).eval()
    type_model = StockTrigNet(mbti.network).eval()
    label_model = StockSU4MLC(emotion.network).eval()
    columns = big5.config.score_columns + emotion.config.score_columns
    app = FastAPI()

    @torch.inference_mode()
    def compute_post_scores(texts: list[str]) -> torch.Tensor:
        trait_scores = trait_model(*trait_model.prepare(texts))
        label_logits, _ = label_model(*label_model.prepare(texts))
        return torch.cat([trait_scores, label_logits.sigmoid()], 1)

    @app.post("/v1/score")
    async def handle_score(body: RequestBody) -> JSONResponse:
        rows = compute_post_scores(body.build_texts()).tolist()
        return JSONResponse({"posts": [dict(zip(columns, row, strict=True)) for row in rows]})

    @app.post("/v1/profile")
    async def handle_profile(body: RequestBody) -> JSONResponse:
        texts = body.build_texts()
        with torch.inference_mode():
            type_scores = type_model(*type_model.prepare([texts[: mbti.settings.posts_per_user]]))[
                0
            ].sigmoid()
        values = compute_post_scores(texts).mean(0).tolist() + type_scores.tolist()
        row = dict(zip(columns + mbti.config.score_columns, values, strict=True))
        return JSONResponse({"user_id": body.user_id, "n_posts": len(texts), **row})

    @app.get("/healthz")
    async def check_health() -> dict[str, str]:
        return {"status": "ok"}

    return app


def run_worker(port: int) -> None:
    """Serve on a separate SO_REUSEPORT socket."""
    # On one shared socket, the first worker to wake can take every connection and leave cores idle.
    config = uvicorn.Config(create_app(), log_level="error", timeout_keep_alive=120)
    uvicorn.Server(config).run([socket.create_server(("127.0.0.1", port), reuse_port=True)])


if __name__ == "__main__":
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    port, worker_count = map(int, sys.argv[1:3])
    for _ in range(worker_count):
        multiprocessing.Process(target=run_worker, args=(port,), daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    signal.pause()
