"""Looks up rows of a matrix in any layout."""

from bulkhead_kernels.cpu.native.flow import loop, spans, when
from bulkhead_kernels.cpu.native.launch import Launch
from bulkhead_kernels.cpu.native.memory import Pointer
from bulkhead_kernels.cpu.native.values import Value, select, target
from bulkhead_kernels.cpu.panels import Panels
from bulkhead_kernels.operands import Encoding


def embed(
    launch: Launch,
    out: Pointer,
    ids: Pointer,
    first: Value,
    scale: Value,
    *given: Pointer | Value,
    layout: type[Panels],
    encoding: Encoding,
    add: bool,
) -> None:
    table, lanes = layout.of(encoding, given), target().lanes
    for token in launch.rows(table.inputs * 8):
        output, row = ids[token] - first, out.row(token)
        held = (output >= 0) & (output < table.outputs)
        with when(held):
            panel, lane, upper = output // (2 * lanes), output % lanes, (output & lanes) > 0
            for group, inputs in table.groups():
                zeros, scales = table.group_zeros(panel, group), table.group_scales(panel, group)
                factor = select(upper, scales[1], scales[0])[lane] if scales else 1.0
                for index in loop(*inputs):
                    low, high = table.weights(table.start(panel), index, zeros)
                    item = select(upper, high, low)[lane] * factor * scale
                    row[index] = row[index] + item if add else item
        if not add:
            with when(~held):
                for span in spans(table.inputs):
                    row.store(span, 0.0)
