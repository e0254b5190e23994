"""Validates a manifest against KubeRay's schemas and the rules that its operator enforces."""

import json

import jsonschema
import ray


def check_manifest(manifest, real_data):
    """Validate a RayCluster, RayJob or RayService, and return the spec of its cluster."""
    kind = manifest["kind"]
    schema = json.loads((real_data / "kuberay" / f"{kind.lower()}s.schema.json").read_text())
    jsonschema.validate(manifest, _forbid_unknown_keys(schema))
    assert manifest["apiVersion"] == "ray.io/v1"
    assert len(manifest["metadata"]["name"]) <= 47

    spec = manifest["spec"]
    cluster = spec.get("rayClusterSpec") or spec.get("rayClusterConfig") or spec
    assert cluster["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
    assert cluster["authOptions"] == {"mode": "token"}
    head = cluster["headGroupSpec"]
    assert head.get("serviceType", "ClusterIP") == "ClusterIP"
    assert not head.get("enableIngress")
    for group in cluster.get("workerGroupSpecs", []):
        min_replicas = group.get("minReplicas", 0)
        assert min_replicas <= group.get("replicas", min_replicas) <= group["maxReplicas"]
    return cluster


def _forbid_unknown_keys(schema):
    """Return a stricter `schema`: Kubernetes allows a misspelled key, and silently drops it."""
    strict_schema = dict(schema)
    if "properties" in schema:
        strict_schema["properties"] = {
            name: subschema if name == "metadata" else _forbid_unknown_keys(subschema)
            for name, subschema in schema["properties"].items()
        }
        strict_schema.setdefault("additionalProperties", False)
    if "items" in schema:
        strict_schema["items"] = _forbid_unknown_keys(schema["items"])
    return strict_schema
