/* The matmul kernel, blocked for the caches in the manner of BLIS. matmul.h states the order of summation. From the
 * innermost level outwards:
 *
 *     tile       up to TILE_ROWS rows and MAX_TILE_PANELS panels of c, whose sums stay in registers
 *     strip      a row of tiles; its rows of a stay in the level 1 cache while the panels of b pass by
 *     block      a range of b's depth and columns, which stays in the level 2 cache for all strips
 *     rectangle  a range of c's rows and columns, which one thread computes
 *
 * There are two paths. With many rows ("blocked"), each block is first packed into fp32 panels, so a weight is
 * converted once for all strips. With few rows ("streamed"), as in decoding, memory bandwidth is the limit, so the
 * weights are read where they are and converted in registers. quantized.c has both conversions for quantized weights.
 */
#include "kernels/cpu/ops/matmul.h"

#include "base/progress.h"
#include "kernels/cpu/ops/quantized.h"
#include "kernels/cpu/weights.h"

#define TILE_ROWS 6
#define MAX_TILE_PANELS 4
#define MAX_STREAMED_ROWS 24
#define STREAMED_COLUMNS ((size_t)MAX_TILE_PANELS * LANES)
#define B_PREFETCH_BYTES 1024 /* how far ahead a tile prefetches 16-bit weights */
#define BLOCK_DEPTH 576
#define TRANSPOSED_BLOCK_DEPTH 128 /* smaller, since a transposed a must stay in the level 1 cache in full */
#define CACHE_LINE 64
#define A_PREFETCH_FLOATS 96 /* how much of each of the next strip's rows to prefetch with each tile */

#define BLOCK_COLUMNS 512
#define WIDENED_COLUMNS 128      /* of a transposed quantized block, at a time */
#define TASK_MULTIPLY_ADDS 16384 /* the minimum work that is worth another thread */

/* Computes one tile. `rows`, `panels` and `dtype` are constants at each call, so the compiler generates an unrolled
 * kernel for each combination. */
INLINE void tile(const size_t rows, const size_t panels, const enum dtype dtype, const struct matmul *matmul,
                 const float *a, const char *b, float *c, size_t c_stride)
{
    const size_t row_stride = matmul->a.row_stride, a_k_stride = matmul->a.k_stride;
    const size_t panel_stride = matmul->b.panel_stride, b_k_bytes = matmul->b.k_stride * dtype_size(dtype);
    vec sums[TILE_ROWS][MAX_TILE_PANELS];
    UNROLLED
    for (size_t r = 0; r < rows; r++) {
        UNROLLED
        for (size_t p = 0; p < panels; p++) {
            sums[r][p] = matmul->mode == MATMUL_CONTINUE ? vec_load(c + r * c_stride + p * LANES) : vec_zero();
            __builtin_prefetch(c + r * c_stride + (panels + p) * LANES, 1);
        }
    }
    UNROLLED_IN_PART
    for (size_t k = matmul->depth; k > 0; k--, a += a_k_stride, b += b_k_bytes) {
        UNROLLED
        for (size_t p = 0; p < panels; p++) {
            if (dtype != DTYPE_F32)
                __builtin_prefetch(b + p * panel_stride * dtype_size(dtype) + B_PREFETCH_BYTES);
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
            vec_store(to, matmul->mode == MATMUL_ADD ? vec_add(vec_load(to), sums[r][p]) : sums[r][p]);
        }
    }
}

