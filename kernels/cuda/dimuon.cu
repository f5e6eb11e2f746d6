/* The operations of the Dimuon optimizer. One launch covers a whole batch of matrices.
 *
 * The products are in fp32, and so do not use the tensor cores. At the usual LoRA ranks they are limited by memory
 * anyway. A block computes one tile of a product. In the other operations a warp takes a row or a part of one, or a
 * thread takes a column or a few elements. */
#include "kernels/cuda/kernel.cuh"

static size_t batch_bytes(struct matrix_batch batch)
{
    return matrix_batch_floats(batch) * sizeof(float);
}

INLINE float *matrix_of(struct matrix_batch batch, size_t matrix)
{
    return batch.data + matrix * matrix_batch_stride(batch);
}

/* Calls body(matrix, element, elements remaining) for every half vector of every matrix. */
template <class Body>
static void for_each_half_vector(struct device *device, struct matrix_batch batch, size_t bytes, Body body)
{
    size_t size = matrix_batch_stride(batch), vectors = CEIL_DIV(size, HALF_VEC);
    for_each(device, batch.count * vectors, bytes, [=] __device__(size_t item) {
        size_t element = item % vectors * HALF_VEC;
        body(item / vectors, element, (int)MIN(size - element, (size_t)HALF_VEC));
    });
}

/* These move the elements of a batch's matrix that are consecutive in the arrays, from number `element` there on. The
 * arrays may be in mapped memory, so it is they that are accessed in order if the matrix is transposed. */

INLINE void store_placed(struct matrix_batch batch, struct matrix_places places, size_t matrix, size_t element,
                         int remaining, const float *x)
{
    if (!places.transposed) {
        store_half_vector(matrix_of(batch, matrix) + element, remaining, x);
        return;
    }
    UNROLLED
    for (int i = 0; i < HALF_VEC; i++)
        if (i < remaining)
            matrix_of(batch, matrix)[matrix_places_index(places, batch, element + i)] = x[i];
}

INLINE void load_placed(float *x, struct matrix_batch batch, struct matrix_places places, size_t matrix, size_t element,
                        int remaining)
{
    if (!places.transposed) {
        load_half_vector(x, matrix_of(batch, matrix) + element, remaining);
        return;
    }
    UNROLLED
    for (int i = 0; i < HALF_VEC; i++)
        x[i] = i < remaining ? matrix_of(batch, matrix)[matrix_places_index(places, batch, element + i)] : 0;
}

static void update_momentum(struct device *device, const struct momentum_update *host_op)
{
    const struct momentum_update op = *host_op;
    for_each_half_vector(
        device, op.after, 6 * batch_bytes(op.after), [=] __device__(size_t matrix, size_t element, int remaining) {
            size_t index = op.places.starts[matrix] + element;
            float before[HALF_VEC], gradient[HALF_VEC], after[HALF_VEC], zeros[HALF_VEC] = {};
            load_half_vector(before, op.momentum + index, remaining);
            load_half_vector(gradient, op.gradient + index, remaining);
            UNROLLED
            for (int i = 0; i < HALF_VEC; i++)
                after[i] = fmaf(gradient[i] * op.gradient_scale, op.one_minus_beta1, before[i] * op.beta1);
            store_half_vector(op.momentum + index, remaining, after);
            store_half_vector(op.gradient + index, remaining, zeros);
            store_placed(op.before, op.places, matrix, element, remaining, before);
            store_placed(op.after, op.places, matrix, element, remaining, after);
        });
}

static void subtract(struct device *device, float *weights, struct matrix_places places, struct matrix_batch x)
{
    for_each_half_vector(device, x, 3 * batch_bytes(x), [=] __device__(size_t matrix, size_t element, int remaining) {
        float *at = weights + places.starts[matrix] + element, values[HALF_VEC], step[HALF_VEC];
        load_half_vector(values, at, remaining);
        load_placed(step, x, places, matrix, element, remaining);
        UNROLLED
        for (int i = 0; i < HALF_VEC; i++)
            values[i] -= step[i];
        store_half_vector(at, remaining, values);
    });
}

static size_t all_rows(struct matrix_batch x)
{
    return (size_t)x.count * x.rows;
}

static size_t all_columns(struct matrix_batch x)
{
    return (size_t)x.count * x.columns;
}

static size_t scales_bytes(struct matrix_batch x)
{
    return (all_rows(x) + all_columns(x)) * sizeof(float);
}

