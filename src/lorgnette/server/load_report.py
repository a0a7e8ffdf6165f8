"""The ORCA header, from which a load balancer such as Envoy learns how busy this server is."""

import json

from lorgnette.server.fields import warn_once_of_no_effect
from lorgnette.server.metrics import Metrics

FORMAT_HEADER = "endpoint-load-metrics-format"
_REPORT_HEADER = "endpoint-load-metrics"
_REPORTED = ("kv_cache_usage_perc", "num_requests_waiting")


def load_report_headers(metrics: Metrics, report_format: str) -> dict[str, str]:
    """`report_format` is the value of the request's `FORMAT_HEADER`, or empty."""
    if not report_format:
        return {}
    values = metrics.values()
    load = {name: float(values.get(name, 0)) for name in _REPORTED}
    match report_format.upper():
        case "TEXT":
            pairs = ", ".join(f"named_metrics.{name}={value}" for name, value in load.items())
            return {_REPORT_HEADER: f"TEXT {pairs}"}
        case "JSON":
            return {_REPORT_HEADER: f"JSON {json.dumps({'named_metrics': load})}"}
    # The balancer sets the header, so the client that would get an error could not mend it.
    warn_once_of_no_effect(f"an {FORMAT_HEADER} other than TEXT or JSON")
    return {}