/* Computes `rows` rows of c across all columns: first in the widest tiles that fit, and then in narrower ones. */
INLINE void strip(const size_t rows, const enum dtype dtype, const struct matmul *matmul, size_t first_row)
{
    /* With fewer rows, a tile takes more panels, to keep enough independent multiply-adds in flight. */
    const size_t panels = ACCUMULATORS / rows >= MAX_TILE_PANELS ? MAX_TILE_PANELS : ACCUMULATORS / rows >= 2 ? 2 : 1;
    const size_t panel_bytes = matmul->b.panel_stride * dtype_size(dtype), c_stride = matmul->c_stride;
    const float *a = matmul->a.data + first_row * matmul->a.row_stride;
    const char *b = matmul->b.data;
    float *c = matmul->c + first_row * c_stride;
    size_t left = matmul->columns;
    for (size_t ahead = 0; left >= panels * LANES;
         left -= panels * LANES, b += panels * panel_bytes, c += panels * LANES) {
        /* Each tile prefetches a little of the next strip's rows of a. */
        for (size_t end = MIN(ahead + A_PREFETCH_FLOATS, matmul->a.k_stride == 1 ? matmul->depth : 0);
             rows == TILE_ROWS && ahead < end; ahead += LANES)
            UNROLLED
        for (size_t r = 0; r < rows; r++)
            __builtin_prefetch(a + (rows + r) * matmul->a.row_stride + ahead, 0, 2);
        tile(rows, panels, dtype, matmul, a, b, c, c_stride);
    }
    for (; panels > 2 && left >= (size_t)2 * LANES;
         left -= (size_t)2 * LANES, b += 2 * panel_bytes, c += (size_t)2 * LANES)
        tile(rows, 2, dtype, matmul, a, b, c, c_stride);
    for (; left > 0; left -= MIN(left, LANES), b += panel_bytes, c += LANES) {
        float edge[TILE_ROWS][LANES];
        for (size_t r = 0; r < rows && matmul->mode != MATMUL_SET; r++)
            vec_store(edge[r], vec_load_partial(c + r * c_stride, left));
        tile(rows, 1, dtype, matmul, a, b, edge[0], LANES);
        for (size_t r = 0; r < rows; r++)
            vec_store_partial(c + r * c_stride, left, vec_load(edge[r]));
    }
}

typedef void strip_kernel(const struct matmul *matmul, size_t first_row);

#define STRIP(rows, dtype)                                                            \
    static void strip_##rows##_##dtype(const struct matmul *matmul, size_t first_row) \
    {                                                                                 \
        strip(rows, dtype, matmul, first_row);                                        \
    }
#define STRIP_NAME(rows, dtype) strip_##rows##_##dtype,
#define EACH_HEIGHT(X, dtype) X(1, dtype) X(2, dtype) X(3, dtype) X(4, dtype) X(5, dtype) X(6, dtype)

EACH_HEIGHT(STRIP, DTYPE_F32)
EACH_HEIGHT(STRIP, DTYPE_BF16)
EACH_HEIGHT(STRIP, DTYPE_F16)

/* The strip kernel for a row-major a and a packed fp32 block, which does nearly all the work. With the strides known at
 * compile time, its loop is almost only loads and multiply-adds, which matters when two hardware threads share the
 * core. */
static void strip_of_packed_block(const struct matmul *matmul, size_t first_row)
{
    struct matmul specialized = *matmul;
    specialized.a.k_stride = 1;
    specialized.b.k_stride = LANES;
    strip(TILE_ROWS, DTYPE_F32, &specialized, first_row);
}

static strip_kernel *const strips[][TILE_ROWS] = {
    [DTYPE_F32] = {EACH_HEIGHT(STRIP_NAME, DTYPE_F32)},
    [DTYPE_BF16] = {EACH_HEIGHT(STRIP_NAME, DTYPE_BF16)},
    [DTYPE_F16] = {EACH_HEIGHT(STRIP_NAME, DTYPE_F16)},
};

static void run_strip(const struct matmul *matmul, size_t first_row, size_t rows)
{
    if (rows == TILE_ROWS && matmul->b.dtype == DTYPE_F32 && matmul->a.k_stride == 1 && matmul->b.k_stride == LANES)
        strip_of_packed_block(matmul, first_row);
    else
        strips[matmul->b.dtype][rows - 1](matmul, first_row);
}

void matmul_serial(const struct matmul *matmul)
{
    /* The strips get nearly equal heights, because a last strip of one or two rows would leave the FMA units idle. */
    size_t row = 0;
    for (size_t left = CEIL_DIV(matmul->rows, TILE_ROWS); left > 0; left--) {
        size_t rows = CEIL_DIV(matmul->rows - row, left);
        run_strip(matmul, row, rows);
        row += rows;
    }
    progress_advance(); /* one task of attention can take minutes, and consists of these products */
}