static void sum_rows(struct device *device, struct matrix_batch x, struct line_scales scales, double *sums)
{
    size_t bytes = batch_bytes(x) + (scales.rows ? scales_bytes(x) : 0) + all_rows(x) * sizeof *sums;
    for_each<WARP>(device, all_rows(x), bytes, [=] __device__(size_t row, int lane) {
        double sum = 0, row_scale = scales.rows ? scales.rows[row] : 1;
        for (int column = lane * VEC; column < x.columns; column += WARP * VEC) {
            float values[VEC], column_scales[VEC] = {};
            load_vector(values, x.data + row * x.columns + column, x.columns - column);
            if (scales.rows)
                load_vector(column_scales, scales.columns + row / x.rows * x.columns + column, x.columns - column);
            UNROLLED
            for (int i = 0; i < VEC; i++) {
                double scaled = (double)values[i] * (scales.rows ? column_scales[i] : 1);
                sum += scaled * scaled;
            }
        }
        sum = warp_reduce_sum(sum);
        if (lane == 0)
            sums[row] = sum * row_scale * row_scale;
    });
}

static void sum_columns(struct device *device, struct matrix_batch x, double *sums, double *largest)
{
    size_t sums_bytes = all_columns(x) * sizeof *sums;
    for_each(device, all_columns(x), batch_bytes(x) + sums_bytes, [=] __device__(size_t item) {
        const float *column = matrix_of(x, item / x.columns) + item % x.columns;
        double sum = 0;
        for (int row = 0; row < x.rows; row++) {
            double value = column[(size_t)row * x.columns];
            sum += value * value;
        }
        sums[item] = sum;
    });
    for_each<WARP>(device, x.count, sums_bytes + x.count * sizeof *largest, [=] __device__(size_t matrix, int lane) {
        double best = 0;
        for (int column = lane; column < x.columns; column += WARP)
            best = fmax(best, sums[matrix * x.columns + column]);
        best = warp_reduce_max(best);
        if (lane == 0)
            largest[matrix] = best;
    });
}

static void find_scales(struct device *device, struct matrix_batch x, const struct line_squares *host_squares,
                        struct line_scales out)
{
    const struct line_squares squares = *host_squares;
    size_t row_bytes = all_rows(x) * (squares.rows.ranks * sizeof(double) + sizeof(float));
    for_each<WARP>(device, x.count, row_bytes, [=] __device__(size_t matrix, int lane) {
        size_t first = matrix * x.rows + lane, end = (matrix + 1) * x.rows;
        double largest = 0;
        for (size_t row = first; row < end; row += WARP)
            largest = fmax(largest, rank_arrays_sum(squares.rows, row));
        largest = warp_reduce_max(largest);
        for (size_t row = first; row < end; row += WARP)
            out.rows[row] = dimuon_line_scale(rank_arrays_sum(squares.rows, row), largest);
    });
    for_each(device, all_columns(x), all_columns(x) * (sizeof(double) + sizeof(float)), [=] __device__(size_t column) {
        double largest = rank_arrays_max(squares.largest_columns, column / x.columns);
        out.columns[column] = dimuon_line_scale(squares.columns[column], largest);
    });
}

/* A warp of `normalize` takes at most this many columns of a row, for which it adds up the matrix's norm anew. */
constexpr int NORMALIZED_COLUMNS = 2048;

static void normalize(struct device *device, struct matrix_batch x, struct line_scales scales,
                      struct rank_arrays row_squares, float norm)
{
    int parts = CEIL_DIV(x.columns, NORMALIZED_COLUMNS);
    size_t bytes = 2 * batch_bytes(x) + scales_bytes(x) + all_rows(x) * row_squares.ranks * sizeof(double);
    for_each<WARP>(device, all_rows(x) * parts, bytes, [=] __device__(size_t item, int lane) {
        size_t row = item / parts, matrix = row / x.rows;
        double squares = 0;
        for (int i = lane; i < x.rows; i += WARP)
            squares += rank_arrays_sum(row_squares, matrix * x.rows + i);
        float root = dimuon_root_multiplier(warp_reduce_sum(squares), norm), row_scale = scales.rows[row] * root;
        int first = (int)(item % parts) * NORMALIZED_COLUMNS, end = MIN(first + NORMALIZED_COLUMNS, x.columns);
        for (int column = first + lane * HALF_VEC; column < end; column += WARP * HALF_VEC) {
            float *at = x.data + row * x.columns + column, values[HALF_VEC], column_scales[HALF_VEC];
            load_half_vector(values, at, end - column);
            load_half_vector(column_scales, scales.columns + matrix * x.columns + column, end - column);
            UNROLLED
            for (int i = 0; i < HALF_VEC; i++)
                values[i] = values[i] * row_scale * (column_scales[i] * root);
            store_half_vector(at, end - column, values);
        }
    });
}

