/* What the two passes of attention share: tiles of queries and of keys in shared memory, and their products.
 *
 * A tile's queries are [token][head of the group], so the heads of a group load their keys once. Warps are laid out two
 * across and one for every FRAGMENT queries down. SIZE is the head size, rounded up. */
#pragma once

#include "kernels/cuda/kernel.cuh"

constexpr int KEYS = KV_PAGE;
constexpr int SCORE_PITCH = KEYS + 4, WEIGHT_PITCH = KEYS + 8;
constexpr int ROW_TEAM = 4; /* threads for each query */

template <int SIZE> struct tiling {
    static constexpr int QUERIES = SIZE <= 128 ? 64 : 32, THREADS = ROW_TEAM * QUERIES, PITCH = SIZE + 8;
    static constexpr int HALF = SIZE / FRAGMENT / 2; /* fragments across a warp's half of a head */
};

/* A segment as the kernels see it. */
struct site {
    int first_row, rows, position, parent;
    int first_page;                 /* in the list of all, or -1 */
    int first_tile, first_key_tile; /* of those of all segments */
    int last_descendant;
};

struct scene {
    struct attention op; /* whose segments and cache are the host's */
    const site *sites;
    const int *pages;
    bf16 *cache;        /* this layer's part of page 0: [keys or values][head][KV_PAGE][size] */
    size_t page_stride; /* items */
    int tiles, key_tiles;
    float scale;
};

scene scene_make(struct device *device, const struct attention *op);
void attention_backward(struct device *device, const struct attention *op, const float *dout, float *dq, float *dk,
                        float *dv);

/* Calls a template with the smallest SIZE that holds the head. */
#define WITH_SIZE(size, function, ...) \
    ((size) <= 64 ? function<64> : (size) <= 128 ? function<128> : function<LARGEST_HEAD>)(__VA_ARGS__)

