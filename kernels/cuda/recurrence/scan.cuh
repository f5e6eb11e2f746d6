/* What the forward and backward kernels of a scan share.
 *
 * The kernels use q and k unscaled, and fold the scales into other terms. With n the key size and b = beta / n,
 * the delta rule is
 *
 *     delta = v - decay S'k     S = decay S + b k delta'     out = S'q / sqrt(n)
 *
 * Mamba-2 has the same update with v as the delta and the step as b. So one set of kernels serves both rules, and is
 * compiled for each.
 *
 * A scan through the batch's prefix trees takes two launches. In one, a block takes all the inner ranges of a tree in
 * order. In the other, the leaves run in parallel: they hold most of the rows, such as all the samples that follow a
 * prompt. */
#pragma once

#include "kernels/cuda/recurrence/recurrence.cuh"

/* The op's a and b, for one head of one row. */
struct gate_inputs {
    float a, b;
};

template <scan_rule RULE> INLINE gate_inputs load_gate_inputs(const struct scan &op, int row, int head)
{
    return {tensor_floats(op.a, row)[head], RULE == SCAN_DELTA ? tensor_floats(op.b, row)[head] : 0};
}

struct row_gates {
    float log2_decay, b;
};

template <scan_rule RULE> INLINE row_gates gates_of(const struct scan &op, int head, gate_inputs inputs)
{
    float step = RULE == SCAN_DELTA ? softplus(inputs.a + op.biases[head]) : mamba_step(&op, head, inputs.a);
    return {-LOG2_E * expf(op.rates[head]) * step,
            RULE == SCAN_DELTA ? __fdividef(sigmoid(inputs.b), (float)op.shape.heads.size) : step};
}

/* A head's output is scale * S'q + skip * v. */
struct output_factors {
    float scale, skip;
};

template <scan_rule RULE> INLINE output_factors output_factors_of(const struct scan &op, int head)
{
    if constexpr (RULE == SCAN_DELTA)
        return {rsqrtf((float)op.shape.heads.size), 0};
    else
        return {1, op.skips[head]};
}

/* Returns the columns of q or k, or of a gradient of theirs, that a value head uses. */
INLINE struct tensor key_columns(const struct scan &op, struct tensor tensor, int head)
{
    const struct head_shape &heads = op.shape.heads;
    tensor.data = (bf16 *)tensor.data + (head + heads.group_offset) / heads.group * heads.size;
    tensor.width = heads.size;
    return tensor;
}

/* Returns a value head's columns, from its column `first` on, in a tensor of the shape of v. */
INLINE struct tensor value_columns(const struct scan &op, struct tensor tensor, int head, int first)
{
    tensor.data = (bf16 *)tensor.data + head * op.shape.value_size + first;
    tensor.width = op.shape.value_size - first;
    return tensor;
}

/* The whole block starts to copy rows of a tensor into a tile in shared memory, padded with zeros past the last row and
 * column. The type Tile must have ROWS, WIDTH and at(row, column). */
template <int THREADS, class Tile> INLINE void fill_tile_async(Tile &tile, struct tensor from, int first_row, int rows)
{
    constexpr int ROW_VECTORS = Tile::WIDTH / VEC, ROWS_PER_COPY = THREADS / ROW_VECTORS;
    static_assert(Tile::ROWS % ROWS_PER_COPY == 0);
    int lane_row = (int)threadIdx.x / ROW_VECTORS, column = (int)threadIdx.x % ROW_VECTORS * VEC;
    int remaining = MIN(MAX(from.width - column, 0), VEC);
    const bf16 *first = bf16_row(from, first_row) + (remaining > 0 ? column : 0);
    if (is_aligned(first) && from.stride % VEC == 0) {
        UNROLLED
        for (int i = 0; i < Tile::ROWS / ROWS_PER_COPY; i++) {
            int row = lane_row + i * ROWS_PER_COPY;
            cp_async(tile.at(row, column), row < rows ? first + row * from.stride : first,
                     row < rows ? remaining * (int)sizeof(bf16) : 0);
        }
        return;
    }
    ROLLED
    for (int row = lane_row; row < Tile::ROWS; row += ROWS_PER_COPY)
        *(uint4 *)tile.at(row, column) = load_packed(first + row * from.stride, row < rows ? remaining : 0);
}

/* In global memory a head's state is [key size / 4][value size][4], with both sizes padded, and so is the gradient that
 * is carried to a cut. */
struct state_layout {
    int keys, columns;

    INLINE explicit state_layout(struct scan_shape shape)
        : keys(ROUND_UP(shape.heads.size, 16)), columns(ROUND_UP(shape.value_size, 16))
    {
    }

    /* Returns the index of the float4 that holds an element. */
    INLINE int float4_index(int head, int key, int column) const
    {
        return (head * keys + key) / 4 * columns + column;
    }
};

/* The size of one of a scan's two launches. */
struct scan_phase {
    size_t tasks;                  /* trees in the inner launch, and ranges in the leaves' launch */
    size_t rows, chunks, branches; /* summed over the launch's ranges */
    size_t states;                 /* those of inner ranges that a forward scan reads or writes, and of incoming cuts */
    size_t outgoing_cuts;
};

static inline scan_phase phase_of(const struct scan &op, bool inner)
{
    const struct recurrence &r = op.recurrence;
    if (inner)
        return {r.slot_count > 0 ? (size_t)r.tree_count : 0,
                (size_t)r.inner_rows,
                (size_t)r.inner_chunks,
                (size_t)r.inner_branches,
                (size_t)(r.slot_count + r.inner_branches),
                (size_t)r.inner_cuts.outgoing};
    return {(size_t)r.range_count,
            (size_t)(op.v.rows - r.inner_rows),
            (size_t)(r.chunk_count - r.inner_chunks),
            (size_t)(r.branch_count - r.inner_branches),
            (size_t)(r.slot_count + r.cuts.incoming - r.inner_cuts.incoming),
            (size_t)(r.cuts.outgoing - r.inner_cuts.outgoing)};
}

/* Calls body(range) for each nonempty range of a task: the inner ranges of tree `task`, or range `task` if it is a
 * leaf. */
template <bool REVERSED, class Body>
INLINE void for_each_range(const struct recurrence &recurrence, bool inner, int task, Body body)
{
    int first = inner ? recurrence.tree_starts[task] : task,
        count = inner ? recurrence.tree_starts[task + 1] - first : 1;
    ROLLED
    for (int i = 0; i < count; i++) {
        const struct scan_range range = recurrence.ranges[first + (REVERSED ? count - 1 - i : i)];
        if ((range.slot >= 0) == inner && range.rows > 0)
            body(range);
    }
}

/* The next two functions return the size of a row of q, and of a row of v. */

static inline size_t key_row_bytes(const struct scan &op)
{
    return (size_t)op.q.width * sizeof(bf16);
}

static inline size_t value_row_bytes(const struct scan &op)
{
    return (size_t)op.v.width * sizeof(bf16);
}

/* Returns the bytes of the gates' inputs in that many rows, and of the op's numbers for each head. */
static inline size_t gate_bytes(const struct scan &op, size_t rows)
{
    return (op.rule == SCAN_DELTA ? 2 * rows + 2 : rows + 3) * (size_t)op.shape.heads.queries * sizeof(float);
}
