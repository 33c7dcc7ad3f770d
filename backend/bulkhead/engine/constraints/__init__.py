"""Which tokens a sample may take next: structured output and bad words."""

from bulkhead.engine.constraints.constraint import Constraint

__all__ = ["Constraint"]
