"""Kernel calls at the sizes of real models. Each takes a kernel set and a batch's tokens per sequence.

A module's `WORK` is compiled for sm_80, sm_90 and sm_100, unless its `CAPABILITIES` names other chips for
an entry. Those must include sm_90, whose machine code is scanned for races.
"""

from tests.kernels.cuda.workloads import attention, encoder, experts, latent, linear, others, recurrent

WORK = {}
CAPABILITIES = {"attention-256-capped": (80, 89, 90, 100)}
for module in (attention, encoder, experts, latent, linear, others, recurrent):
    WORK |= module.WORK
    CAPABILITIES |= getattr(module, "CAPABILITIES", {})
