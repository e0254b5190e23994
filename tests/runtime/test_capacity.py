"""The placement of resource bundles on nodes."""

from ray_persona.runtime.capacity import can_place_bundles


def test_capacity_is_counted_per_node():
    nodes = [{"CPU": 1.0, "GPU": 1.0}, {"CPU": 1.0, "GPU": 1.0}]
    assert can_place_bundles([{"GPU": 0.1}] * 20 + [{"CPU": 1.0}] * 2, nodes)
    assert not can_place_bundles([{"GPU": 0.6}] * 3, nodes)
    assert not can_place_bundles([{"CPU": 2.0}], nodes)
