"""An S3 server and a three-node cluster, shared by the tests in this package."""

import pytest

from tests.integration.cluster.harness import start_cluster
from tests.s3 import start_s3_server


@pytest.fixture(scope="package")
def s3(tmp_path_factory):
    with start_s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="package")
def three_node_cluster(s3):
    """Yield a cluster with one CPU per node, so that two workers always run on two nodes."""
    with start_cluster({"num_cpus": 1, "include_dashboard": True}) as cluster:
        cluster.add_node()
        cluster.add_node()
        yield cluster


@pytest.fixture
def cluster(three_node_cluster):
    yield three_node_cluster
    three_node_cluster.resume()