/* A block multiplies square tiles, and each of its threads sums HALF_VEC x HALF_VEC elements of the result. */
constexpr int TILE = 32;
constexpr int THREADS_ACROSS = TILE / HALF_VEC;
constexpr int PRODUCT_THREADS = THREADS_ACROSS * THREADS_ACROSS;

/* With the padding, THREADS_ACROSS consecutive rows start in different banks. */
typedef float4 padded_tile[TILE][THREADS_ACROSS + 1];

struct product_tiles {
    padded_tile a, b;
};

enum product_kind { PRODUCT_PLAIN, PRODUCT_POLYNOMIAL, PRODUCT_GRAM };

/* For PRODUCT_GRAM, b is a, and `out` has a matrix for each term of each of a's. */
struct product {
    struct matrix_batch a, b, out;
    struct polynomial polynomial;
};

/* Copies the tile that starts at `from`. It gets zeros beyond the `rows` and `columns` that remain of the matrix. */
INLINE void load_tile(padded_tile &tile, const float *from, size_t stride, int rows, int columns)
{
    int across = threadIdx.x % THREADS_ACROSS, down = threadIdx.x / THREADS_ACROSS;
    UNROLLED
    for (int i = 0; i < HALF_VEC; i++) {
        int row = down + i * THREADS_ACROSS;
        float x[HALF_VEC];
        load_half_vector(x, from + row * stride + across * HALF_VEC, row < rows ? columns - across * HALF_VEC : 0);
        tile[row][across] = {x[0], x[1], x[2], x[3]};
    }
}

INLINE void unpack(float (&x)[HALF_VEC], float4 packed)
{
    x[0] = packed.x, x[1] = packed.y, x[2] = packed.z, x[3] = packed.w;
}

/* Adds a b to the thread's sums, or with TRANSPOSED a b'. A thread's rows are consecutive. So are its columns, unless b
 * is transposed: then they are THREADS_ACROSS apart, so that neighbouring threads read neighbouring rows of b. */
template <bool TRANSPOSED> INLINE void multiply_tiles(float (&sums)[HALF_VEC][HALF_VEC], const product_tiles &tiles)
{
    int across = threadIdx.x % THREADS_ACROSS, down = threadIdx.x / THREADS_ACROSS;
    UNROLLED
    for (int step = 0; step < THREADS_ACROSS; step++) {
        float a[HALF_VEC][HALF_VEC], b[HALF_VEC][HALF_VEC];
        UNROLLED
        for (int i = 0; i < HALF_VEC; i++) {
            unpack(a[i], tiles.a[down * HALF_VEC + i][step]);
            unpack(b[i],
                   TRANSPOSED ? tiles.b[across + i * THREADS_ACROSS][step] : tiles.b[step * HALF_VEC + i][across]);
        }
        UNROLLED
        for (int k = 0; k < HALF_VEC; k++) {
            UNROLLED
            for (int i = 0; i < HALF_VEC; i++) {
                UNROLLED
                for (int j = 0; j < HALF_VEC; j++)
                    sums[i][j] = fmaf(a[i][k], TRANSPOSED ? b[j][k] : b[k][j], sums[i][j]);
            }
        }
    }
}

/* Stores the thread's sums in the tile of `out` that starts at the given row and column. */
template <enum product_kind KIND>
INLINE void store_sums(const product &op, float (&sums)[HALF_VEC][HALF_VEC], size_t matrix, int first_row,
                       int first_column)
{
    int across = threadIdx.x % THREADS_ACROSS, down = threadIdx.x / THREADS_ACROSS;
    UNROLLED
    for (int i = 0; i < HALF_VEC; i++) {
        int row = first_row + down * HALF_VEC + i,
            column = first_column + across * (KIND == PRODUCT_GRAM ? 1 : HALF_VEC);
        int remaining = row < op.out.rows ? op.out.columns - column : 0;
        size_t index = matrix * matrix_batch_stride(op.out) + (size_t)row * op.out.columns + column;
        if constexpr (KIND == PRODUCT_POLYNOMIAL) {
            float x[HALF_VEC];
            load_half_vector(x, op.a.data + index, remaining);
            UNROLLED
            for (int j = 0; j < HALF_VEC; j++)
                sums[i][j] = fmaf(sums[i][j], op.polynomial.quadratic, x[j] * op.polynomial.linear) +
                             (row == column + j ? op.polynomial.constant : 0);
        }
        if constexpr (KIND == PRODUCT_GRAM) {
            UNROLLED
            for (int j = 0; j < HALF_VEC; j++)
                if (j * THREADS_ACROSS < remaining)
                    op.out.data[index + j * THREADS_ACROSS] = sums[i][j];
        } else {
            store_half_vector(op.out.data + index, remaining, sums[i]);
        }
    }
}

