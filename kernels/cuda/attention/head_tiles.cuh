/* Tiles of heads in shared memory, and a warp's products with them. SIZE is the head size, rounded up with zeros.
 *
 * A warp's sums are 16 rows in the layout of `mma`: sums[j][i] is in row g + 8 * (i / 2) and column 8j + 2t + i % 2. So
 * a lane has parts of two rows, and the four lanes of a quad have the whole of them. */
#pragma once

#include "kernels/cuda/attention/attention.cuh"

constexpr int QUAD = 4;
constexpr int COPY_TEAM = 8; /* lanes that move one row, 128 bytes at a time */
constexpr int COPY_TEAMS = ATTENTION_THREADS / COPY_TEAM;

/* The padding puts eight consecutive rows in different banks. */
template <int SIZE> using tile_row = bf16[SIZE + CHUNK];

INLINE int warp_index()
{
    return (int)(threadIdx.x / WARP);
}

INLINE int lane_index()
{
    return (int)(threadIdx.x % WARP);
}

/* The first or second of this lane's rows of a warp's sums. */
INLINE int lane_row(int which)
{
    return lane_index() / QUAD + 8 * which;
}

/* The column of this lane's sums[j][i]. */
INLINE int lane_column(int j, int i)
{
    return 8 * j + 2 * (int)(threadIdx.x % QUAD) + i % 2;
}

/* Any rows, by the whole block. source(row) is a row's address, or NULL for zeros. */
template <int SIZE, class Source> INLINE void gather_async(tile_row<SIZE> *tile, int rows, int size, Source source)
{
    ROLLED
    for (int row = (int)(threadIdx.x / COPY_TEAM); row < rows; row += COPY_TEAMS) {
        const bf16 *from = source(row);
        ROLLED
        for (int i = (int)(threadIdx.x % COPY_TEAM) * CHUNK; i < SIZE; i += COPY_TEAM * CHUNK) {
            if (from && i < size)
                copy_chunk_async(&tile[row][i], from + i, size - i);
            else
                *(uint4 *)&tile[row][i] = {};
        }
    }
}

/* Whether a tile's rows can be copied with no test of each chunk, as all but the last of a real model's are. */
template <int SIZE> INLINE bool is_whole_tile(const attention_params &p, int rows)
{
    return SIZE >= COPY_TEAM * CHUNK && p.aligned && p.op.heads.size == SIZE && rows >= TILE;
}

/* Such a tile, whose rows are `stride` items apart. */
template <int SIZE> INLINE void copy_tile_async(tile_row<SIZE> *tile, const bf16 *from, unsigned stride)
{
    unsigned top = threadIdx.x / COPY_TEAM, left = threadIdx.x % COPY_TEAM * CHUNK;
    UNROLLED
    for (int down = 0; down < TILE; down += COPY_TEAMS) {
        const bf16 *row = from + ((top + down) * stride + left);
        UNROLLED
        for (int i = 0; i < SIZE; i += COPY_TEAM * CHUNK)
            cp_async(&tile[top + down][left + i], row + i, sizeof(uint4));
    }
}

/* A tile of up to TILE rows that are `stride` items apart, and then zeros. */
template <int SIZE>
INLINE void load_tile_async(tile_row<SIZE> *tile, const attention_params &p, const bf16 *from, size_t stride, int rows)
{
    if (is_whole_tile<SIZE>(p, rows))
        copy_tile_async<SIZE>(tile, from, (unsigned)stride);
    else
        gather_async<SIZE>(tile, TILE, p.op.heads.size,
                           [&](int row) { return row < rows ? from + row * stride : NULL; });
}

/* A tile of queries from `first` on, of q or a tensor like it. */
template <int SIZE>
INLINE void load_queries_async(tile_row<SIZE> *tile, const attention_params &p, struct tensor from,
                               const query_list &queries, int first)
{
    gather_async<SIZE>(tile, QUERY_TILE, p.op.heads.size, [&](int row) {
        query q = query_in(queries, first + row);
        return q.exists ? head_at(p, from, q.row, q.head) : NULL;
    });
}

/* Reads one head's keys and values at rising positions, for a segment without pages. */
struct key_reader {
    int segment, head;
    int end;          /* positions from here on are read as zeros */
    position_run run; /* the latest, so that it seldom has to climb the tree */
};

template <int SIZE>
INLINE void load_keys_async(tile_row<SIZE> *tile, const attention_params &p, struct tensor from, key_reader &reader,
                            int first)
{
    if (first >= reader.run.end)
        reader.run = run_at(p, reader.segment, first);
    if (is_whole_tile<SIZE>(p, MIN(reader.run.end, reader.end) - first)) {
        copy_tile_async<SIZE>(tile, head_at(p, from, first + reader.run.offset, reader.head), (unsigned)from.stride);
        return;
    }
    gather_async<SIZE>(tile, TILE, p.op.heads.size, [&](int row) {
        int position = first + row;
        int offset = position < reader.run.end ? reader.run.offset : run_at(p, reader.segment, position).offset;
        return position < reader.end ? head_at(p, from, position + offset, reader.head) : NULL;
    });
}

/* A pipeline through which the positions before `end` stream. Each step of TILE positions has two halves, one with the
 * tile of their keys and one with that of their values. While one tile is in use, all the others are being filled by
 * load(tile, first position, half). */
template <int SIZE> struct key_ring {
    static constexpr int STEPS = SIZE <= 128 ? 2 : 1, AHEAD = 2 * STEPS - 1;
    tile_row<SIZE> rows[STEPS * 2 * TILE];
};

template <int SIZE> INLINE tile_row<SIZE> *ring_tile(key_ring<SIZE> &ring, int first, int half)
{
    return ring.rows + ((unsigned)first / TILE % ring.STEPS * 2 + half) * TILE;
}

