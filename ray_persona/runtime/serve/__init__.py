"""The HTTP service.

A request passes the checks of `gate`, is parsed by `api`, is batched with others by `batching`, and is sent
through one of the two `deployments` to a `replica`. Everything before the replica is the `ingress`, which
does not import torch. It runs in the process of `ray-persona serve` (`command` and `server`), or as a
deployment of a Serve application (`application`).
"""
