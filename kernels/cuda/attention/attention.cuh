/* The parameters of attention's kernels, and the index arithmetic by which a block finds its queries and keys in a
 * batch of variable-length segments. */
#pragma once

#include "kernels/cuda/attention/workspace.h"
#include "kernels/cuda/kernel.cuh"

/* The stand-in instruments every memory access, and would take minutes to compile these kernels unrolled. */
#ifndef __CUDACC__
#undef UNROLLED
#define UNROLLED
#endif

constexpr int ATTENTION_THREADS = 4 * WARP;
constexpr int BLOCK_M = 4 * WARP_ROWS; /* queries per block */

constexpr int NO_WINDOW = 1 << 30; /* a window that is longer than any sequence */

/* The argument of every attention kernel. It holds copies of the host structures that `op` points to. */
struct attention_params {
    struct attention op;
    struct batch_description batch;
    struct key_rows keys;    /* see attention_key_rows */
    int group;               /* the most query heads that share one key head in this shard */
    int window;              /* the op's, or NO_WINDOW */
    float scale, scale_log2; /* the softmax scale, and that scale times log2(e) */
    bool aligned;            /* every head that is read starts on a multiple of 16 bytes */
};

static inline bool has_aligned_rows(struct tensor tensor)
{
    return (uintptr_t)tensor.data % 16 == 0 && tensor.stride % VEC == 0;
}

static inline attention_params params_of(const struct attention *op)
{
    float scale = attention_scale(op);
    struct key_rows keys = attention_key_rows(op);
    bool aligned =
        op->heads.size % VEC == 0 && has_aligned_rows(op->q) && has_aligned_rows(keys.k) && has_aligned_rows(keys.v);
    int group = MIN(op->heads.group, op->heads.queries), window = op->window > 0 ? op->window : NO_WINDOW;
    return {*op, *op->batch, keys, group, window, scale, scale * LOG2_E, aligned};
}

/* Returns whether the keys of an unpaged batch include its own rows, and not only some of a row chunk's context. */
static inline HOST_DEVICE bool has_own_keys(const attention_params &p)
{
    return p.keys.first_row + p.keys.k.rows > 0;
}

/* Returns the most positions of a row chunk's context that the keys hold. */
static inline HOST_DEVICE int max_context_keys(const attention_params &p)
{
    return MIN(p.batch.context, MIN(-p.keys.first_row, p.keys.k.rows));
}

/* Estimates how many keys of each head an unpaged batch reads. */
static inline size_t attended_keys(const attention_params &p)
{
    return (size_t)MIN(max_context_keys(p), p.window - 1) + (has_own_keys(p) ? p.batch.rows : 0);
}

/* Fills in the operations that heads.cu implements. */
void heads_install(struct device *device);
void attention_bidirectional(struct device *device, const struct attention *op);
void attention_backward(struct device *device, const struct attention *op, struct tensor dout, struct tensor dqkv);

/* Returns the smallest HEAD_SIZE that the kernels are compiled for and that holds a head of this size. */
static inline int padded_head_size(int size)
{
    return size <= 32 ? 32 : size <= 64 ? 64 : size <= 128 ? 128 : GPU_MAX_HEAD_SIZE;
}

/* Selects the instantiation of a function template for a head size. */
#define DISPATCH_HEAD_SIZE(size, function)           \
    (padded_head_size(size) == 32    ? function<32>  \
     : padded_head_size(size) == 64  ? function<64>  \
     : padded_head_size(size) == 128 ? function<128> \
                                     : function<GPU_MAX_HEAD_SIZE>)

/* Uses Taylor series in double precision, because the library's functions would use local memory for large angles. */
INLINE void cosine_and_sine(double angle, float &cosine, float &sine)
{
    double x = fma(rint(angle * (0.5 * M_1_PI)), -2 * M_PI, angle), even = 1, odd = 1;
    UNROLLED
    for (int n = 22; n > 0; n -= 2) {
        even = fma(x * x * (-1.0 / (n * (n - 1))), even, 1.0);
        odd = fma(x * x * (-1.0 / (n * (n + 1))), odd, 1.0);
    }
    cosine = (float)even, sine = (float)(x * odd);
}

INLINE bf16 *head_at(const attention_params &p, struct tensor tensor, int row, int head)
{
    return bf16_row(tensor, row) + head * p.op.heads.size;
}

