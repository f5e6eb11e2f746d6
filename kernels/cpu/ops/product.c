/* A tile of c lives in registers. A strip of TILE_ROWS rows of a stays in the level 1 cache while it meets every panel
 * of a block of b, which stays in level 2. With many rows the block is first laid out as fp32 panels, so each weight is
 * widened once; with few, memory is the limit and the weights are widened in the registers as they stream past. */
#include "kernels/cpu/ops/product.h"

#define TILE_ROWS 6
#define WIDEST_TILE 4 /* panels */
#define FEW_ROWS 24
#define STREAMED_COLUMNS ((size_t)WIDEST_TILE * LANES)
#define STREAM_AHEAD 1024 /* bytes */
#define BLOCK_DEPTH 384
#define BLOCK_COLUMNS 512
#define TASK_MULTIPLY_ADDS 16384 /* the least that is worth another thread */

#define UNROLLED _Pragma("GCC unroll 6")

/* The constant arguments pick one of the kernels that the compiler makes of this. */
INLINE void tile(const size_t rows, const size_t panels, const enum dtype dtype, const struct product *product,
                 const float *a, const char *b, float *c, size_t c_stride)
{
    const size_t row_stride = product->a.row_stride, a_step = product->a.step;
    const size_t panel_stride = product->b.panel_stride, b_step = product->b.step * dtype_size(dtype);
    vec sums[TILE_ROWS][WIDEST_TILE];
    UNROLLED
    for (size_t r = 0; r < rows; r++) {
        UNROLLED
        for (size_t p = 0; p < panels; p++) {
            sums[r][p] = product->mode == PRODUCT_CONTINUE ? vec_load(c + r * c_stride + p * LANES) : vec_zero();
            __builtin_prefetch(c + r * c_stride + (panels + p) * LANES, 1);
        }
    }
#pragma GCC unroll 2
    for (size_t k = product->depth; k > 0; k--, a += a_step, b += b_step) {
        UNROLLED
        for (size_t p = 0; p < panels; p++) {
            if (dtype != DTYPE_F32)
                __builtin_prefetch(b + p * panel_stride * dtype_size(dtype) + STREAM_AHEAD);
            vec weights = vec_load_as(dtype, b, p * panel_stride);
            UNROLLED
            for (size_t r = 0; r < rows; r++)
                sums[r][p] = vec_fma(vec_splat(a[r * row_stride]), weights, sums[r][p]);
        }
    }
    UNROLLED
    for (size_t r = 0; r < rows; r++) {
        UNROLLED
        for (size_t p = 0; p < panels; p++) {
            float *to = c + r * c_stride + p * LANES;
            vec_store(to, product->mode == PRODUCT_ADD ? vec_add(vec_load(to), sums[r][p]) : sums[r][p]);
        }
    }
}

INLINE void strip(const size_t rows, const enum dtype dtype, const struct product *product, size_t first_row)
{
    /* Fewer rows take more panels at once, to keep enough independent chains in flight. */
    const size_t panels = ACCUMULATORS / rows >= WIDEST_TILE ? WIDEST_TILE : ACCUMULATORS / rows >= 2 ? 2 : 1;
    const size_t panel_bytes = product->b.panel_stride * dtype_size(dtype), c_stride = product->c_stride;
    const float *a = product->a.data + first_row * product->a.row_stride;
    const char *b = product->b.data;
    float *c = product->c + first_row * c_stride;
    size_t left = product->columns;
    for (; left >= panels * LANES; left -= panels * LANES, b += panels * panel_bytes, c += panels * LANES)
        tile(rows, panels, dtype, product, a, b, c, c_stride);
    for (; panels > 2 && left >= (size_t)2 * LANES;
         left -= (size_t)2 * LANES, b += 2 * panel_bytes, c += (size_t)2 * LANES)
        tile(rows, 2, dtype, product, a, b, c, c_stride);
    for (; left > 0; left -= MIN(left, LANES), b += panel_bytes, c += LANES) {
        float edge[TILE_ROWS][LANES];
        for (size_t r = 0; r < rows && product->mode != PRODUCT_SET; r++)
            vec_store(edge[r], vec_load_some(c + r * c_stride, left));
        tile(rows, 1, dtype, product, a, b, edge[0], LANES);
        for (size_t r = 0; r < rows; r++)
            vec_store_some(c + r * c_stride, left, vec_load(edge[r]));
    }
}

