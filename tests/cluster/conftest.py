"""Two Ray nodes of one core each, on loopback."""

import pytest


@pytest.fixture(scope="module")
def nodes():
    from ray.cluster_utils import Cluster

    from lorgnette.cluster.local import confined

    with confined():
        cluster = Cluster(shutdown_at_exit=False)
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=1, resources={"TPU": 0}, include_dashboard=False)
            yield cluster
        finally:
            cluster.shutdown()
