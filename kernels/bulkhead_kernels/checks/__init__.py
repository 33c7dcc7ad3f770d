"""Cases that compare any kernel set, on any device, with the reference."""

from bulkhead_kernels.checks.cases import CASES, check
from bulkhead_kernels.checks.trial import Mismatch

__all__ = ["CASES", "Mismatch", "check"]