/* Starts on the tile that comes `halves` after the first of the step at `first`. */
template <int SIZE, class Load>
INLINE void ring_request(key_ring<SIZE> &ring, int first, int halves, int end, Load load)
{
    first += halves / 2 * TILE;
    if (first < end)
        load(ring_tile(ring, first, halves % 2), first, halves % 2);
    cp_async_commit();
}

/* Waits for a half's tile, and for all warps to be done with the one before it, which is then filled again. */
template <int SIZE, class Load> INLINE void ring_advance(key_ring<SIZE> &ring, int first, int half, int end, Load load)
{
    cp_async_wait<key_ring<SIZE>::AHEAD - 1>();
    __syncthreads();
    ring_request(ring, first, half + ring.AHEAD, end, load);
}

/* Fills the pipeline and advances to its first tile. Whatever the block began to copy before has then arrived too. */
template <int SIZE, class Load> INLINE void ring_start(key_ring<SIZE> &ring, int first, int end, Load load)
{
    UNROLLED
    for (int halves = 0; halves < ring.AHEAD; halves++)
        ring_request(ring, first, halves, end, load);
    ring_advance(ring, first, 0, end, load);
}

/* A warp's rows of a tile as the left operand of products. They are held in registers, or else read for each product.
 */
template <int SIZE, bool HELD = true> struct left_operand {
    const bf16 *address; /* this lane's for `ldmatrix` */
    unsigned fragments[HELD ? SIZE / 16 : 1][4];
};

template <int SIZE, bool HELD> INLINE void set_operand(left_operand<SIZE, HELD> &left, const tile_row<SIZE> *rows)
{
    left.address = &rows[lane_index() % 16][lane_index() / 16 * 8];
    if constexpr (HELD) {
        UNROLLED
        for (int k = 0; k < SIZE / 16; k++)
            ldmatrix(left.fragments[k], left.address + 16 * k);
    }
}

template <int COUNT> INLINE void clear(float (&sums)[COUNT][4])
{
    UNROLLED
    for (int j = 0; j < COUNT; j++)
        sums[j][0] = sums[j][1] = sums[j][2] = sums[j][3] = 0;
}

/* scores = left tile' */
template <int SIZE, bool HELD>
INLINE void multiply_transposed(float (&scores)[TILE / 8][4], left_operand<SIZE, HELD> &left,
                                const tile_row<SIZE> *tile)
{
    tile += lane_index() / 16 * 8 + lane_index() % 8;
    clear(scores);
    UNROLLED
    for (int k = 0; k < SIZE / 16; k++) {
        if constexpr (!HELD)
            ldmatrix(left.fragments[0], left.address + 16 * k);
        UNROLLED
        for (int j = 0; j < TILE / 8; j += 2) {
            unsigned right[4];
            ldmatrix(right, &tile[8 * j][16 * k + lane_index() / 8 % 2 * 8]);
            mma(scores[j], left.fragments[HELD ? k : 0], right[0], right[1]);
            mma(scores[j + 1], left.fragments[HELD ? k : 0], right[2], right[3]);
        }
    }
}

/* Rounds 16 x TILE sums to a left operand. The two layouts are such that no lane needs another's. */
INLINE void round_weights(unsigned (&weights)[TILE / 16][4], const float (&sums)[TILE / 8][4])
{
    UNROLLED
    for (int j = 0; j < TILE / 8; j++) {
        weights[j / 2][j % 2 * 2] = pack_bf16(sums[j][0], sums[j][1]);
        weights[j / 2][j % 2 * 2 + 1] = pack_bf16(sums[j][2], sums[j][3]);
    }
}

/* sums += weights tile */
template <int SIZE>
INLINE void add_product(float (&sums)[SIZE / 8][4], const unsigned (&weights)[TILE / 16][4], const tile_row<SIZE> *tile)
{
    tile += lane_index() % 16;
    UNROLLED
    for (int k = 0; k < TILE / 16; k++) {
        UNROLLED
        for (int j = 0; j < SIZE / 8; j += 2) {
            unsigned right[4];
            ldmatrix_transposed(right, &tile[16 * k][8 * j + lane_index() / 16 * 8]);
            mma(sums[j], weights[k], right[0], right[1]);
            mma(sums[j + 1], weights[k], right[2], right[3]);
        }
    }
}

/* Scales and rounds two neighbours. Adding zero gives every zero one sign, however it came about. */
INLINE unsigned scaled_pair(float low, float high, float factor)
{
    return pack_bf16(fmaf(low, factor, 0), fmaf(high, factor, 0));
}

/* Writes a warp's sums, times a factor for each of the lane's rows, to target(row) unless that is NULL. They pass
 * through 16 rows of shared memory that nothing else is using, so as to leave in whole chunks. */
template <int SIZE, class Target>
INLINE void store_sums(const float (&sums)[SIZE / 8][4], const float (&factors)[2], tile_row<SIZE> *staging, int size,
                       Target target)
{
    UNROLLED
    for (int j = 0; j < SIZE / 8; j++) {
        UNROLLED
        for (int r = 0; r < 2; r++)
            *(unsigned *)&staging[lane_row(r)][lane_column(j, 0)] =
                scaled_pair(sums[j][2 * r], sums[j][2 * r + 1], factors[r]);
    }
    __syncwarp();
    ROLLED
    for (int row = lane_index() / COPY_TEAM; row < WARP_ROWS; row += WARP / COPY_TEAM) {
        bf16 *to = target(row);
        ROLLED
        for (int i = lane_index() % COPY_TEAM * CHUNK; to && i < size; i += COPY_TEAM * CHUNK)
            store_bits(to + i, size - i, *(const uint4 *)&staging[row][i]);
    }
}