/* Loads the vector at index k of one panel of b as it is stored, ignoring `transposed`. Unless b is padded, it reads no
 * more than `left` elements. */
INLINE vec load_b(const enum dtype dtype, const struct matmul_b *b, size_t panel, size_t k, size_t left)
{
    size_t index = panel * b->panel_stride + k * b->k_stride;
    if (dtype == DTYPE_F32 && !b->padded)
        return vec_load_partial((const float *)b->data + index, left);
    return vec_load_as(dtype, b->data, index);
}

/* A block of b, and the thread's buffer into which it is packed. `first_k` and `first_column` are multiples of
 * LANES. */
struct block {
    size_t first_k, depth, first_column, columns;
    float *panels; /* [columns / LANES][ROUND_UP(depth, LANES)][LANES] */
};

/* Copies a block of b into block->panels as fp32, and transposes it if b is transposed. */
INLINE void pack_block(const enum dtype dtype, const struct matmul_b *b, const struct block *block)
{
    const size_t panel_floats = ROUND_UP(block->depth, LANES) * LANES;
    bool by_panel = !b->transposed && b->k_stride == LANES; /* the loop order that reads b sequentially */
    for (size_t outer = 0; outer < (by_panel ? block->columns : block->depth); outer += LANES) {
        for (size_t inner = 0; inner < (by_panel ? block->depth : block->columns); inner += LANES) {
            size_t k0 = by_panel ? inner : outer, column = by_panel ? outer : inner;
            float *to = block->panels + column / LANES * panel_floats + k0 * LANES;
            size_t k = block->first_k + k0, n = block->first_column + column;
            size_t depth = MIN(block->depth - k0, LANES), columns = MIN(block->columns - column, LANES);
            if (!b->transposed) {
                for (size_t i = 0; i < depth; i++)
                    vec_store(to + i * LANES, load_b(dtype, b, n / LANES, k + i, columns));
                continue;
            }
            float square[LANES][LANES];
            for (size_t i = 0; i < LANES; i++)
                vec_store(square[i], i < columns ? load_b(dtype, b, k / LANES, n + i, depth) : vec_zero());
            transpose_square(square[0], LANES, to, LANES);
        }
    }
}

static void pack_quantized_block(const struct matmul_b *b, const struct block *block)
{
    const size_t panel_floats = ROUND_UP(block->depth, LANES) * LANES;
    if (!b->transposed) {
        struct quantized_block part = {block->first_column / LANES, CEIL_DIV(block->columns, LANES), block->first_k,
                                       block->depth};
        quantized_widen(b->quantized, part, block->panels, panel_floats);
        return;
    }
    _Alignas(CACHE_LINE) float widened[WIDENED_COLUMNS][LANES] = {0};
    for (size_t k = 0; k < block->depth; k += LANES) {
        for (size_t first = 0; first < block->columns; first += WIDENED_COLUMNS) {
            struct quantized_block part = {(block->first_k + k) / LANES, 1, block->first_column + first,
                                           MIN(block->columns - first, WIDENED_COLUMNS)};
            quantized_widen(b->quantized, part, widened[0], 0);
            for (size_t i = 0; i < part.inputs; i += LANES)
                transpose_square(widened[i], LANES, block->panels + (first + i) / LANES * panel_floats + k * LANES,
                                 LANES);
        }
    }
}

static size_t panel_bytes_of(const struct matmul_b *b)
{
    return b->quantized ? panel_bytes(b->quantized) : b->panel_stride * dtype_size(b->dtype);
}

/* Returns where an input's weights are within a panel of packed weights. */
static size_t offset_in_panel(const struct matmul_b *b, size_t input)
{
    const struct quantization *quantization = b->quantized ? &b->quantized->quantization : NULL;
    return quantization ? panel_step_offset(quantization, (size_t)quantization->offset + input)
                        : input * LANES * dtype_size(b->dtype);
}

