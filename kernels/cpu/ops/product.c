/* A tile of c lives in registers. A strip of TILE_ROWS rows of a stays in the level 1 cache while it meets every panel
 * of a block of b, which stays in level 2. With many rows the block is first laid out as fp32 panels, so each weight is
 * widened once; with few, memory is the limit and the weights are widened in the registers as they stream past. */
#include "kernels/cpu/ops/product.h"

#define TILE_ROWS 6
#define WIDEST_TILE 4 /* panels */
#define FEW_ROWS 24
#define STREAMED_COLUMNS ((size_t)WIDEST_TILE * LANES)
#define STREAM_AHEAD 1024 /* bytes */
#define BLOCK_DEPTH 576
#define TRANSPOSED_DEPTH 128 /* for a transposed a, which has to stay in the level 1 cache whole */
#define CACHE_LINE 64
#define STRIP_AHEAD 96 /* floats */

#define BLOCK_COLUMNS 512
#define TASK_MULTIPLY_ADDS 16384 /* the least that is worth another thread */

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
    UNROLLED_IN_PART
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
    for (size_t ahead = 0; left >= panels * LANES;
         left -= panels * LANES, b += panels * panel_bytes, c += panels * LANES) {
        /* A little of the next strip with each tile. */
        for (size_t end = MIN(ahead + STRIP_AHEAD, product->a.step == 1 ? product->depth : 0);
             rows == TILE_ROWS && ahead < end; ahead += LANES)
            UNROLLED
        for (size_t r = 0; r < rows; r++)
            __builtin_prefetch(a + (rows + r) * product->a.row_stride + ahead, 0, 2);
        tile(rows, panels, dtype, product, a, b, c, c_stride);
    }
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

/* Nearly all the work comes this way. With its steps known, its loop is little but loads and multiply-adds, which
 * counts when the core is shared with another thread. */
static void strip_of_block(const struct product *product, size_t first_row)
{
    struct product known = *product;
    known.a.step = 1;
    known.b.step = LANES;
    strip(TILE_ROWS, DTYPE_F32, &known, first_row);
}

static strip_kernel *const strips[][TILE_ROWS] = {
    [DTYPE_F32] = {EACH_HEIGHT(STRIP_NAME, DTYPE_F32)},
    [DTYPE_BF16] = {EACH_HEIGHT(STRIP_NAME, DTYPE_BF16)},
    [DTYPE_F16] = {EACH_HEIGHT(STRIP_NAME, DTYPE_F16)},
};

static void run_strip(const struct product *product, size_t first_row, size_t rows)
{
    if (rows == TILE_ROWS && product->b.dtype == DTYPE_F32 && product->a.step == 1 && product->b.step == LANES)
        strip_of_block(product, first_row);
    else
        strips[product->b.dtype][rows - 1](product, first_row);
}

