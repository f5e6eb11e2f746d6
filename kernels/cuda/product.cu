#include "kernels/cuda/product.cuh"

static_assert(sizeof(product) <= ENTRY_SIZE);

constexpr int TILE = 64, DEPTH = 32, THREADS = 128;    /* each warp has a quarter of the tile */
constexpr int PITCH = DEPTH + 8, SUM_PITCH = TILE + 4; /* odd multiples of 16 bytes spread rows over the banks */

struct product_tiles {
    bf16 a[TILE][PITCH], b[TILE][PITCH];
    float sums[TILE][SUM_PITCH];
};

/* Part of an operand: items [0, count) at depths [first_k, end_k), from `start`. */
template <class Item>
INLINE void load_tile(bf16 (*tile)[PITCH], const operand &from, size_t start, int count, int first_k, int end_k)
{
    Item held[TILE * DEPTH / THREADS];
    bool along_depth = from.step == 1; /* neighbouring threads read neighbouring addresses */
    int first = along_depth ? threadIdx.x / DEPTH : threadIdx.x % TILE,
        k = along_depth ? threadIdx.x % DEPTH : threadIdx.x / TILE;
    int down = along_depth ? THREADS / DEPTH : 0, deeper = along_depth ? 0 : THREADS / TILE;
    const Item *item = (const Item *)from.data + start + first * from.stride + (first_k + k) * from.step;
    UNROLLED
    for (int i = 0; i < TILE * DEPTH / THREADS; i++, item += down * from.stride + deeper * from.step)
        held[i] = first + i * down < count && first_k + k + i * deeper < end_k ? *item : Item(0.0F);
    UNROLLED
    for (int i = 0; i < TILE * DEPTH / THREADS; i++)
        tile[first + i * down][k + i * deeper] = bf16(held[i]);
}

INLINE void multiply_tiles(const product_tiles &tiles, int top, int left, sum_fragment (&sums)[2][2])
{
    UNROLLED
    for (int k = 0; k < DEPTH; k += FRAGMENT) {
        left_fragment<wmma::row_major> a[2];
        right_fragment<wmma::col_major> b[2];
        UNROLLED
        for (int i = 0; i < 2; i++) {
            wmma::load_matrix_sync(a[i], &tiles.a[top + i * FRAGMENT][k], PITCH);
            wmma::load_matrix_sync(b[i], &tiles.b[left + i * FRAGMENT][k], PITCH);
        }
        UNROLLED
        for (int i = 0; i < 4; i++)
            wmma::mma_sync(sums[i / 2][i % 2], a[i / 2], b[i % 2], sums[i / 2][i % 2]);
    }
}

struct places {
    int first, count;
};

INLINE places places_of(const products &all, const product &p, int expert)
{
    if (!all.starts)
        return {p.first_row, p.rows};
    const int *starts = all.starts + (size_t)expert * (all.routed_rows + 1) + p.first_row;
    return {starts[0], starts[p.rows] - starts[0]};
}

/* A block's tile of c, and the experts and the slice of the depth that go into it. */
struct assignment {
    int top, left, height, first_expert, end_expert, slice;
};

template <class Right> INLINE void compute_tile(const products &all, const product &p, const assignment &tile)
{
    product_tiles &tiles = shared<product_tiles>();
    int top = threadIdx.x / WARP / 2 * (TILE / 2), left = threadIdx.x / WARP % 2 * (TILE / 2);
    sum_fragment sums[2][2];
    UNROLLED
    for (int i = 0; i < 4; i++)
        wmma::fill_fragment(sums[i / 2][i % 2], 0.0F);
    for (int expert = tile.first_expert; expert < tile.end_expert; expert++) {
        places rows = places_of(all, p, expert);
        int depth = all.sums_over_rows ? rows.count : p.extent, part = ROUND_UP(CEIL_DIV(depth, all.slices), DEPTH);
        size_t a = tile.top * p.a.stride + rows.first * (all.sums_over_rows ? p.a.step : p.a.stride);
        size_t b = tile.left * p.b.stride + (all.sums_over_rows ? rows.first * p.b.step : expert * p.b.expert_stride);
        for (int k = tile.slice * part; k < MIN(depth, (tile.slice + 1) * part); k += DEPTH) {
            load_tile<float>(tiles.a, p.a, a, tile.height - tile.top, k, depth);
            load_tile<Right>(tiles.b, p.b, b, p.columns - tile.left, k, depth);
            __syncthreads();
            multiply_tiles(tiles, top, left, sums);
            __syncthreads();
        }
    }
    UNROLLED
    for (int i = 0; i < 4; i++)
        wmma::store_matrix_sync(&tiles.sums[top + i / 2 * FRAGMENT][left + i % 2 * FRAGMENT], sums[i / 2][i % 2],
                                SUM_PITCH, wmma::mem_row_major);
    __syncwarp();

    /* Each warp writes out its own quarter. */
    size_t first_row = tile.top + (all.sums_over_rows ? 0 : places_of(all, p, tile.first_expert).first);
    int lane = left + threadIdx.x % WARP, column = tile.left + lane;
    float *c = p.c + tile.first_expert * p.c_expert_stride + tile.slice * all.slice_stride + column;
    for (int row = top; row < MIN(top + TILE / 2, tile.height - tile.top) && column < p.columns; row++) {
        float value = p.scale * tiles.sums[row][lane];
        value += all.base ? all.base[(first_row + row) * all.base_stride + column] : 0;
        value += all.bias ? all.bias[column] : 0;
        float *to = c + (first_row + row) * p.c_stride;
        *to = all.accumulates ? *to + value : value;
    }
    __syncwarp();
}

/* The grid is [product][expert][slice][down][across]. A block takes every `down`th tile of its column. */
template <class Right> __global__ void THREADS_IN_BLOCK(THREADS) multiply(products all, int down, int across)
{
    unsigned index = blockIdx.x / across / down;
    int expert = index / all.slices % all.experts;
    const product p = all.each[index / all.slices / all.experts];
    bool shares_c = all.sums_over_rows && p.c_expert_stride == 0;
    assignment tile = {(int)(blockIdx.x / across % down) * TILE,
                       (int)(blockIdx.x % across) * TILE,
                       all.sums_over_rows ? p.extent : places_of(all, p, expert).count,
                       expert,
                       shares_c ? all.experts : expert + 1,
                       (int)(index % all.slices)};
    if (tile.left >= p.columns || (shares_c && expert > 0))
        return;
    for (; tile.top < tile.height; tile.top += down * TILE)
        compute_tile<Right>(all, p, tile);
}

void products_run(struct device *device, products all, const struct routing *routing)
{
    int height = 0, width = 0;
    for (const product *p = all.each; p < all.each + all.count; p++) {
        int rows = routing ? CEIL_DIV(p->rows * routing->chosen, routing->experts) : p->rows; /* as a rule */
        height = MAX(height, all.sums_over_rows ? p->extent : rows);
        width = MAX(width, p->columns);
    }
    all.each = describe(device, all.each, all.count);
    all.slices = MAX(all.slices, 1);
    all.starts = routing ? routing->starts : NULL;
    all.experts = routing ? routing->count : 1;
    all.routed_rows = routing ? routing->rows : 0;
    int down = CEIL_DIV(height, TILE), across = CEIL_DIV(width, TILE);
    launch(device, all.b_is_bf16 ? multiply<bf16> : multiply<float>,
           (size_t)all.count * all.experts * all.slices * down * across, THREADS, sizeof(product_tiles), all, down,
           across);
}