/* The last one whose `first` is at most `index`. */
INLINE int find_site(const scene &s, int site::*first, int index)
{
    int low = 0;
    for (int high = s.op.segment_count - 1; low < high;) {
        int middle = (low + high + 1) / 2;
        if (s.sites[middle].*first <= index)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

INLINE bf16 *in_cache(const scene &s, const site &segment, int position, int head, bool value)
{
    size_t page = s.pages[segment.first_page + position / KV_PAGE];
    return s.cache + page * s.page_stride +
           (((size_t)value * s.op.heads.keys + head) * KV_PAGE + position % KV_PAGE) * s.op.heads.size;
}

struct query {
    bool exists;
    int position;
    size_t index; /* in [rows][heads] */
};

INLINE query query_at(const scene &s, const site &segment, int key_head, int place)
{
    const struct head_shape &heads = s.op.heads;
    int token = place / heads.group, head = key_head * heads.group + place % heads.group - heads.group_offset;
    return {token < segment.rows && head >= 0 && head < heads.queries, segment.position + token,
            (size_t)(segment.first_row + token) * heads.queries + head};
}

/* One past the last position that a tile of queries sees. */
INLINE int horizon_of(const scene &s, const site &segment, int first_place, int queries)
{
    return segment.position + MIN(CEIL_DIV(first_place + queries, s.op.heads.group), segment.rows);
}

/* By one warp. It is all zeros without a source. */
template <int SIZE, class Item> INLINE void load_row(bf16 *to, const Item *from, int size)
{
    UNROLLED
    for (int i = 0; i < SIZE; i += WARP) {
        int k = i + threadIdx.x % WARP;
        to[k] = from && k < size ? bf16(from[k]) : bf16(0.0F);
    }
}

template <int SIZE>
INLINE void load_queries(bf16 (*tile)[SIZE + 8], const scene &s, const float *source, const site &segment, int key_head,
                         int first_place)
{
    for (int row = threadIdx.x / WARP; row < tiling<SIZE>::QUERIES; row += tiling<SIZE>::THREADS / WARP) {
        query q = query_at(s, segment, key_head, first_place + row);
        load_row<SIZE>(tile[row], q.exists ? source + q.index * s.op.heads.size : NULL, s.op.heads.size);
    }
}

/* The positions from `first`, as zeros from `end` on. */
template <int SIZE>
INLINE void load_keys(bf16 (*keys)[SIZE + 8], bf16 (*values)[SIZE + 8], const scene &s, const site &segment, int head,
                      int first, int end)
{
    int size = s.op.heads.size;
    for (int row = threadIdx.x / WARP; row < KEYS; row += tiling<SIZE>::THREADS / WARP) {
        int position = first + row;
        if (position < end && segment.first_page >= 0) {
            load_row<SIZE>(keys[row], in_cache(s, segment, position, head, false), size);
            load_row<SIZE>(values[row], in_cache(s, segment, position, head, true), size);
            continue;
        }
        int first_row = segment.first_row, start = segment.position;
        for (int holder = segment.parent; position < MIN(start, end); holder = s.sites[holder].parent) {
            first_row = s.sites[holder].first_row;
            start = s.sites[holder].position;
        }
        size_t index = ((size_t)(first_row + position - start) * s.op.heads.keys + head) * size;
        load_row<SIZE>(keys[row], position < end ? s.op.k + index : NULL, size);
        load_row<SIZE>(values[row], position < end ? s.op.v + index : NULL, size);
    }
}

INLINE int warp_top()
{
    return threadIdx.x / WARP / 2 * FRAGMENT;
}

INLINE int warp_side()
{
    return threadIdx.x / WARP % 2;
}

/* scores = queries keys' */
template <int SIZE>
INLINE void meet(const bf16 (*queries)[SIZE + 8], const bf16 (*keys)[SIZE + 8], float (*scores)[SCORE_PITCH])
{
    sum_fragment sums;
    wmma::fill_fragment(sums, 0.0F);
#pragma unroll 4
    for (int k = 0; k < SIZE; k += FRAGMENT) {
        left_fragment<wmma::row_major> a;
        right_fragment<wmma::col_major> b;
        wmma::load_matrix_sync(a, &queries[warp_top()][k], SIZE + 8);
        wmma::load_matrix_sync(b, &keys[warp_side() * FRAGMENT][k], SIZE + 8);
        wmma::mma_sync(sums, a, b, sums);
    }
    wmma::store_matrix_sync(&scores[warp_top()][warp_side() * FRAGMENT], sums, SCORE_PITCH, wmma::mem_row_major);
}

/* sums += a rows, for COUNT fragments of the rows' columns from `left`. */
template <int SIZE, int COUNT, class Left>
INLINE void add_rows(sum_fragment (&sums)[COUNT], const Left &a, const bf16 (*rows)[SIZE + 8], int left)
{
    UNROLLED
    for (int i = 0; i < COUNT; i++) {
        right_fragment<wmma::row_major> b;
        wmma::load_matrix_sync(b, &rows[0][left + i * FRAGMENT], SIZE + 8);
        wmma::mma_sync(sums[i], a, b, sums[i]);
    }
}

/* sums += weights rows, for the warp's queries and its half of the head. */
template <int SIZE>
INLINE void mix(sum_fragment (&sums)[tiling<SIZE>::HALF], const bf16 (*weights)[WEIGHT_PITCH],
                const bf16 (*rows)[SIZE + 8])
{
    UNROLLED
    for (int k = 0; k < KEYS; k += FRAGMENT) {
        left_fragment<wmma::row_major> a;
        wmma::load_matrix_sync(a, &weights[warp_top()][k], WEIGHT_PITCH);
        add_rows<SIZE>(sums, a, rows + k, warp_side() * SIZE / 2);
    }
}

template <int COUNT> INLINE void clear(sum_fragment (&sums)[COUNT])
{
    UNROLLED
    for (int i = 0; i < COUNT; i++)
        wmma::fill_fragment(sums[i], 0.0F);
}

/* Fragments do not say which element is which, so they pass through the warp's own square of the scores. Two lanes take
 * each row, and give where it goes: NULL for nowhere. */
template <int COUNT>
INLINE void write_out(const sum_fragment (&sums)[COUNT], float (*scores)[SCORE_PITCH], float *row, int left, int size,
                      float factor)
{
    int lane = threadIdx.x % WARP;
    UNROLLED
    for (int i = 0; i < COUNT; i++, left += FRAGMENT) {
        wmma::store_matrix_sync(&scores[warp_top()][warp_side() * FRAGMENT], sums[i], SCORE_PITCH, wmma::mem_row_major);
        __syncwarp();
        for (int k = lane % 2; row && k < MIN(FRAGMENT, size - left); k += 2)
            row[left + k] = factor * scores[warp_top() + lane / 2][warp_side() * FRAGMENT + k];
        __syncwarp();
    }
}
