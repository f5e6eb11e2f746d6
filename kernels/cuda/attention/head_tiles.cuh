/* The building blocks of the attention kernels: loads of head tiles into shared memory, the pipeline for keys and
 * values, and a warp's GEMMs with those tiles. HEAD_SIZE is the head size after padding with zeros.
 *
 * A warp's accumulators are 16 rows in the layout of `mma`. With g = lane / 4 and t = lane % 4, acc[j][i] is in row g +
 * 8 * (i / 2) and column 8j + 2t + i % 2. A lane thus holds parts of two rows, and a quad (four consecutive lanes)
 * holds the whole of both. */
#pragma once

#include "kernels/cuda/attention/attention.cuh"

constexpr int QUAD = 4;
constexpr int LANES_PER_ROW = 8; /* lanes that copy one row together, 128 bytes at a time */
constexpr int ROWS_PER_COPY = ATTENTION_THREADS / LANES_PER_ROW;

/* A row of a tile in shared memory. Its padding puts eight consecutive rows in different banks. */
template <int HEAD_SIZE> using tile_row = bf16[HEAD_SIZE + VEC];

INLINE int warp_index()
{
    return (int)(threadIdx.x / WARP);
}

INLINE int lane_index()
{
    return (int)(threadIdx.x % WARP);
}

/* Returns the first or second of the two accumulator rows that this lane holds. */
INLINE int acc_row(int which)
{
    return lane_index() / QUAD + 8 * which;
}

/* Returns the column of this lane's acc[j][i]. */
INLINE int acc_column(int j, int i)
{
    return 8 * j + 2 * (int)(threadIdx.x % QUAD) + i % 2;
}

/* The whole block starts to copy arbitrary rows into a tile. source(row) returns a row's address, or NULL for zeros. */
template <int HEAD_SIZE, class Source>
INLINE void gather_async(tile_row<HEAD_SIZE> *tile, int rows, int size, Source source)
{
    ROLLED
    for (int row = (int)(threadIdx.x / LANES_PER_ROW); row < rows; row += ROWS_PER_COPY) {
        const bf16 *from = source(row);
        ROLLED
        for (int i = (int)(threadIdx.x % LANES_PER_ROW) * VEC; i < HEAD_SIZE; i += LANES_PER_ROW * VEC) {
            if (from && i < size)
                copy_vector_async(&tile[row][i], from + i, size - i);
            else
                *(uint4 *)&tile[row][i] = {};
        }
    }
}

/* Returns whether a tile can be copied without a check for each vector. In a real model, all but the last tile can. */
template <int HEAD_SIZE> INLINE bool is_full_tile(const attention_params &p, int rows)
{
    return HEAD_SIZE >= LANES_PER_ROW * VEC && p.aligned && p.op.heads.size == HEAD_SIZE && rows >= BLOCK_N;
}

/* Starts to copy a tile for which `is_full_tile` holds, from rows that are `stride` elements apart. It leaves out the
 * columns beyond the last multiple of LANES_PER_ROW vectors. */
template <int HEAD_SIZE, int ROWS = BLOCK_N>
INLINE void copy_tile_async(tile_row<HEAD_SIZE> *tile, const bf16 *from, unsigned stride)
{
    unsigned first_row = threadIdx.x / LANES_PER_ROW, first_column = threadIdx.x % LANES_PER_ROW * VEC;
    UNROLLED
    for (int row_offset = 0; row_offset < ROWS; row_offset += ROWS_PER_COPY) {
        const bf16 *row = from + ((first_row + row_offset) * stride + first_column);
        UNROLLED
        for (int i = 0; i + LANES_PER_ROW * VEC <= HEAD_SIZE; i += LANES_PER_ROW * VEC)
            cp_async(&tile[first_row + row_offset][first_column + i], row + i, sizeof(uint4));
    }
}

/* Starts to copy up to BLOCK_N rows that are `stride` elements apart, and fills the rest of the tile with zeros. */
template <int HEAD_SIZE>
INLINE void load_tile_async(tile_row<HEAD_SIZE> *tile, const attention_params &p, const bf16 *from, size_t stride,
                            int rows)
{
    if (is_full_tile<HEAD_SIZE>(p, rows))
        copy_tile_async<HEAD_SIZE>(tile, from, (unsigned)stride);
    else
        gather_async<HEAD_SIZE>(tile, BLOCK_N, p.op.heads.size,
                                [&](int row) { return row < rows ? from + row * stride : NULL; });
}

/* Starts to copy BLOCK_M queries, beginning with query `first`, from q or from a tensor of the same shape. */
template <int HEAD_SIZE>
INLINE void load_queries_async(tile_row<HEAD_SIZE> *tile, const attention_params &p, struct tensor from,
                               const query_list &queries, int first)
{
    gather_async<HEAD_SIZE>(tile, BLOCK_M, p.op.heads.size, [&](int row) {
        query q = query_in(queries, first + row);
        return q.exists ? head_at(p, from, q.row, q.head) : NULL;
    });
}

