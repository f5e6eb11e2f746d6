/* What the two passes of the delta rule share.
 *
 * They use q and k as they come, and put the scales elsewhere. With n the key size and b = beta / n,
 *
 *     delta = v - decay S'k     S = decay S + b k delta'     out = S'q / sqrt(n)
 *
 * A scan through a forest takes two launches. In one, a block takes all the inner ranges of a tree in order. In the
 * other, the leaves run side by side: they hold most rows, such as all the samples that follow a prompt. */
#pragma once

#include "kernels/cuda/recurrence/recurrence.cuh"

/* The bytes of workspace that the backward pass needs. */
size_t delta_backward_workspace(const struct delta_rule *op);

/* A row's gates, from a and b. */

INLINE float log2_decay_of(const struct delta_rule &op, int head, float a)
{
    float x = a + op.biases[head];
    return -LOG2_E * expf(op.rates[head]) * (x > 20 ? x : log1pf(expf(x)));
}

INLINE float scaled_beta_of(const struct delta_rule &op, float b)
{
    return __fdividef(sigmoid(b), (float)op.shape.heads.size);
}

INLINE float output_scale(const struct delta_rule &op)
{
    return rsqrtf((float)op.shape.heads.size);
}

/* The columns that a value head has in q or k. */
INLINE struct tensor key_columns(const struct delta_rule &op, struct tensor tensor, int head)
{
    const struct head_shape &heads = op.shape.heads;
    tensor.data = (bf16 *)tensor.data + (head + heads.group_offset) / heads.group * heads.size;
    tensor.width = heads.size;
    return tensor;
}

/* The columns that it has in a tensor like v, from `first` on. */
INLINE struct tensor value_columns(const struct delta_rule &op, struct tensor tensor, int head, int first)
{
    tensor.data = (bf16 *)tensor.data + head * op.shape.value_size + first;
    tensor.width = op.shape.value_size - first;
    return tensor;
}

/* Starts to fill a tile in shared memory with some rows of a tensor, and with zeros beyond those and beyond its width.
 * A tile has ROWS, WIDTH and at(row, column). */
template <int THREADS, class Tile> INLINE void fill_tile_async(Tile &tile, struct tensor from, int first_row, int rows)
{
    constexpr int ACROSS = Tile::WIDTH / CHUNK, STEP = THREADS / ACROSS;
    static_assert(Tile::ROWS % STEP == 0);
    int top = (int)threadIdx.x / ACROSS, column = (int)threadIdx.x % ACROSS * CHUNK;
    int left = MIN(MAX(from.width - column, 0), CHUNK);
    const bf16 *first = bf16_row(from, first_row) + (left > 0 ? column : 0);
    if (is_aligned(first) && from.stride % CHUNK == 0) {
        UNROLLED
        for (int i = 0; i < Tile::ROWS / STEP; i++) {
            int row = top + i * STEP;
            cp_async(tile.at(row, column), row < rows ? first + row * from.stride : first,
                     row < rows ? left * (int)sizeof(bf16) : 0);
        }
        return;
    }
    ROLLED
    for (int row = top; row < Tile::ROWS; row += STEP)
        *(uint4 *)tile.at(row, column) = load_bits(first + row * from.stride, row < rows ? left : 0);
}

/* One of the two launches of a scan. */
struct scan_phase {
    size_t tasks;                  /* trees, or ranges */
    size_t rows, chunks, branches; /* in its ranges together */
    size_t slots;                  /* states of inner ranges that it moves when it goes forward */
};

static inline scan_phase phase_of(const struct delta_rule &op, bool inner)
{
    const struct recurrence &r = op.recurrence;
    if (inner)
        return {r.slot_count > 0 ? (size_t)r.tree_count : 0, (size_t)r.inner_rows, (size_t)r.inner_chunks,
                (size_t)r.inner_branches, (size_t)(r.slot_count + r.inner_branches)};
    return {(size_t)r.range_count, (size_t)(op.v.rows - r.inner_rows), (size_t)(r.chunk_count - r.inner_chunks),
            (size_t)(r.range_count - r.tree_count - r.inner_branches), (size_t)r.slot_count};
}

/* Calls body(range) for each range of a task that has rows. */
template <bool REVERSED, class Body>
INLINE void for_ranges(const struct recurrence &recurrence, bool inner, int task, Body body)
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

/* Of one row of a tensor like q, and of one like v. */

static inline size_t key_row_bytes(const struct delta_rule &op)
{
    return (size_t)op.q.width * sizeof(bf16);
}

static inline size_t value_row_bytes(const struct delta_rule &op)
{
    return (size_t)op.v.width * sizeof(bf16);
}