/* Returns a query head in a row of qkv or of its gradient. The head's gate, if there is one, follows the head. */
INLINE bf16 *query_at(const attention_params &p, struct tensor qkv, int row, int head)
{
    return bf16_row(qkv, row) + head * attention_query_pitch(&p.op);
}

/* Returns the row stride, in elements, of a plane of the KV cache, which has a row for each position of its page. */
INLINE int plane_row_size(const attention_params &p)
{
    return (p.op.heads.size + 15) & ~15;
}

INLINE bf16 *plane_at(const attention_params &p, void *page, bool values, int head)
{
    return (bf16 *)((char *)page + attention_plane_offset(&p.op, values, head));
}

/* How segments are cut into tiles of `size` items (queries or keys), given `per_row` items in each row. The grid has a
 * slot for each tile, and some spare slots. Segment i owns the slots from first_row * per_row / size + i on, which are
 * enough for its tiles, so a block finds its tile by a binary search and needs no table. */
struct tile_layout {
    int per_row, size;
};

/* Returns whether every segment fits in one tile, as in decoding. Slot i is then segment i. */
static inline HOST_DEVICE bool tiles_are_segments(const struct batch_description &batch, tile_layout layout)
{
    return (size_t)batch.max_segment_rows * layout.per_row <= (size_t)layout.size;
}

static inline HOST_DEVICE int tile_slots(const struct batch_description &batch, tile_layout layout)
{
    return batch.segment_count +
           (tiles_are_segments(batch, layout) ? 0 : (int)((size_t)batch.rows * layout.per_row / layout.size));
}

struct tile_start {
    int segment;
    int first; /* index among the segment's items; past their end for a spare slot */
};

INLINE tile_start find_tile(const struct batch_description &batch, tile_layout layout, int slot)
{
    if (tiles_are_segments(batch, layout))
        return {slot, 0};
    int low = 0, low_slot = 0;
    for (int high = batch.segment_count - 1; low < high;) {
        int middle = (low + high + 1) / 2;
        int middle_slot = (int)((size_t)batch.segments[middle].first_row * layout.per_row / layout.size) + middle;
        if (middle_slot <= slot)
            low = middle, low_slot = middle_slot;
        else
            high = middle - 1;
    }
    return {low, (slot - low_slot) * layout.size};
}

/* The queries of a segment that share one key head. They are numbered [token][head], which packs a GQA group into one
 * tile, so that the tile's queries all read the same keys. */
struct query_list {
    int first_row, position;
    int first_head, heads;
    int count;
};

INLINE query_list queries_of(const attention_params &p, int segment, int key_head)
{
    const struct segment &s = p.batch.segments[segment];
    int first_head = heads_first_query(&p.op.heads, key_head);
    int heads = heads_first_query(&p.op.heads, key_head + 1) - first_head;
    return {s.first_row, s.position, first_head, heads, s.rows * heads};
}

struct query {
    bool exists;
    int row, head;
};

INLINE query query_in(const query_list &list, int index)
{
    int token = (int)((unsigned)index / (unsigned)list.heads);
    return {index < list.count, list.first_row + token, list.first_head + index - token * list.heads};
}

/* Returns how many positions the causal mask lets a query attend to. An index past the end counts as the last query. */
INLINE int visible_positions(const query_list &list, int index)
{
    return list.position + (int)((unsigned)MIN(index, list.count - 1) / (unsigned)list.heads) + 1;
}

/* Returns the first position in the sliding window of a query that has `visible` positions by the causal mask. */
INLINE int first_in_window(const attention_params &p, int visible)
{
    return MAX(visible - p.window, 0);
}

/* Returns the position of the first step that a query, or any later one, attends to. */
INLINE int first_step(const attention_params &p, const query_list &list, int index)
{
    return first_in_window(p, visible_positions(list, index)) & -BLOCK_N;
}

/* A range of the positions that an unpaged segment attends to, whose keys lie in consecutive rows of the batch. */
struct key_range {
    int end;
    int offset; /* position + offset is the row in the tensors of `attention_params.keys` */
};

/* Returns the key range that holds a position, in the segment itself or in one of its ancestors. */
INLINE key_range key_range_at(const attention_params &p, int segment, int position)
{
    const struct segment *holder = &p.batch.segments[segment];
    int end = INT32_MAX;
    for (; position < holder->position; holder = &p.batch.segments[holder->parent])
        end = MIN(end, holder->position);
    return {end, holder->first_row - holder->position - p.keys.first_row};
}