/* Prefetches part `index` out of `parts` of a block of packed weights, so that packing finds it in the cache. */
static void prefetch_block(const struct matmul_b *b, const struct block *block, size_t index, size_t parts)
{
    size_t first_panel = (b->transposed ? block->first_k : block->first_column) / LANES, stride = panel_bytes_of(b);
    size_t panels = CEIL_DIV(b->transposed ? block->depth : block->columns, LANES);
    size_t first_input = b->transposed ? block->first_column : block->first_k, offset = offset_in_panel(b, first_input);
    size_t lines =
        (offset_in_panel(b, first_input + (b->transposed ? block->columns : block->depth)) - offset) / CACHE_LINE;
    const char *start = (const char *)b->data + first_panel * stride + offset;
    for (size_t panel = 0; panel < panels; panel++)
        for (size_t line = lines * index / parts; line < lines * (index + 1) / parts; line++)
            __builtin_prefetch(start + panel * stride + line * CACHE_LINE, 0, 1);
}

/* A matmul whose c is divided into a grid of rectangles, which are numbered row by row. */
struct grid {
    const struct cpu *cpu;
    const struct matmul *matmul;
    size_t rows, depth;               /* the rows of a rectangle, and the depth of a block */
    size_t column_parts, column_unit; /* rectangles across c; they start at multiples of column_unit */
    size_t threads;
};

static size_t first_column_of(const struct grid *grid, size_t column_part)
{
    size_t columns = grid->matmul->columns;
    return MIN(column_part * CEIL_DIV(columns, grid->column_unit) / grid->column_parts * grid->column_unit, columns);
}

/* Returns the matmul for rectangle `index`, and sets *first_column. Its b is not yet offset to that column. */
static struct matmul rectangle(const struct grid *grid, size_t index, size_t *first_column)
{
    struct matmul part = *grid->matmul;
    size_t first_row = index / grid->column_parts * grid->rows;
    *first_column = first_column_of(grid, index % grid->column_parts);
    part.rows = MIN(grid->rows, part.rows - first_row);
    part.columns = first_column_of(grid, index % grid->column_parts + 1) - *first_column;
    part.a.data += first_row * part.a.row_stride;
    part.c += first_row * part.c_stride + *first_column;
    return part;
}

/* Applies the addends to rows [first, end) of c, in `columns` columns from `first_column` on. */
static void add_addends(const struct matmul *matmul, size_t first, size_t end, size_t first_column, size_t columns)
{
    for (size_t i = 0; i < matmul->addend_count && matmul->addends[i].first_row < end; i++) {
        const struct matmul_addend *addend = &matmul->addends[i];
        size_t top = MAX(first, addend->first_row), bottom = MIN(end, addend->first_row + addend->rows);
        if (top >= bottom)
            continue;
        struct matmul part = {bottom - top,     columns,        addend->depth,
                              addend->a,        addend->b,      matmul->c + top * matmul->c_stride + first_column,
                              matmul->c_stride, MATMUL_CONTINUE};
        part.a.data += (top - addend->first_row) * part.a.row_stride;
        part.b.data = (const float *)part.b.data + first_column / LANES * part.b.panel_stride;
        matmul_serial(&part);
    }
}

static void streamed_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct grid *grid = argument;
    size_t first_column = first_column_of(grid, begin);
    struct matmul part = *grid->matmul;
    part.columns = first_column_of(grid, end) - first_column;
    for (size_t i = begin, column; i < end; i++) {
        struct matmul rect = rectangle(grid, i, &column);
        rect.b.data = (const char *)rect.b.data + column / LANES * panel_bytes_of(&rect.b);
        if (rect.b.quantized)
            quantized_multiply(&rect, column / LANES);
        else
            matmul_serial(&rect);
    }
    add_addends(grid->matmul, 0, part.rows, first_column, part.columns);
}

/* Predicts which block this thread will pack after `block`. The result has no columns if there is nothing to
 * prefetch. */