/* A cursor that reads one head's keys and values at increasing positions, for an unpaged segment. */
struct key_reader {
    int segment, head;
    int end;         /* positions from here on are read as zeros */
    key_range range; /* the last range found, cached to save walks up the prefix tree */
};

template <int HEAD_SIZE>
INLINE void load_keys_async(tile_row<HEAD_SIZE> *tile, const attention_params &p, struct tensor from,
                            key_reader &reader, int first)
{
    if (first >= reader.range.end)
        reader.range = key_range_at(p, reader.segment, first);
    if (is_full_tile<HEAD_SIZE>(p, MIN(reader.range.end, reader.end) - first)) {
        copy_tile_async<HEAD_SIZE>(tile, head_at(p, from, first + reader.range.offset, reader.head),
                                   (unsigned)from.stride);
        return;
    }
    gather_async<HEAD_SIZE>(tile, BLOCK_N, p.op.heads.size, [&](int row) {
        int position = first + row;
        int offset =
            position < reader.range.end ? reader.range.offset : key_range_at(p, reader.segment, position).offset;
        return position < reader.end ? head_at(p, from, position + offset, reader.head) : NULL;
    });
}

/* Like load_keys_async, but the positions before `begin` are read as zeros too. */
template <int HEAD_SIZE>
INLINE void load_keys_from_async(tile_row<HEAD_SIZE> *tile, const attention_params &p, struct tensor from,
                                 key_reader &reader, int first, int begin)
{
    if (first >= begin) {
        load_keys_async<HEAD_SIZE>(tile, p, from, reader, first);
        return;
    }
    gather_async<HEAD_SIZE>(tile, BLOCK_N, p.op.heads.size, [&](int row) {
        int position = first + row;
        if (position < begin || position >= reader.end)
            return (bf16 *)NULL;
        return head_at(p, from, position + key_range_at(p, reader.segment, position).offset, reader.head);
    });
}

/* A ring buffer in shared memory through which the positions before `end` stream. Each step of STEP positions has
 * two halves: one tile of keys and one of values, in the order that the caller chooses. While one tile is in use, all
 * the others are being filled by the caller's load(tile, first position, half). */
template <int HEAD_SIZE, int STEP = BLOCK_N> struct kv_pipeline {
    static constexpr int STAGES = HEAD_SIZE <= 128 ? 2 : 1, PREFETCHED_TILES = 2 * STAGES - 1;
    tile_row<HEAD_SIZE> rows[STAGES * 2 * STEP];
};

template <int HEAD_SIZE, int STEP>
INLINE tile_row<HEAD_SIZE> *pipeline_tile(kv_pipeline<HEAD_SIZE, STEP> &pipeline, int first, int half)
{
    return pipeline.rows + ((unsigned)first / STEP % pipeline.STAGES * 2 + half) * STEP;
}

/* Starts to load the tile that comes `tiles_ahead` after the first tile of the step at position `first`. */
template <int HEAD_SIZE, int STEP, class Load>
INLINE void pipeline_prefetch(kv_pipeline<HEAD_SIZE, STEP> &pipeline, int first, int tiles_ahead, int end, Load load)
{
    first += tiles_ahead / 2 * STEP;
    if (first < end)
        load(pipeline_tile(pipeline, first, tiles_ahead % 2), first, tiles_ahead % 2);
    cp_async_commit();
}

/* Waits until a tile has arrived and all warps are done with the previous tile, and then starts to refill the previous
 * tile's buffer. */
template <int HEAD_SIZE, int STEP, class Load>
INLINE void pipeline_advance(kv_pipeline<HEAD_SIZE, STEP> &pipeline, int first, int half, int end, Load load)
{
    cp_async_wait<kv_pipeline<HEAD_SIZE, STEP>::PREFETCHED_TILES - 1>();
    __syncthreads();
    pipeline_prefetch(pipeline, first, half + pipeline.PREFETCHED_TILES, end, load);
}

/* Fills the pipeline and waits for its first tile. All copies that the block started earlier have then arrived too. */
template <int HEAD_SIZE, int STEP, class Load>
INLINE void pipeline_start(kv_pipeline<HEAD_SIZE, STEP> &pipeline, int first, int end, Load load)
{
    UNROLLED
    for (int tiles_ahead = 0; tiles_ahead < pipeline.PREFETCHED_TILES; tiles_ahead++)
        pipeline_prefetch(pipeline, first, tiles_ahead, end, load);
    pipeline_advance(pipeline, first, 0, end, load);
}

/* A warp's 16 rows of a tile, as the A operand of GEMMs. The fragments either stay in registers, or are loaded from
 * shared memory again for each GEMM. */
template <int HEAD_SIZE, bool IN_REGISTERS = true> struct a_operand {
    const bf16 *address; /* the address that this lane passes to `ldmatrix` */
    unsigned fragments[IN_REGISTERS ? HEAD_SIZE / 16 : 1][4];
};

