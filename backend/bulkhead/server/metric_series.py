"""Series on Triton's metrics page, each touched only when its value changes.

Two stubs can hold the same series: a model's instances, or the old and the new copy during a reload.
Triton counts references for each stub apart, so when one deletes a series the other is left with a
dangling pointer inside the server. Hence counters and histograms are never deleted, and gauges belong
to one stub at a time.
"""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import triton_python_backend_utils as pb_utils

from bulkhead.server.instance_lease import InstanceLease


class SeriesKey(NamedTuple):
    name: str
    labels: tuple[tuple[str, str], ...] = ()


class CumulativeSeries:
    """Counters and histograms. They stay on the page after an unload, and go on after a reload."""

    def __init__(self, labels: Mapping[str, str], help_lines: Mapping[str, str]) -> None:
        self._labels, self._help = labels, help_lines
        self._series: dict[SeriesKey, tuple[Any, Any]] = {}
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._series))

    def counter(self, key: SeriesKey) -> Any:
        if key not in self._series:
            self._series[key] = _create(key, self._help, self._labels, pb_utils.MetricFamily.COUNTER)
        return self._series[key][1]

    def histogram(self, name: str, buckets: Sequence[float]) -> Any:
        kind = pb_utils.MetricFamily.HISTOGRAM
        self._series[SeriesKey(name)] = _create(
            SeriesKey(name), self._help, self._labels, kind, buckets=list(buckets)
        )
        return self._series[SeriesKey(name)][1]


class GaugeSeries:
    def __init__(
        self, labels: Mapping[str, str], help_lines: Mapping[str, str], lease: InstanceLease
    ) -> None:
        self._labels, self._help, self._lease = labels, help_lines, lease
        self._series: dict[SeriesKey, tuple[Any, Any]] = {}
        self._values: dict[SeriesKey, float] = {}

    def update(self, values: Mapping[SeriesKey, float]) -> None:
        """Make the page hold these series and no others, as long as this is the model's newest copy."""
        if self._lease.is_superseded():
            return self.close()
        if not self._lease.try_lock_gauges():
            return
        if self._series.keys() != values.keys():
            self._replace_series(set(values))
        for key, value in values.items():
            if self._values.get(key) != value:
                self._series[key][1].set(value)
                self._values[key] = value

    def close(self) -> None:
        self._series.clear()
        self._values.clear()
        self._lease.note_gauges(())
        self._lease.unlock_gauges()

    def _replace_series(self, keys: set[SeriesKey]) -> None:
        # To delete a series that a dead stub has left, this stub must first create it too.
        held = keys | {SeriesKey(*key) for key in self._lease.noted_gauges() if key[0] in self._help}
        self._lease.note_gauges(held)
        for key in held - self._series.keys():
            self._series[key] = _create(key, self._help, self._labels, pb_utils.MetricFamily.GAUGE)
        for key in self._series.keys() - keys:
            del self._series[key]
            self._values.pop(key, None)
        self._lease.note_gauges(keys)


def _create(
    key: SeriesKey, help_lines: Mapping[str, str], labels: Mapping[str, str], kind: Any, **options: Any
) -> tuple[Any, Any]:
    # A family object for each series, since a series is deleted only with the object that made it.
    family = pb_utils.MetricFamily(name=key.name, description=help_lines[key.name], kind=kind)
    return family, family.Metric(labels={**labels, **dict(key.labels)}, **options)
