#include "kernels/cpu/ops/dots.h"

#include "kernels/cpu/ops/simd.h"

#define TILE_COLUMNS (ACCUMULATORS >= 16 ? 4 : 2)
#define TILE_ROWS (ACCUMULATORS / TILE_COLUMNS)

typedef float square[LANES][LANES]; /* [column][chain] */

INLINE void add_terms(const size_t rows, vec sums[][TILE_COLUMNS], const float *a, size_t a_stride,
                      const float *const *b, size_t k, size_t left)
{
    UNROLLED
    for (size_t r = 0; r < rows; r++) {
        vec x = vec_load_some(a + r * a_stride + k, left);
        UNROLLED
        for (size_t j = 0; j < TILE_COLUMNS; j++)
            sums[r][j] = vec_fma(x, vec_load_some(b[j] + k, left), sums[r][j]);
    }
}

/* Columns past the last are computed as that one again. */
INLINE void tile(const size_t rows, const struct dots *dots, const float *a, size_t first_column, square *chains)
{
    vec sums[TILE_ROWS][TILE_COLUMNS];
    const float *b[TILE_COLUMNS];
    UNROLLED
    for (size_t j = 0; j < TILE_COLUMNS; j++) {
        b[j] = dots->b + MIN(first_column + j, dots->columns - 1) * dots->b_stride;
        UNROLLED
        for (size_t r = 0; r < rows; r++)
            sums[r][j] = vec_zero();
    }
    size_t k = 0;
    for (; k + LANES <= dots->depth; k += LANES)
        add_terms(rows, sums, a, dots->a_stride, b, k, LANES);
    if (k < dots->depth)
        add_terms(rows, sums, a, dots->a_stride, b, k, dots->depth - k);
    UNROLLED
    for (size_t r = 0; r < rows; r++) {
        UNROLLED
        for (size_t j = 0; j < TILE_COLUMNS; j++)
            vec_store(chains[r][first_column % LANES + j], sums[r][j]);
    }
}

/* So many rows of up to LANES columns. */
INLINE void strip(const size_t rows, const struct dots *dots, size_t first_row, size_t first_column)
{
    square chains[TILE_ROWS], turned;
    size_t columns = MIN(dots->columns - first_column, LANES);
    if (columns < LANES)
        memset(chains, 0, rows * sizeof(square));
    for (size_t column = 0; column < columns; column += TILE_COLUMNS)
        tile(rows, dots, dots->a + first_row * dots->a_stride, first_column + column, chains);
    for (size_t r = 0; r < rows; r++) {
        transpose_square(chains[r][0], LANES, turned[0], LANES);
        vec sum = vec_load(turned[0]);
        for (size_t chain = 1; chain < LANES; chain++)
            sum = vec_add(sum, vec_load(turned[chain]));
        vec_store_some(dots->c + (first_row + r) * dots->c_stride + first_column, columns,
                       vec_mul(sum, vec_splat(dots->scale)));
    }
}

static void dots_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct dots *dots = context;
    size_t down = CEIL_DIV(dots->rows, TILE_ROWS);
    for (size_t task = begin; task < end; task++) {
        size_t row = task % down * TILE_ROWS, column = task / down * LANES;
        if (row + TILE_ROWS <= dots->rows)
            strip(TILE_ROWS, dots, row, column);
        else
            for (; row < dots->rows; row++)
                strip(1, dots, row, column);
    }
}

void dots_run(struct cpu *cpu, const struct dots *dots)
{
    size_t count = CEIL_DIV(dots->rows, TILE_ROWS) * CEIL_DIV(dots->columns, LANES);
    thread_pool_run(cpu->pool, count, CEIL_DIV(count, (size_t)thread_pool_threads(cpu->pool)), dots_task, dots);
}
