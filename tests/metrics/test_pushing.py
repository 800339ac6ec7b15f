"""The sum over a real Pushgateway's groups is what was counted, whoever shares a host or a home folder."""

import hashlib
import os

import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families

import fnopt
from fnopt import metrics
from tests.metrics.servers import fetch, free_address, program, serving

# As version 0.1.0 wrote them, less the other metrics.
RELEASED_TOTALS = """# HELP fnopt_batch_models_total Models that a batch has finished.
# TYPE fnopt_batch_models_total counter
fnopt_batch_models_total{outcome="success"} %d.0
fnopt_batch_models_total{outcome="error"} 0.0
"""

pytestmark = [
    pytest.mark.filterwarnings("error::fnopt.MetricsWarning"),
    pytest.mark.skipif(os.name != "posix", reason="sets XDG_STATE_HOME"),
]


class Site:
    """Hosts and users that push to one gateway."""

    def __init__(self, address, folder, monkeypatch):
        self.address, self.folder, self.monkeypatch = address, folder, monkeypatch

    def push(self, count, host, home):
        """Returns the sum that the gateway shows afterwards."""
        self.monkeypatch.setenv("XDG_STATE_HOME", str(self.folder / home))
        self.monkeypatch.setattr("socket.gethostname", lambda: host)
        with fnopt.export_metrics(push_gateway=self.address):
            metrics.BATCH_MODELS.add(count, "success")
        families = text_string_to_metric_families(fetch(self.address, "/metrics"))
        return sum(s.value for family in families for s in family.samples if s.name == "fnopt_batch_models_total")

    def push_as_released(self, total, host, home):
        name = hashlib.sha256(f"http://{self.address}".encode()).hexdigest()[:16]
        (self.folder / home / "fnopt").mkdir(parents=True, exist_ok=True)
        (self.folder / home / f"fnopt/pushed-{name}.prom").write_text(RELEASED_TOTALS % total)
        registry = prometheus_client.CollectorRegistry()
        models = prometheus_client.Counter(
            "fnopt_batch_models", "Models that a batch has finished.", ["outcome"], registry=registry
        )
        models.labels("success").inc(total)
        prometheus_client.push_to_gateway(self.address, "fnopt", registry, {"instance": host})


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    address = free_address()
    command = [program("prometheus-pushgateway"), f"--web.listen-address={address}", "--persistence.file="]
    with serving(command, address, "/-/ready"):
        yield Site(address, tmp_path, monkeypatch)


def test_two_hosts_with_one_home_and_two_users_on_one_host(site):
    pushes = [(1, "a", "ann"), (10, "b", "ann"), (100, "a", "bob"), (1, "a", "ann"), (10, "b", "ann")]
    assert [site.push(*each) for each in pushes] == [1, 11, 111, 112, 122]


def test_the_released_totals_carry_over_once(site):
    site.push_as_released(7, "a", "ann")
    assert [site.push(1, "a", "ann") for _ in range(2)] == [8, 9]


def test_the_released_totals_of_a_shared_home_and_a_shared_host_come_right(site):
    site.push_as_released(5, "a", "ann")
    site.push_as_released(7, "b", "ann")  # 2 more, on top of the other host's 5
    site.push_as_released(100, "a", "bob")
    for host, home in (("a", "ann"), ("b", "ann"), ("a", "bob")):
        total = site.push(0, host, home)
    assert (total, site.push(1, "b", "ann")) == (107, 108)


def test_what_the_released_version_counts_afterwards_is_added(site):
    site.push_as_released(7, "a", "ann")
    site.push(1, "a", "ann")
    site.push_as_released(2, "a", "ann")  # it found its file empty
    assert site.push(1, "a", "ann") == 11
