"""fnopt's Prometheus metrics, all in prometheus-client's default registry."""

from prometheus_client import Counter

PASS_SECONDS = Counter(
    "fnopt_pass_seconds_total", "Time spent running the optimization pass, failed runs included.", ["pass_name"]
)
PASS_FALLBACKS = Counter(
    "fnopt_pass_fallbacks_total", "Models left unoptimized because the pass failed on them.", ["pass_name"]
)
VERIFICATIONS = Counter("fnopt_verifications_total", "Verifications of a model against its original.", ["outcome"])
