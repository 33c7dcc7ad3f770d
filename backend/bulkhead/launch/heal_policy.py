"""Decides whether `serve` may try to heal something again, and how long it waits first."""

WINDOW_S = 600
_STABLE_S = 30.0
"""What has served this long counts as healed, so its next fault is again tried at once."""
_MAX_BACKOFF_S = 60.0


class HealPolicy:
    """One budget, with a backoff for each target."""

    def __init__(self, max_tries: int, backoff_s: float) -> None:
        self.max_tries, self._backoff_s = max_tries, backoff_s
        self._times: list[float] = []
        self._tries_in_a_row: dict[str, int] = {}

    def schedule(self, now: float, target: str, uptime_s: float) -> float | None:
        """When to try, or None if the budget is spent. `uptime_s` is 0 after a try that failed."""
        self._times = [then for then in self._times if now - then < WINDOW_S]
        earlier = 0 if uptime_s >= _STABLE_S else self._tries_in_a_row.get(target, 0)
        # Tries that are slow to fail would never fill the window.
        if max(len(self._times), earlier) >= self.max_tries:
            return None
        self._times.append(now)
        self._tries_in_a_row[target] = earlier + 1
        if not earlier:
            return now
        return now + min(self._backoff_s * 2.0 ** min(earlier - 1, 32), max(_MAX_BACKOFF_S, self._backoff_s))