template <enum product_kind KIND> __global__ void LAUNCH_BOUNDS(PRODUCT_THREADS) batch_product_kernel(product op)
{
    constexpr bool GRAM = KIND == PRODUCT_GRAM;
    product_tiles &tiles = shared<product_tiles>();
    unsigned tiles_down = CEIL_DIV(op.out.rows, TILE), tiles_across = CEIL_DIV(op.out.columns, TILE);
    int row = blockIdx.x % tiles_down * TILE, column = blockIdx.x / tiles_down % tiles_across * TILE;
    int matrix = blockIdx.x / tiles_down / tiles_across, terms = GRAM ? gram_terms(op.a) : 1;
    int first = matrix % terms * GRAM_COLUMNS, end = GRAM ? MIN(first + GRAM_COLUMNS, op.a.columns) : op.a.columns;
    const float *a = matrix_of(op.a, matrix / terms), *b = matrix_of(op.b, matrix / terms);
    size_t a_stride = op.a.columns, b_stride = op.b.columns;
    float sums[HALF_VEC][HALF_VEC] = {};
    for (int k = first; k < end; k += TILE) {
        MAIN_LOOP
        load_tile(tiles.a, a + row * a_stride + k, a_stride, op.out.rows - row, end - k);
        if constexpr (GRAM)
            load_tile(tiles.b, b + column * b_stride + k, b_stride, op.out.columns - column, end - k);
        else
            load_tile(tiles.b, b + k * b_stride + column, b_stride, end - k, op.out.columns - column);
        __syncthreads();
        multiply_tiles<GRAM>(sums, tiles);
        __syncthreads();
    }
    store_sums<KIND>(op, sums, matrix, row, column);
}

template <enum product_kind KIND> static void launch_product(struct device *device, const product &op)
{
    size_t blocks = (size_t)op.out.count * CEIL_DIV(op.out.rows, TILE) * CEIL_DIV(op.out.columns, TILE);
    size_t bytes = batch_bytes(op.a) + (op.b.data == op.a.data ? 0 : batch_bytes(op.b)) + batch_bytes(op.out);
    launch(device, batch_product_kernel<KIND>, {blocks, PRODUCT_THREADS, sizeof(product_tiles)}, bytes, op);
}

static void gram(struct device *device, struct matrix_batch x, struct matrix_batch out, void *workspace)
{
    int count = gram_terms(x);
    struct matrix_batch terms = {count > 1 ? (float *)workspace : out.data, x.count * count, x.rows, x.rows};
    launch_product<PRODUCT_GRAM>(device, {x, x, terms});
    if (count == 1)
        return;
    size_t size = matrix_batch_stride(out);
    for_each(device, matrix_batch_floats(out), batch_bytes(terms) + batch_bytes(out), [=] __device__(size_t item) {
        const float *first = matrix_of(terms, item / size * count) + item % size;
        float sum = 0;
        for (int term = 0; term < count; term++)
            sum += first[term * size];
        out.data[item] = sum;
    });
}

static void multiply(struct device *device, struct matrix_batch a, struct matrix_batch b, struct matrix_batch out)
{
    launch_product<PRODUCT_PLAIN>(device, {a, b, out});
}

static void evaluate_polynomial(struct device *device, struct matrix_batch x, struct polynomial polynomial,
                                struct matrix_batch out)
{
    launch_product<PRODUCT_POLYNOMIAL>(device, {x, x, out, polynomial});
}

void cuda_install_dimuon(struct device *device)
{
    device->dimuon = {update_momentum, subtract, sum_rows, sum_columns,        find_scales,
                      normalize,       gram,     multiply, evaluate_polynomial};
}