static struct block next_block(const struct grid *grid, size_t index, const struct block *block)
{
    const struct matmul *matmul = grid->matmul;
    struct block next = *block;
    next.first_k += block->depth;
    size_t column_part = index % grid->column_parts + (next.first_k == matmul->depth ? grid->threads : 0);
    next.first_k %= matmul->depth;
    next.depth = MIN(grid->depth, matmul->depth - next.first_k);
    next.first_column = first_column_of(grid, column_part);
    next.columns = matmul->b.padded ? first_column_of(grid, column_part + 1) - next.first_column : 0;
    return next;
}

static bool row_is_zero(const float *x, size_t count)
{
    int nonzero = 0;
    for (size_t i = 0; i < count; i++)
        nonzero |= x[i] != 0;
    return !nonzero;
}

/* If a strip's rows of a are all zero, this gives c its result without multiplying, and returns true. */
static bool skip_zero_strip(const struct matmul *matmul, size_t first_row, size_t rows)
{
    for (size_t row = first_row; row < first_row + rows; row++) {
        const float *a = matmul->a.data + row * matmul->a.row_stride;
        if (a[0] != 0 || !row_is_zero(a, matmul->depth))
            return false;
    }
    for (size_t row = first_row; matmul->mode == MATMUL_SET && row < first_row + rows; row++)
        memset(matmul->c + row * matmul->c_stride, 0, matmul->columns * sizeof(float));
    return true;
}

/* Multiplies a rectangle's strips by one packed block. After a rectangle's last block, each strip gets its addends. */
static void multiply_block(const struct grid *grid, size_t index, const struct matmul *part, const struct block *block)
{
    struct block next = next_block(grid, index, block);
    size_t first_row = index / grid->column_parts * grid->rows, count = CEIL_DIV(part->rows, TILE_ROWS);
    for (size_t done = 0, row = 0; done < count; done++) {
        size_t rows = CEIL_DIV(part->rows - row, count - done);
        if (!part->has_zero_rows || !skip_zero_strip(part, row, rows))
            run_strip(part, row, rows);
        if (block->first_k + block->depth == grid->matmul->depth)
            add_addends(grid->matmul, first_row + row, first_row + row + rows, block->first_column, block->columns);
        prefetch_block(&grid->matmul->b, &next, done, count);
        row += rows;
    }
    progress_advance(); /* with one thread, the whole matmul is one task */
}

static void blocked_task(const void *argument, size_t begin, size_t end, int thread)
{
    const struct grid *grid = argument;
    const struct matmul_b *b = &grid->matmul->b;
    struct block block = {.panels = grid->cpu->blocks + (size_t)thread * grid->cpu->block_floats};
    for (size_t i = begin; i < end; i++) {
        struct matmul part = rectangle(grid, i, &block.first_column);
        block.columns = part.columns;
        for (block.first_k = 0; block.first_k < grid->matmul->depth; block.first_k += block.depth) {
            part.depth = block.depth = MIN(grid->depth, grid->matmul->depth - block.first_k);
            if (b->quantized)
                pack_quantized_block(b, &block);
            else if (b->dtype == DTYPE_BF16)
                pack_block(DTYPE_BF16, b, &block);
            else if (b->dtype == DTYPE_F16)
                pack_block(DTYPE_F16, b, &block);
            else
                pack_block(DTYPE_F32, b, &block);
            part.b = matmul_b_panels(block.panels, DTYPE_F32, ROUND_UP(block.depth, LANES));
            multiply_block(grid, i, &part, &block);
            part.a.data += block.depth * part.a.k_stride;
            part.mode = b->transposed || part.mode == MATMUL_ADD ? MATMUL_ADD : MATMUL_CONTINUE;
        }
    }
}

static void run_streamed(struct cpu *cpu, const struct matmul *matmul, size_t threads)
{
    struct grid grid = {
        cpu, matmul, matmul->rows, matmul->depth, CEIL_DIV(matmul->columns, STREAMED_COLUMNS), STREAMED_COLUMNS};
    thread_pool_run(cpu->thread_pool, grid.column_parts,
                    threads == 1 ? grid.column_parts : CEIL_DIV(grid.column_parts, 8 * threads), streamed_task, &grid);
}

