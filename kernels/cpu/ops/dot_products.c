#include "kernels/cpu/ops/dot_products.h"

#include "kernels/cpu/ops/simd.h"

#define TILE_COLUMNS (ACCUMULATORS >= 16 ? 4 : 2)
#define TILE_ROWS (ACCUMULATORS / TILE_COLUMNS)

typedef float square[LANES][LANES]; /* [column][lane]: the partial sums of LANES elements of c */

INLINE void add_terms(const size_t rows, vec sums[][TILE_COLUMNS], const float *a, size_t a_stride,
                      const float *const *b, size_t k, size_t left)
{
    UNROLLED
    for (size_t r = 0; r < rows; r++) {
        vec x = vec_load_partial(a + r * a_stride + k, left);
        UNROLLED
        for (size_t j = 0; j < TILE_COLUMNS; j++)
            sums[r][j] = vec_fma(x, vec_load_partial(b[j] + k, left), sums[r][j]);
    }
}

/* Computes the partial sums of `rows` x TILE_COLUMNS elements of c in registers. A column past the end repeats the last
 * column, to avoid a branch. */
INLINE void tile(const size_t rows, const struct dot_products *op, const float *a, size_t first_column, square *chains)
{
    vec sums[TILE_ROWS][TILE_COLUMNS];
    const float *b[TILE_COLUMNS];
    UNROLLED
    for (size_t j = 0; j < TILE_COLUMNS; j++) {
        b[j] = op->b + MIN(first_column + j, op->columns - 1) * op->b_stride;
        UNROLLED
        for (size_t r = 0; r < rows; r++)
            sums[r][j] = vec_zero();
    }
    size_t k = 0;
    for (; k + LANES <= op->depth; k += LANES)
        add_terms(rows, sums, a, op->a_stride, b, k, LANES);
    if (k < op->depth)
        add_terms(rows, sums, a, op->a_stride, b, k, op->depth - k);
    UNROLLED
    for (size_t r = 0; r < rows; r++) {
        UNROLLED
        for (size_t j = 0; j < TILE_COLUMNS; j++)
            vec_store(chains[r][first_column % LANES + j], sums[r][j]);
    }
}

/* Computes `rows` rows and up to LANES columns of c. The partial sums are transposed, so that one vector addition
 * serves all the columns. */
INLINE void strip(const size_t rows, const struct dot_products *op, size_t first_row, size_t first_column)
{
    square chains[TILE_ROWS], transposed;
    size_t columns = MIN(op->columns - first_column, LANES);
    if (columns < LANES)
        memset(chains, 0, rows * sizeof(square));
    for (size_t column = 0; column < columns; column += TILE_COLUMNS)
        tile(rows, op, op->a + first_row * op->a_stride, first_column + column, chains);
    for (size_t r = 0; r < rows; r++) {
        transpose_square(chains[r][0], LANES, transposed[0], LANES);
        vec sum = vec_load(transposed[0]);
        for (size_t chain = 1; chain < LANES; chain++)
            sum = vec_add(sum, vec_load(transposed[chain]));
        vec_store_partial(op->c + (first_row + r) * op->c_stride + first_column, columns,
                          vec_mul(sum, vec_splat(op->scale)));
    }
}

static void dot_products_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct dot_products *op = argument;
    size_t row_tiles = CEIL_DIV(op->rows, TILE_ROWS);
    for (size_t task = begin; task < end; task++) {
        size_t row = task % row_tiles * TILE_ROWS, column = task / row_tiles * LANES;
        if (row + TILE_ROWS <= op->rows)
            strip(TILE_ROWS, op, row, column);
        else
            for (; row < op->rows; row++)
                strip(1, op, row, column);
    }
}

void dot_products_run(struct cpu *cpu, const struct dot_products *op)
{
    size_t count = CEIL_DIV(op->rows, TILE_ROWS) * CEIL_DIV(op->columns, LANES);
    thread_pool_run(cpu->thread_pool, count, CEIL_DIV(count, (size_t)thread_pool_threads(cpu->thread_pool)),
                    dot_products_task, op);
}
