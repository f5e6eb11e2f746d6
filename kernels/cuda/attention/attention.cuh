/* What attention's kernels know of their operation, and how a block finds its queries and keys in the batch. */
#pragma once

#include "kernels/cuda/kernel.cuh"

/* With every access instrumented, the stand-in's compiler would take minutes over these kernels unrolled. */
#ifndef __CUDACC__
#undef UNROLLED
#define UNROLLED
#endif

constexpr int ATTENTION_THREADS = 4 * WARP;
constexpr int WARP_ROWS = 16;             /* queries, or keys, that one warp works for */
constexpr int QUERY_TILE = 4 * WARP_ROWS; /* queries that one block works for */
constexpr int TILE = KV_PAGE;             /* keys, or queries, that a block streams past them in one step */

/* The argument of every kernel. It has copies of what the op points to on the host. */
struct attention_params {
    struct attention op;
    struct batch_description batch;
    struct tensor v;
    int group;               /* the most query heads that any key head has here */
    float scale, scale_log2; /* of the scores, for powers of e and of 2 */
    bool aligned;            /* every head that is read starts on a multiple of 16 bytes */
};

static inline bool has_aligned_rows(struct tensor tensor)
{
    return (uintptr_t)tensor.data % 16 == 0 && tensor.stride % CHUNK == 0;
}

static inline attention_params params_of(const struct attention *op)
{
    float scale = 1 / sqrtf((float)op->heads.size);
    bool aligned =
        op->heads.size % CHUNK == 0 && has_aligned_rows(op->qkv) && has_aligned_rows(op->q) && has_aligned_rows(op->k);
    return {*op,
            *op->batch,
            attention_values(op, op->qkv),
            MIN(op->heads.group, op->heads.queries),
            scale,
            scale * LOG2_E,
            aligned};
}

void heads_install(struct device *device);
size_t attention_backward_workspace(const struct head_shape *heads, int rows);
void attention_backward(struct device *device, const struct attention *op, struct tensor dout, struct tensor dqkv);

/* The smallest size that holds a head, of those that the kernels are compiled for. */
static inline int compiled_size(int size)
{
    return size <= 32 ? 32 : size <= 64 ? 64 : size <= 128 ? 128 : LARGEST_HEAD;
}

/* The instance of a function template for a head's size. */
#define FOR_SIZE(size, function)                  \
    (compiled_size(size) == 32    ? function<32>  \
     : compiled_size(size) == 64  ? function<64>  \
     : compiled_size(size) == 128 ? function<128> \
                                  : function<LARGEST_HEAD>)

INLINE bf16 *head_at(const attention_params &p, struct tensor tensor, int row, int head)
{
    return bf16_row(tensor, row) + head * p.op.heads.size;
}

/* One query head of a row of qkv or of its gradient. Its gate, if it has one, follows it. */
INLINE bf16 *query_at(const attention_params &p, struct tensor qkv, int row, int head)
{
    return bf16_row(qkv, row) + head * attention_query_pitch(&p.op);
}

/* A plane has a row of this many items for each position of its page. */
INLINE int plane_row_size(const attention_params &p)
{
    return (p.op.heads.size + 15) & ~15;
}

INLINE bf16 *plane_at(const attention_params &p, void *page, bool values, int head)
{
    return (bf16 *)((char *)page + attention_plane_offset(&p.op, values, head));
}

/* How the segments are cut into tiles of `size` items, when each row has `per_row` items. Segment i owns the slots from
 * first_row * per_row / size + i on, which is enough for its tiles, so a block finds its own by a search. */
struct tiling {
    int per_row, size;
};

static inline ON_DEVICE bool tiles_are_segments(const struct batch_description &batch, tiling cut)
{
    return (size_t)batch.max_segment_rows * cut.per_row <= (size_t)cut.size;
}

static inline ON_DEVICE int tile_slots(const struct batch_description &batch, tiling cut)
{
    return batch.segment_count +
           (tiles_are_segments(batch, cut) ? 0 : (int)((size_t)batch.rows * cut.per_row / cut.size));
}

struct tile_start {
    int segment;
    int first; /* of the segment's items; a spare slot starts past their end */
};

INLINE tile_start find_tile(const struct batch_description &batch, tiling cut, int slot)
{
    if (tiles_are_segments(batch, cut))
        return {slot, 0};
    int low = 0, low_slot = 0;
    for (int high = batch.segment_count - 1; low < high;) {
        int middle = (low + high + 1) / 2;
        int middle_slot = (int)((size_t)batch.segments[middle].first_row * cut.per_row / cut.size) + middle;
        if (middle_slot <= slot)
            low = middle, low_slot = middle_slot;
        else
            high = middle - 1;
    }
    return {low, (slot - low_slot) * cut.size};
}

/* A segment's queries that use one key head. They are numbered [token][head], so that a tile of them shares its keys.
 */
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

/* How many positions a query sees. One that does not exist sees as many as the last. */
INLINE int positions_seen(const query_list &list, int index)
{
    return list.position + (int)((unsigned)MIN(index, list.count - 1) / (unsigned)list.heads) + 1;
}

/* Some of the positions that a segment without pages sees, which lie in consecutive rows of the batch. */
struct position_run {
    int end;
    int offset; /* from a position to its row */
};

/* The run that holds a position, in the segment itself or in an ancestor. */
INLINE position_run run_at(const attention_params &p, int segment, int position)
{
    const struct segment *holder = &p.batch.segments[segment];
    int end = INT32_MAX;
    for (; position < holder->position; holder = &p.batch.segments[holder->parent])
        end = MIN(end, holder->position);
    return {end, holder->first_row - holder->position};
}
