"""Tiled matmul for matrices so small that a library's setup costs more than the arithmetic.

Numba does not keep a tile of accumulators in vector registers, so the microkernel is written in LLVM IR.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray

from ray_persona.models.kernels import device_function

LANES = 16
_TILE_ROWS = 8
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_BROADCAST_MASK = ir.Constant(ir.VectorType(ir.IntType(32), LANES), [0] * LANES)
_LEFT, _RIGHT, _OUT = range(3)


@device_function
def multiply_small_matrices(left: ndarray, right: ndarray, out: ndarray) -> None:
    """Write `left @ right` to `out`. Rows of `right` and `out` are contiguous multiples of `LANES` values."""
    for row in range(0, len(left), _TILE_ROWS):
        for column in range(0, out.shape[1], LANES):
            _multiply_tile(left[row:], right[:, column:], out[row:, column:])


@intrinsic
def _multiply_tile(typing_context: Any, left: Any, right: Any, out: Any) -> Any:
    """Write the first `_TILE_ROWS` x `LANES` tile. If `left` has fewer rows, recompute its last row."""

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        array_types = signature.args
        arrays = [
            context.make_array(array_type)(context, builder, argument)
            for array_type, argument in zip(array_types, arguments, strict=True)
        ]

        def get_pointer(operand: int, *indices: ir.Value) -> ir.Value:
            pointer = cgutils.get_item_pointer(
                context, builder, array_types[operand], arrays[operand], indices
            )
            return pointer if operand == _LEFT else builder.bitcast(pointer, _VECTOR.as_pointer())

        row_count, inner_size = cgutils.unpack_tuple(builder, arrays[_LEFT].shape)
        index_type = row_count.type
        zero, last_row = index_type(0), builder.sub(row_count, index_type(1))
        rows = [index_type(row) for row in range(_TILE_ROWS)]
        rows = [builder.select(builder.icmp_signed("<", row, last_row), row, last_row) for row in rows]
        accumulators = [cgutils.alloca_once_value(builder, _VECTOR([0.0] * LANES)) for _ in rows]
        with cgutils.for_range(builder, inner_size) as loop:
            right_vector = builder.load(get_pointer(_RIGHT, loop.index, zero), align=4)
            for row, accumulator in zip(rows, accumulators, strict=True):
                left_value = builder.load(get_pointer(_LEFT, row, loop.index))
                left_vector = builder.insert_element(_VECTOR(None), left_value, zero)
                left_vector = builder.shuffle_vector(left_vector, left_vector, _BROADCAST_MASK)
                product = builder.fmul(left_vector, right_vector, flags=["contract"])
                builder.store(
                    builder.fadd(builder.load(accumulator), product, flags=["contract"]), accumulator
                )
            loop_body = builder.block
        _disable_unrolling(loop_body.terminator, builder.module)
        for row, accumulator in zip(rows, accumulators, strict=True):
            builder.store(builder.load(accumulator), get_pointer(_OUT, row, zero), align=4)

    return types.void(left, right, out), generate_code


def _disable_unrolling(back_edge: ir.Instruction, module: ir.Module) -> None:
    """Keep the loop rolled: unrolled, it needs more addresses than the processor has registers."""
    loop_id = module.add_metadata([module.get_unique_name("loop")])
    # LLVM requires loop metadata to have itself as its first operand.
    loop_id.operands = (loop_id, module.add_metadata(["llvm.loop.unroll.disable"]))
    back_edge.set_metadata("llvm.loop", loop_id)