/* Returns a grid with at least as many rectangles as `threads`, if c is large enough. */
static struct grid blocked_grid(const struct cpu *cpu, const struct matmul *matmul, size_t threads)
{
    const size_t tile_columns = (size_t)ACCUMULATORS / TILE_ROWS * LANES;
    struct grid grid = {
        .cpu = cpu, .matmul = matmul, .column_unit = MIN(tile_columns, (size_t)2 * LANES), .threads = threads};
    grid.depth =
        ROUND_UP(CEIL_DIV(matmul->depth,
                          CEIL_DIV(matmul->depth, matmul->a.k_stride == 1 ? BLOCK_DEPTH : TRANSPOSED_BLOCK_DEPTH)),
                 LANES);
    size_t max_columns = MIN(cpu->block_floats / grid.depth, BLOCK_COLUMNS) / tile_columns * tile_columns;
    size_t column_parts = CEIL_DIV(matmul->columns, max_columns), row_parts = 1;

    /* Split further until the rectangles divide evenly among the threads. Each split has a cost: splitting the columns
     * reads a once more, and splitting the rows packs b once more. */
    while (column_parts * row_parts % threads != 0 && column_parts * row_parts < 8 * threads) {
        bool can_cut_columns = matmul->columns / (column_parts + 1) >= tile_columns;
        bool can_cut_rows = matmul->rows / (row_parts + 1) >= MAX_STREAMED_ROWS;
        if (can_cut_columns && (!can_cut_rows || 4 * matmul->columns / column_parts >= matmul->rows / row_parts))
            column_parts++;
        else if (can_cut_rows)
            row_parts++;
        else
            break;
    }

    grid.rows = ROUND_UP(CEIL_DIV(matmul->rows, row_parts), TILE_ROWS);
    grid.column_parts = column_parts;
    return grid;
}

static void run_blocked(struct cpu *cpu, const struct matmul *matmul, size_t threads)
{
    struct grid grid = blocked_grid(cpu, matmul, threads);
    size_t count = grid.column_parts * CEIL_DIV(matmul->rows, grid.rows);
    thread_pool_run(cpu->thread_pool, count, threads == 1 ? count : 1, blocked_task, &grid);
}

void matmul_in_task(const struct cpu *cpu, const struct matmul *matmul, int thread)
{
    struct grid grid = blocked_grid(cpu, matmul, 1);
    blocked_task(&grid, 0, grid.column_parts, thread);
}

static void choose_and_run(struct cpu *cpu, const struct matmul *matmul)
{
    size_t work = matmul->rows * matmul->columns * matmul->depth;
    if (work == 0)
        return;
    size_t threads = MIN((size_t)thread_pool_threads(cpu->thread_pool), CEIL_DIV(work, TASK_MULTIPLY_ADDS));
    bool panels_readable = matmul->b.padded || matmul->columns % LANES == 0;
    if (matmul->rows <= MAX_STREAMED_ROWS && panels_readable && !matmul->b.transposed)
        run_streamed(cpu, matmul, threads);
    else
        run_blocked(cpu, matmul, threads);
}

void matmul_parallel(struct cpu *cpu, const struct matmul *matmul)
{
    if (matmul->columns % LANES == 0) {
        choose_and_run(cpu, matmul);
        return;
    }
    /* An addend's b is not padded, so its partial last panel cannot be read in place. Each addend becomes a matmul of
     * its own, which packs it. */
    struct matmul part = *matmul;
    part.addend_count = 0;
    choose_and_run(cpu, &part);
    for (size_t i = 0; i < matmul->addend_count; i++) {
        const struct matmul_addend *addend = &matmul->addends[i];
        choose_and_run(cpu,
                       &(struct matmul){addend->rows, part.columns, addend->depth, addend->a, addend->b,
                                        part.c + addend->first_row * part.c_stride, part.c_stride, MATMUL_CONTINUE});
    }
}
