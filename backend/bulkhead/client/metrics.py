"""Reading a server's metrics page."""

import http.client
from contextlib import closing

from prometheus_client.parser import text_string_to_metric_families

from bulkhead.errors import Unavailable


class Metrics:
    """One reading of the page. Labels given to a method narrow the series; the others are free."""

    def __init__(self, page: str) -> None:
        # Without the TYPE lines every series keeps the very name that it has on the page.
        plain = "\n".join(line for line in page.split("\n") if not line.startswith("#"))
        self._samples = [
            sample for family in text_string_to_metric_families(plain) for sample in family.samples
        ]

    @property
    def names(self) -> set[str]:
        return {sample.name for sample in self._samples}

    def series(self, name: str, /, **labels: str) -> list[tuple[dict[str, str], float]]:
        return [
            (sample.labels, sample.value)
            for sample in self._samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]

    def total(self, name: str, /, **labels: str) -> float:
        """The sum over the series, or 0 if there is none."""
        return sum(value for _, value in self.series(name, **labels))

    def rank_pids(self, model: str, role: str = "active") -> list[int]:
        """In the order of the ranks."""
        found = self.series("bulkhead_rank_pid", model=model, role=role)
        pids = [int(pid) for _, pid in sorted(found, key=lambda series: int(series[0]["rank"]))]
        # A new series reads 0 for an instant, and a signal to pid 0 would hit the caller's own group.
        return pids if all(pids) else []

    def state(self, model: str) -> str | None:
        """None if the model is not loaded."""
        return next(
            (labels["state"] for labels, on in self.series("bulkhead_state", model=model) if on), None
        )


def fetch_metrics(address: str = "127.0.0.1:8002", timeout_s: float = 10.0) -> Metrics:
    try:
        with closing(http.client.HTTPConnection(address, timeout=timeout_s)) as connection:
            connection.request("GET", "/metrics")
            response = connection.getresponse()
            if response.status != 200:
                raise Unavailable(f"{address} has no metrics page: it answered {response.status}")
            return Metrics(response.read().decode())
    except http.client.BadStatusLine:
        raise Unavailable(f"cannot read the metrics at {address}: it gives no HTTP answer") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise Unavailable(f"cannot read the metrics at {address}: {error}") from None