typedef void strip_kernel(const struct product *product, size_t first_row);

#define STRIP(rows, dtype)                                                              \
    static void strip_##rows##_##dtype(const struct product *product, size_t first_row) \
    {                                                                                   \
        strip(rows, dtype, product, first_row);                                         \
    }
#define STRIP_NAME(rows, dtype) strip_##rows##_##dtype,
#define EACH_HEIGHT(X, dtype) X(1, dtype) X(2, dtype) X(3, dtype) X(4, dtype) X(5, dtype) X(6, dtype)

EACH_HEIGHT(STRIP, DTYPE_F32)
EACH_HEIGHT(STRIP, DTYPE_BF16)
EACH_HEIGHT(STRIP, DTYPE_F16)

static strip_kernel *const strips[][TILE_ROWS] = {
    [DTYPE_F32] = {EACH_HEIGHT(STRIP_NAME, DTYPE_F32)},
    [DTYPE_BF16] = {EACH_HEIGHT(STRIP_NAME, DTYPE_BF16)},
    [DTYPE_F16] = {EACH_HEIGHT(STRIP_NAME, DTYPE_F16)},
};

void product_in_place(const struct product *product)
{
    /* Strips of nearly equal height: a last one of a row or two would leave the multipliers idle. */
    size_t row = 0;
    for (size_t left = CEIL_DIV(product->rows, TILE_ROWS); left > 0; left--) {
        size_t rows = CEIL_DIV(product->rows - row, left);
        strips[product->b.dtype][rows - 1](product, row);
        row += rows;
    }
}

/* The LANES items of b at `step` of `panel`, as stored, of which `left` exist. */
INLINE vec load_right(const enum dtype dtype, const struct right *b, size_t panel, size_t step, size_t left)
{
    size_t index = panel * b->panel_stride + step * b->step;
    if (dtype == DTYPE_F32 && !b->padded)
        return vec_load_some((const float *)b->data + index, left);
    return vec_load_as(dtype, b->data, index);
}

/* Part of b. Both starts are multiples of LANES. */
struct block {
    size_t first_k, depth, first_column, columns;
    float *panels; /* [columns / LANES][ROUND_UP(depth, LANES)][LANES] */
};

INLINE void lay_out(const enum dtype dtype, const struct right *b, const struct block *block)
{
    const size_t panel_floats = ROUND_UP(block->depth, LANES) * LANES;
    for (size_t k0 = 0; k0 < block->depth; k0 += LANES) {
        for (size_t column = 0; column < block->columns; column += LANES) {
            float *to = block->panels + column / LANES * panel_floats + k0 * LANES;
            size_t k = block->first_k + k0, n = block->first_column + column;
            size_t depth = MIN(block->depth - k0, LANES), columns = MIN(block->columns - column, LANES);
            if (!b->transposed) {
                for (size_t i = 0; i < depth; i++)
                    vec_store(to + i * LANES, load_right(dtype, b, n / LANES, k + i, columns));
                continue;
            }
            float square[LANES][LANES];
            for (size_t i = 0; i < LANES; i++)
                vec_store(square[i], i < columns ? load_right(dtype, b, k / LANES, n + i, depth) : vec_zero());
            transpose_square(square[0], LANES, to, LANES);
        }
    }
}

/* The product cut into rectangles of c, one for each task. */
struct job {
    const struct cpu *cpu;
    const struct product *product;
    size_t rows, columns, depth; /* of a rectangle, and of the blocks that it is computed in */
    size_t across;               /* rectangles in a row of them */
};

static struct product rectangle(const struct job *job, size_t index, size_t *first_column)
{
    struct product part = *job->product;
    size_t first_row = index / job->across * job->rows;
    *first_column = index % job->across * job->columns;
    part.rows = MIN(job->rows, part.rows - first_row);
    part.columns = MIN(job->columns, part.columns - *first_column);
    part.a.data += first_row * part.a.row_stride;
    part.c += first_row * part.c_stride + *first_column;
    return part;
}

