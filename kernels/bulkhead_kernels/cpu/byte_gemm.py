"""Products of int8 and int4 matrices in 8-bit integers: `quads.py` times `byte_rows.py`.

A run's sum is exact, and the runs are scaled and added in order. So an output depends on neither the other
rows nor the threads.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from bulkhead_kernels.cpu.byte_rows import offset_of, record_bytes, unit_of
from bulkhead_kernels.cpu.native.byte_products import add_products, widened
from bulkhead_kernels.cpu.native.flow import loop
from bulkhead_kernels.cpu.native.launch import Launch
from bulkhead_kernels.cpu.native.memory import Pointer, barrier, local
from bulkhead_kernels.cpu.native.values import F32, I32, Value, ceil_div, fma, minimum, target, value, vector
from bulkhead_kernels.cpu.quads import Quads
from bulkhead_kernels.cpu.tiling import TILE_ROWS, fetcher, finish, strip_task, tiles_of
from bulkhead_kernels.operands import Encoding


def multiply(
    launch: Launch,
    out: Pointer,
    x: Pointer,
    bands: Pointer,
    bias: Pointer,
    *given: Pointer | Value,
    encoding: Encoding,
    run: int,
    grouped: bool,
) -> None:
    matrix, width = Quads.of(encoding, given), 2 * target().lanes
    product, panels = _Product(matrix, run, grouped), ceil_div(matrix.outputs, width)
    member, top, rows, strip = strip_task(
        launch, out, bands, bias, matrix, lambda sums, some: product.tile(sums, [x], some)
    )
    sums = local(TILE_ROWS, width)
    for within in loop(2 * strip, minimum(2 * strip + 2, panels)):
        panel = member * matrix.strips * 2 + within
        for row, count in tiles_of(rows):
            fetch = fetcher(matrix.start(panel).cast("int8"), matrix.panel_bytes, row, rows)
            product.tile(sums, [x.row(top + row + n) for n in range(count)], [panel], fetch)
            for at in loop(0, count):
                finish(out.row(top + row + at), sums.row(at), within * width, width, matrix, bias.row(member))


@dataclass(frozen=True)
class _Product:
    matrix: Quads
    run: int
    grouped: bool
    """Whether an output's scale changes along its inputs."""

    def tile(
        self, sums: Pointer, rows: list[Pointer], panels: list[Value], fetch: Callable[[], None] | None = None
    ) -> None:
        """These rounded rows' outputs in these panels, side by side."""
        matrix, scales_runs = self.matrix, self.grouped or self.matrix.encoding == "int4"
        if target().registers < 32:
            # LLVM would keep these in registers too, and spill the totals for them.
            sums = sums.pinned()
        places = [
            [sums.row(row) + n * target().lanes for n in range(2 * len(panels))] for row in range(len(rows))
        ]
        for place in itertools.chain(*places):
            place.store(0, 0.0)
        rows, starts = [row.pinned() for row in rows], [matrix.start(panel).pinned() for panel in panels]
        for group, inputs in matrix.groups() if self.grouped else [(value(0), (0, matrix.inputs))]:
            for first in loop(*inputs, self.run):
                records = [
                    row + (first >> self.run.bit_length() - 1) * record_bytes(self.run) for row in rows
                ]
                totals = self._totals(records, [start + first * matrix.step_bytes for start in starts], fetch)
                zeros = [zero for panel in panels for zero in matrix.group_zeros(panel, group)]
                scales = self._scales(panels, group) if scales_runs else []
                for row in zip(places, totals, records, strict=True):
                    self._add_run(*row, scales, zeros)
        if not scales_runs:
            for own in places:
                for place, scale in zip(own, self._scales(panels, value(0)), strict=True):
                    place.store(0, place.load() * scale)

    def _scales(self, panels: list[Value], group: Value) -> list[Value]:
        return [scale for panel in panels for scale in self.matrix.group_scales(panel, group)]

    def _totals(
        self, records: list[Pointer], starts: list[Pointer], fetch: Callable[[], None] | None
    ) -> list[list[Value]]:
        """One run's sums, for each row and each vector of each panel."""
        is_int8 = self.matrix.encoding == "int8"
        totals = [[vector(value(0, I32))] * 2 * len(starts) for _ in records]
        for quad in range(self.run // 4):
            if fetch and quad % (2 if is_int8 else 4) == 0:
                fetch()
            for at, start in enumerate(starts):
                held = [self.matrix.quad(start, quad, half) for half in range(2)]
                for row, record in zip(totals, records, strict=True):
                    repeated = record.repeated_word(4 * quad)
                    if is_int8 and not quad:
                        row[2 * at] = row[2 * at + 1] = offset_of(record, self.run).repeated_word()
                    for n, weights in enumerate(held, 2 * at):
                        row[n] = add_products(row[n], weights, repeated).settled()
                    barrier()
        return totals

    def _add_run(
        self,
        places: list[Pointer],
        totals: list[Value],
        record: Pointer,
        scales: list[Value],
        zeros: list[Value],
    ) -> None:
        unit, offset = unit_of(record, self.run)[0], offset_of(record, self.run)[0]
        for n, (place, total) in enumerate(zip(places, totals, strict=True)):
            term, factor = widened(total).to(F32), unit
            if scales:
                term, factor = fma(zeros[n], offset, term * unit) if zeros else term * unit, scales[n]
            place.store(0, fma(term, factor, place.load()))
        barrier()