template <int HEAD_SIZE, bool IN_REGISTERS>
INLINE void init_a_operand(a_operand<HEAD_SIZE, IN_REGISTERS> &a, const tile_row<HEAD_SIZE> *rows)
{
    a.address = &rows[lane_index() % 16][lane_index() / 16 * 8];
    if constexpr (IN_REGISTERS) {
        UNROLLED
        for (int k = 0; k < HEAD_SIZE / 16; k++)
            ldmatrix(a.fragments[k], a.address + 16 * k);
    }
}

template <int COUNT> INLINE void clear(float (&acc)[COUNT][4])
{
    UNROLLED
    for (int j = 0; j < COUNT; j++)
        acc[j][0] = acc[j][1] = acc[j][2] = acc[j][3] = 0;
}

/* Computes scores = a tile', as in S = Q K'. */
template <int HEAD_SIZE, bool IN_REGISTERS>
INLINE void gemm_transposed(float (&scores)[BLOCK_N / 8][4], a_operand<HEAD_SIZE, IN_REGISTERS> &a,
                            const tile_row<HEAD_SIZE> *tile)
{
    tile += lane_index() / 16 * 8 + lane_index() % 8;
    clear(scores);
    UNROLLED
    for (int k = 0; k < HEAD_SIZE / 16; k++) {
        if constexpr (!IN_REGISTERS)
            ldmatrix(a.fragments[0], a.address + 16 * k);
        UNROLLED
        for (int j = 0; j < BLOCK_N / 8; j += 2) {
            unsigned b[4];
            ldmatrix(b, &tile[8 * j][16 * k + lane_index() / 8 % 2 * 8]);
            mma(scores[j], a.fragments[IN_REGISTERS ? k : 0], b[0], b[1]);
            mma(scores[j + 1], a.fragments[IN_REGISTERS ? k : 0], b[2], b[3]);
        }
    }
}

/* Rounds accumulators to bf16 fragments of an A operand. The two layouts match, so no shuffle is needed. */
template <int COUNT> INLINE void acc_to_a_fragments(unsigned (&fragments)[COUNT / 2][4], const float (&acc)[COUNT][4])
{
    UNROLLED
    for (int j = 0; j < COUNT; j++) {
        fragments[j / 2][j % 2 * 2] = pack_bf16(acc[j][0], acc[j][1]);
        fragments[j / 2][j % 2 * 2 + 1] = pack_bf16(acc[j][2], acc[j][3]);
    }
}

/* Computes acc += a tile, as in O += P V. Only the first HEAD_SIZE columns of the tile's rows are used. */
template <int HEAD_SIZE, class Row>
INLINE void gemm_accumulate(float (&acc)[HEAD_SIZE / 8][4], const unsigned (&a)[BLOCK_N / 16][4], const Row *tile)
{
    tile += lane_index() % 16;
    UNROLLED
    for (int k = 0; k < BLOCK_N / 16; k++) {
        UNROLLED
        for (int j = 0; j < HEAD_SIZE / 8; j += 2) {
            unsigned b[4];
            ldmatrix_transposed(b, &tile[16 * k][8 * j + lane_index() / 16 * 8]);
            mma(acc[j], a[k], b[0], b[1]);
            mma(acc[j + 1], a[k], b[2], b[3]);
        }
    }
}

/* Scales two adjacent elements and rounds them to bf16. Adding zero turns -0 into +0, so that the sign of a zero does
 * not depend on how it was computed. */
INLINE unsigned scale_and_pack(float low, float high, float scale)
{
    return pack_bf16(fmaf(low, scale, 0), fmaf(high, scale, 0));
}

/* The epilogue: scales each of the lane's two accumulator rows, and stores each row of the warp at target(row), unless
 * that is NULL. The rows pass through `staging`, 16 otherwise unused rows of shared memory, so that the global stores
 * are whole vectors. */
template <int HEAD_SIZE, class Target>
INLINE void store_acc(const float (&acc)[HEAD_SIZE / 8][4], const float (&scales)[2], tile_row<HEAD_SIZE> *staging,
                      int size, Target target)
{
    UNROLLED
    for (int j = 0; j < HEAD_SIZE / 8; j++) {
        UNROLLED
        for (int r = 0; r < 2; r++)
            *(unsigned *)&staging[acc_row(r)][acc_column(j, 0)] =
                scale_and_pack(acc[j][2 * r], acc[j][2 * r + 1], scales[r]);
    }
    __syncwarp();
    ROLLED
    for (int row = lane_index() / LANES_PER_ROW; row < WARP_ROWS; row += WARP / LANES_PER_ROW) {
        bf16 *to = target(row);
        ROLLED
        for (int i = lane_index() % LANES_PER_ROW * VEC; to && i < size; i += LANES_PER_ROW * VEC)
            store_packed(to + i, size - i, *(const uint4 *)&staging[row][i]);
    }
}
