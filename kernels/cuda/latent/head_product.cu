/* The products with each head's matrix (struct head_product). A block computes PRODUCT_ROWS rows and TILE columns of
 * one head, or of the sum over all heads. Each element is summed in order of depth, whatever the number of rows. */
#include "kernels/cuda/attention/head_tiles.cuh"
#include "kernels/cuda/latent/latent.cuh"

constexpr int TILE = 64;   /* a block's columns, and the depth of one step */
constexpr int M_TILES = 2; /* of 16 rows, for each warp */
constexpr int PRODUCT_ROWS = M_TILES * BLOCK_M;
constexpr int STAGES = 3;

struct product_stage {
    tile_row<TILE> x[PRODUCT_ROWS], weights[TILE];
};

struct product_shared {
    product_stage stages[STAGES];
};

/* The part of the result that a block computes. */
struct product_tile {
    int first_row, rows, first_column, columns;
};

INLINE void load_stage(product_stage &stage, const head_product &op, const product_tile &tile, int head, int first_k)
{
    const int depth = op.x.first.width - first_k;
    gather_async<TILE>(stage.x, MIN(ROUND_UP(tile.rows, M_TILES * WARP_ROWS), PRODUCT_ROWS), depth, [&](int row) {
        return row < tile.rows ? head_in(op.x, tile.first_row + row, head) + first_k : NULL;
    });
    const size_t stride = packed_stride(op.weights.inputs);
    const bf16 *corner = (const bf16 *)((const char *)op.weights.data + head * op.weights.expert_stride) +
                         (op.transposed ? first_k * stride + tile.first_column : tile.first_column * stride + first_k);
    gather_async<TILE>(stage.weights, TILE, op.transposed ? tile.columns : depth, [&](int row) {
        return row < (op.transposed ? depth : tile.columns) ? corner + row * stride : NULL;
    });
}

template <bool TRANSPOSED>
INLINE void multiply_stage(float (&acc)[M_TILES][TILE / 8][4], const tile_row<TILE> *x, const tile_row<TILE> *weights)
{
    const int lane = lane_index();
    UNROLLED
    for (int k = 0; k < TILE; k += 16) {
        unsigned a[M_TILES][4], b[4];
        UNROLLED
        for (int m = 0; m < M_TILES; m++)
            ldmatrix(a[m], &x[WARP_ROWS * m + lane % 16][k + lane / 16 * 8]);
        UNROLLED
        for (int j = 0; j < TILE / 8; j += 2) {
            if constexpr (TRANSPOSED)
                ldmatrix_transposed(b, &weights[k + lane % 16][8 * j + lane / 16 * 8]);
            else
                ldmatrix(b, &weights[8 * j + lane / 16 * 8 + lane % 8][k + lane / 8 % 2 * 8]);
            UNROLLED
            for (int m = 0; m < M_TILES; m++)
                mma(acc[m][j], a[m], b[0], b[1]), mma(acc[m][j + 1], a[m], b[2], b[3]);
        }
    }
}

/* The grid is [rows][head][columns]. */
template <bool TRANSPOSED> __global__ void LAUNCH_BOUNDS(ATTENTION_THREADS) head_product_kernel(head_product op)
{
    product_shared &smem = shared<product_shared>();
    const bool sums = op.y.pitch == 0;
    const int across = CEIL_DIV(op.y.first.width, TILE), heads = sums ? 1 : op.heads;
    const int head = blockIdx.x / across % heads, first_column = blockIdx.x % across * TILE;
    const int first_row = blockIdx.x / across / heads * PRODUCT_ROWS, warp_row = warp_index() * M_TILES * WARP_ROWS;
    const product_tile tile = {first_row, op.y.first.rows - first_row, first_column,
                               MIN(op.y.first.width - first_column, TILE)};
    auto y_at = [&](int row) {
        return warp_row + row < tile.rows ? head_in(op.y, first_row + warp_row + row, head) + first_column : NULL;
    };
    const int steps_per_head = CEIL_DIV(op.x.first.width, TILE), steps = (sums ? op.heads : 1) * steps_per_head;
    auto prefetch = [&](int step) {
        if (step < steps)
            load_stage(smem.stages[step % STAGES], op, tile, head + step / steps_per_head,
                       step % steps_per_head * TILE);
        cp_async_commit();
    };
    ROLLED
    for (int step = 0; step < STAGES - 1; step++)
        prefetch(step);

    float acc[M_TILES][TILE / 8][4];
    UNROLLED
    for (int r = 0; r < 2 * M_TILES; r++) {
        const bf16 *y = op.accumulates ? y_at(r / 2 * WARP_ROWS + acc_row(r % 2)) : NULL;
        UNROLLED
        for (int n = 0; n < TILE / QUAD; n++) {
            const int column = acc_column(n / 2, n % 2);
            acc[r / 2][n / 2][r % 2 * 2 + n % 2] = y && column < tile.columns ? low_to_float(y[column]) : 0;
        }
    }
    ROLLED
    for (int step = 0; step < steps; step++) {
        MAIN_LOOP
        cp_async_wait<STAGES - 2>();
        __syncthreads();
        prefetch(step + STAGES - 1);
        if (warp_row < tile.rows)
            multiply_stage<TRANSPOSED>(acc, smem.stages[step % STAGES].x + warp_row,
                                       smem.stages[step % STAGES].weights);
    }
    if (warp_row >= tile.rows)
        return;
    UNROLLED
    for (int m = 0; m < M_TILES; m++)
        store_acc<TILE>(acc[m], {1, 1}, smem.stages[steps % STAGES].x + warp_row + m * WARP_ROWS, tile.columns,
                        [&](int row) { return y_at(m * WARP_ROWS + row); });
}

void multiply_heads(struct device *device, const struct head_product *op)
{
    static_assert(sizeof(product_shared) <= 99 * KIB);
    const struct tensor &y = op->y.first;
    size_t blocks =
        (size_t)CEIL_DIV(y.rows, PRODUCT_ROWS) * (op->y.pitch > 0 ? op->heads : 1) * CEIL_DIV(y.width, TILE);
    size_t bytes = head_view_bytes(op->x, op->heads) + (1 + op->accumulates) * head_view_bytes(op->y, op->heads) +
                   (size_t)op->heads * op->weights.outputs * op->weights.inputs * sizeof(bf16);
    launch(device, op->transposed ? head_product_kernel<true> : head_product_kernel<false>,
           {blocks, ATTENTION_THREADS, sizeof(product_shared)}, bytes, *op);
}