static void streamed_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    for (size_t i = begin; i < end; i++) {
        size_t first_column;
        struct product part = rectangle(context, i, &first_column);
        part.b.data = (const char *)part.b.data + first_column / LANES * part.b.panel_stride * dtype_size(part.b.dtype);
        product_in_place(&part);
    }
}

static void blocked_task(const void *context, size_t begin, size_t end, int thread)
{
    const struct job *job = context;
    const struct right *b = &job->product->b;
    struct block block = {.panels = job->cpu->blocks + (size_t)thread * job->cpu->block_floats};
    for (size_t i = begin; i < end; i++) {
        struct product part = rectangle(job, i, &block.first_column);
        block.columns = part.columns;
        for (block.first_k = 0; block.first_k < job->product->depth; block.first_k += block.depth) {
            part.depth = block.depth = MIN(job->depth, job->product->depth - block.first_k);
            if (b->dtype == DTYPE_BF16)
                lay_out(DTYPE_BF16, b, &block);
            else if (b->dtype == DTYPE_F16)
                lay_out(DTYPE_F16, b, &block);
            else
                lay_out(DTYPE_F32, b, &block);
            part.b = right_panels(block.panels, DTYPE_F32, ROUND_UP(block.depth, LANES));
            product_in_place(&part);
            part.a.data += block.depth * part.a.step;
            part.mode = b->transposed || part.mode == PRODUCT_ADD ? PRODUCT_ADD : PRODUCT_CONTINUE;
        }
    }
}

static void run_streamed(struct cpu *cpu, const struct product *product, size_t threads)
{
    struct job job = {
        cpu, product, product->rows, STREAMED_COLUMNS, product->depth, CEIL_DIV(product->columns, STREAMED_COLUMNS)};
    pool_run(cpu->pool, job.across, threads == 1 ? job.across : CEIL_DIV(job.across, 8 * threads), streamed_task, &job);
}

static void run_blocked(struct cpu *cpu, const struct product *product, size_t threads)
{
    const size_t tile_columns = (size_t)ACCUMULATORS / TILE_ROWS * LANES;
    struct job job = {.cpu = cpu, .product = product};
    job.depth = ROUND_UP(CEIL_DIV(product->depth, CEIL_DIV(product->depth, BLOCK_DEPTH)), LANES);
    size_t widest = MIN(cpu->block_floats / job.depth, BLOCK_COLUMNS) / tile_columns * tile_columns;
    size_t across = CEIL_DIV(product->columns, widest), down = 1;

    /* Give every thread as much as the others. Cutting columns rereads a, and cutting rows lays b out again. */
    while (across * down % threads != 0 && across * down < 8 * threads) {
        bool can_cut_columns = product->columns / (across + 1) >= tile_columns;
        bool can_cut_rows = product->rows / (down + 1) >= FEW_ROWS;
        if (can_cut_columns && (!can_cut_rows || 4 * product->columns / across >= product->rows / down))
            across++;
        else if (can_cut_rows)
            down++;
        else
            break;
    }
    job.columns = ROUND_UP(CEIL_DIV(product->columns, across), tile_columns);
    job.rows = ROUND_UP(CEIL_DIV(product->rows, down), TILE_ROWS);
    job.across = CEIL_DIV(product->columns, job.columns);
    size_t count = job.across * CEIL_DIV(product->rows, job.rows);
    pool_run(cpu->pool, count, threads == 1 ? count : 1, blocked_task, &job);
}

void product_run(struct cpu *cpu, const struct product *product)
{
    size_t work = product->rows * product->columns * product->depth;
    if (work == 0)
        return;
    size_t threads = MIN((size_t)pool_threads(cpu->pool), CEIL_DIV(work, TASK_MULTIPLY_ADDS));
    bool whole_panels = product->b.padded || product->columns % LANES == 0;
    if (product->rows <= FEW_ROWS && whole_panels && !product->b.transposed)
        run_streamed(cpu, product, threads);
    else
        run_blocked(cpu, product, threads);
}
