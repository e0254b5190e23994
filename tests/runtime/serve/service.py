"""The HTTP service in the calling process, without Ray."""

import asyncio
import json

import httpx

from ray_persona.runtime.serve.api import IngressApp
from ray_persona.runtime.serve.metrics import LocalMetrics
from ray_persona.runtime.serve.options import ServeOptions
from ray_persona.runtime.serve.release import ModelRelease
from ray_persona.runtime.serve.replica import PostsReplica, ProfilesReplica

JSON_HEADERS = {"Content-Type": "application/json"}


class SingleReplicaPool:
    replica_count, is_ready = 1, True

    def __init__(self, name, replica):
        self.name, self.replica, self.score_batch = name, replica, replica.score_batch


class InProcessService:
    def __init__(self, models, api_key=None, **overrides):
        options = ServeOptions(
            model=[str(directory) for directory in models], precision="fp32", batch_tokens=256, **overrides
        )
        release = ModelRelease.from_options(options)
        self.posts = SingleReplicaPool("posts", PostsReplica(release, options))
        self.profiles = SingleReplicaPool("profiles", ProfilesReplica(release, options))
        self.app = IngressApp(release, self.posts, self.profiles, options, LocalMetrics(), api_key)

    async def send(self, method, path, **options):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(self.app), base_url="http://x") as client:
            return await client.request(method, path, **options)

    def get(self, path, **options):
        return asyncio.run(self.send("GET", path, **options))

    def post(self, path, content, headers=JSON_HEADERS):
        content = json.dumps(content) if isinstance(content, dict) else content
        return asyncio.run(self.send("POST", path, content=content, headers=headers))

    def post_concurrently(self, path, bodies):
        async def send_all():
            return await asyncio.gather(*(self.send("POST", path, json=body) for body in bodies))

        return asyncio.run(send_all())