void product_in_place(const struct product *product)
{
    /* Strips of nearly equal height: a last one of a row or two would leave the multipliers idle. */
    size_t row = 0;
    for (size_t left = CEIL_DIV(product->rows, TILE_ROWS); left > 0; left--) {
        size_t rows = CEIL_DIV(product->rows - row, left);
        run_strip(product, row, rows);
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
    bool by_panel = !b->transposed && b->step == LANES; /* either way, b is read in the order in which it lies */
    for (size_t outer = 0; outer < (by_panel ? block->columns : block->depth); outer += LANES) {
        for (size_t inner = 0; inner < (by_panel ? block->depth : block->columns); inner += LANES) {
            size_t k0 = by_panel ? inner : outer, column = by_panel ? outer : inner;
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

/* Has part `index` of `parts` of a block of packed weights fetched from memory, to be there when it is laid out. */
static void fetch_ahead(const struct right *b, const struct block *block, size_t index, size_t parts)
{
    size_t item = dtype_size(b->dtype), runs = CEIL_DIV(b->transposed ? block->depth : block->columns, LANES);
    size_t lines = (b->transposed ? block->columns : block->depth) * LANES * item / CACHE_LINE;
    size_t first_panel = (b->transposed ? block->first_k : block->first_column) / LANES;
    const char *start =
        (const char *)b->data +
        (first_panel * b->panel_stride + (b->transposed ? block->first_column : block->first_k) * LANES) * item;
    for (size_t run = 0; run < runs; run++)
        for (size_t line = lines * index / parts; line < lines * (index + 1) / parts; line++)
            __builtin_prefetch(start + run * b->panel_stride * item + line * CACHE_LINE, 0, 1);
}

/* The product cut into rectangles of c, one for each task. */
struct job {
    const struct cpu *cpu;
    const struct product *product;
    size_t rows, depth;  /* of a rectangle, and of the blocks that it is computed in */
    size_t across, unit; /* rectangles in a row of them, which share out the columns so many at a time */
    size_t threads;
};

static size_t column_of(const struct job *job, size_t place)
{
    size_t columns = job->product->columns;
    return MIN(place * CEIL_DIV(columns, job->unit) / job->across * job->unit, columns);
}

static struct product rectangle(const struct job *job, size_t index, size_t *first_column)
{
    struct product part = *job->product;
    size_t first_row = index / job->across * job->rows;
    *first_column = column_of(job, index % job->across);
    part.rows = MIN(job->rows, part.rows - first_row);
    part.columns = column_of(job, index % job->across + 1) - *first_column;
    part.a.data += first_row * part.a.row_stride;
    part.c += first_row * part.c_stride + *first_column;
    return part;
}

/* For rows [first, end) of the product, and some of its columns. */
static void add_addends(const struct product *product, size_t first, size_t end, size_t first_column, size_t columns)
{
    for (size_t i = 0; i < product->addend_count && product->addends[i].first_row < end; i++) {
        const struct addend *addend = &product->addends[i];
        size_t top = MAX(first, addend->first_row), bottom = MIN(end, addend->first_row + addend->rows);
        if (top >= bottom)
            continue;
        struct product part = {bottom - top,      columns,         addend->depth,
                               addend->a,         addend->b,       product->c + top * product->c_stride + first_column,
                               product->c_stride, PRODUCT_CONTINUE};
        part.a.data += (top - addend->first_row) * part.a.row_stride;
        part.b.data = (const float *)part.b.data + first_column / LANES * part.b.panel_stride;
        product_in_place(&part);
    }
}

static void streamed_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct job *job = context;
    size_t first_column = column_of(job, begin);
    struct product part = *job->product;
    part.columns = column_of(job, end) - first_column;
    for (size_t i = begin, column; i < end; i++) {
        struct product some = rectangle(job, i, &column);
        some.b.data = (const char *)some.b.data + column / LANES * some.b.panel_stride * dtype_size(some.b.dtype);
        product_in_place(&some);
    }
    add_addends(job->product, 0, part.rows, first_column, part.columns);
}

/* The block that this thread will most likely lay out after this one. It has no columns if there is none. */
static struct block next_block(const struct job *job, size_t index, const struct block *block)
{
    const struct product *product = job->product;
    struct block next = *block;
    next.first_k += block->depth;
    size_t place = index % job->across + (next.first_k == product->depth ? job->threads : 0);
    next.first_k %= product->depth;
    next.depth = MIN(job->depth, product->depth - next.first_k);
    next.first_column = column_of(job, place);
    next.columns = product->b.padded ? column_of(job, place + 1) - next.first_column : 0;
    return next;
}

static void multiply_block(const struct job *job, size_t index, const struct product *part, const struct block *block)
{
    struct block next = next_block(job, index, block);
    size_t first_row = index / job->across * job->rows, count = CEIL_DIV(part->rows, TILE_ROWS);
    for (size_t done = 0, row = 0; done < count; done++) {
        size_t rows = CEIL_DIV(part->rows - row, count - done);
        run_strip(part, row, rows);
        if (block->first_k + block->depth == job->product->depth)
            add_addends(job->product, first_row + row, first_row + row + rows, block->first_column, block->columns);
        fetch_ahead(&job->product->b, &next, done, count);
        row += rows;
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
            multiply_block(job, i, &part, &block);
            part.a.data += block.depth * part.a.step;
            part.mode = b->transposed || part.mode == PRODUCT_ADD ? PRODUCT_ADD : PRODUCT_CONTINUE;
        }
    }
}

static void run_streamed(struct cpu *cpu, const struct product *product, size_t threads)
{
    struct job job = {
        cpu, product, product->rows, product->depth, CEIL_DIV(product->columns, STREAMED_COLUMNS), STREAMED_COLUMNS};
    thread_pool_run(cpu->pool, job.across, threads == 1 ? job.across : CEIL_DIV(job.across, 8 * threads), streamed_task,
                    &job);
}

static void run_blocked(struct cpu *cpu, const struct product *product, size_t threads)
{
    const size_t tile_columns = (size_t)ACCUMULATORS / TILE_ROWS * LANES;
    struct job job = {.cpu = cpu, .product = product, .unit = MIN(tile_columns, (size_t)2 * LANES), .threads = threads};
    job.depth = ROUND_UP(
        CEIL_DIV(product->depth, CEIL_DIV(product->depth, product->a.step == 1 ? BLOCK_DEPTH : TRANSPOSED_DEPTH)),
        LANES);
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

    job.rows = ROUND_UP(CEIL_DIV(product->rows, down), TILE_ROWS);
    job.across = across;
    size_t count = job.across * CEIL_DIV(product->rows, job.rows);
    thread_pool_run(cpu->pool, count, threads == 1 ? count : 1, blocked_task, &job);
}

static void run_whole(struct cpu *cpu, const struct product *product)
{
    size_t work = product->rows * product->columns * product->depth;
    if (work == 0)
        return;
    size_t threads = MIN((size_t)thread_pool_threads(cpu->pool), CEIL_DIV(work, TASK_MULTIPLY_ADDS));
    bool whole_panels = product->b.padded || product->columns % LANES == 0;
    if (product->rows <= FEW_ROWS && whole_panels && !product->b.transposed)
        run_streamed(cpu, product, threads);
    else
        run_blocked(cpu, product, threads);
}

void product_run(struct cpu *cpu, const struct product *product)
{
    if (product->columns % LANES == 0) {
        run_whole(cpu, product);
        return;
    }
    /* The addends cannot be read where they lie, and so get runs of their own. */
    struct product part = *product;
    part.addend_count = 0;
    run_whole(cpu, &part);
    for (size_t i = 0; i < product->addend_count; i++) {
        const struct addend *addend = &product->addends[i];
        run_whole(cpu, &(struct product){addend->rows, part.columns, addend->depth, addend->a, addend->b,
                                         part.c + addend->first_row * part.c_stride, part.c_stride, PRODUCT_CONTINUE});
    }
}
