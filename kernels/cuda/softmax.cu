/* Rows of logits: their softmax, a loss's gradient, and draws. A block takes a row. */
#include "kernels/cuda/kernel.cuh"

#include <float.h>

constexpr int THREADS = 256;

union exchange {
    double sums[THREADS];
    merit merits[THREADS / WARP];
};

/* Given each warp's value, gives every thread them all, folded in order. */
template <class Value, class Fold> INLINE Value across_warps(Value *each, Value value, Fold fold)
{
    if (threadIdx.x % WARP == 0)
        each[threadIdx.x / WARP] = value;
    __syncthreads();
    value = each[0];
    for (int warp = 1; warp < THREADS / WARP; warp++)
        value = fold(value, each[warp]);
    __syncthreads();
    return value;
}

INLINE double block_sum(double value)
{
    return across_warps(shared<exchange>().sums, team_sum(value), [](double a, double b) { return a + b; });
}

/* The best of the columns that come after `limit`. */
INLINE merit best_below(const float *x, int width, merit limit)
{
    merit best = 0;
    for (int i = threadIdx.x; i < width; i += THREADS)
        best = merit_of(x, i) < limit ? MAX(best, merit_of(x, i)) : best;
    return across_warps(shared<exchange>().merits, team_max(best), [](merit a, merit b) { return MAX(a, b); });
}

INLINE int best_column(const float *x, int width)
{
    return column_of(best_below(x, width, ~0ULL));
}

INLINE float *row_of(const struct logits &logits, size_t row)
{
    return logits.values + row * logits.width;
}

INLINE float *cell_of(const struct logits &logits, size_t index)
{
    struct cell cell = logits.cells[index];
    return cell.column >= 0 && cell.column < logits.width ? row_of(logits, cell.row) + cell.column : NULL;
}

INLINE float *pair_of(const struct logits &logits, size_t part, size_t row)
{
    return logits.totals + 2 * (part * logits.rows + row);
}

static struct logits with_cells(struct device *device, const struct logits *given)
{
    struct logits logits = *given;
    logits.cells = describe(device, given->cells, given->cell_count);
    return logits;
}

__global__ void THREADS_IN_BLOCK(THREADS) sum_rows(struct logits logits)
{
    const float *x = row_of(logits, blockIdx.x);
    float maximum = x[best_column(x, logits.width)], own = 0;
    for (int i = threadIdx.x; i < logits.width; i += THREADS)
        own += expf(x[i] - maximum);
    float sum = (float)block_sum(own);
    for (int part = threadIdx.x; part < logits.parts; part += THREADS) {
        pair_of(logits, part, blockIdx.x)[0] = part == logits.part ? maximum : 0;
        pair_of(logits, part, blockIdx.x)[1] = part == logits.part ? sum : 0;
    }
}

static void softmax(struct device *device, const struct logits *given)
{
    const struct logits logits = with_cells(device, given);
    launch(device, sum_rows, logits.rows, THREADS, sizeof(exchange), logits);
    for_each(device, logits.cell_count, [=] __device__(size_t i) {
        pair_of(logits, logits.parts, 0)[i] = cell_of(logits, i) ? *cell_of(logits, i) : 0;
    });
}

INLINE double log_sum_of(const struct logits &logits, size_t row)
{
    double maximum = -INFINITY, sum = 0;
    for (int part = 0; part < logits.parts; part++)
        maximum = fmax(maximum, (double)pair_of(logits, part, row)[0]);
    for (int part = 0; part < logits.parts; part++)
        sum += pair_of(logits, part, row)[1] * exp(pair_of(logits, part, row)[0] - maximum);
    return maximum + log(sum);
}

static void logprobs(struct device *device, const struct logits *given)
{
    const struct logits logits = with_cells(device, given);
    for_each(device, logits.rows,
             [=] __device__(size_t row) { logits.log_sums[row] = (float)log_sum_of(logits, row); });
    for_each(device, logits.cell_count, [=] __device__(size_t i) {
        logits.logprobs[i] = (float)(pair_of(logits, logits.parts, 0)[i] - log_sum_of(logits, logits.cells[i].row));
    });
}

__global__ void THREADS_IN_BLOCK(THREADS) differentiate_rows(struct logits logits, const struct slope *slopes)
{
    int row = blockIdx.x, first = logits_first_cell(&logits, row), end = logits_first_cell(&logits, row + 1);
    float *x = row_of(logits, row), total = 0;
    for (int i = first; i < end; i++)
        total += slope_at(&slopes[i], logits.logprobs[i]);
    for (int i = threadIdx.x; i < logits.width; i += THREADS)
        x[i] = -total * expf(x[i] - logits.log_sums[row]);
    /* A column's cells go to the thread that has just written it. */
    for (int i = first; i < end; i++)
        if (cell_of(logits, i) && logits.cells[i].column % THREADS == (int)threadIdx.x)
            *cell_of(logits, i) += slope_at(&slopes[i], logits.logprobs[i]);
}

static void softmax_backward(struct device *device, const struct logits *given, const struct slope *slopes)
{
    launch(device, differentiate_rows, given->rows, THREADS, 0, with_cells(device, given),
           describe(device, slopes, given->cell_count));
}

/* The total weight of the logits at or above `limit`. Without weights, their number. */
INLINE double mass_above(const float *x, const float *weights, int width, float limit)
{
    float mass = 0;
    for (int i = threadIdx.x; i < width; i += THREADS)
        mass += x[i] < limit ? 0 : weights ? weights[i] : 1;
    return block_sum(mass);
}

/* The highest limit that leaves `wanted` mass at or above it. It is found bit by bit, which needs no sorting. */
INLINE float limit_for(const float *x, const float *weights, int width, double wanted)
{
    const unsigned sign = 0x80000000;
    unsigned rank = 0; /* floats in increasing order, numbered from 0 */
    float limit = -FLT_MAX;
    ROLLED
    for (unsigned bit = sign; bit != 0; bit >>= 1) {
        float candidate = __uint_as_float((rank | bit) & sign ? (rank | bit) ^ sign : ~(rank | bit));
        if (fabsf(candidate) <= FLT_MAX && mass_above(x, weights, width, candidate) >= wanted) {
            rank |= bit;
            limit = candidate;
        }
    }
    return limit;
}

/* Each thread weighs a run of columns. The first then finds the run that the number falls in, and its column. */
INLINE int pick(const float *x, const float *weights, int width, float limit, double uniform, int fallback)
{
    double *masses = shared<exchange>().sums, mass = 0;
    int length = CEIL_DIV(width, THREADS);
    __syncthreads();
    for (int i = threadIdx.x * length; i < MIN((int)(threadIdx.x + 1) * length, width); i++)
        mass += x[i] < limit ? 0 : weights[i];
    masses[threadIdx.x] = mass;
    __syncthreads();
    if (threadIdx.x > 0)
        return fallback;
    double left = 0;
    ROLLED
    for (int run = 0; run < THREADS; run++)
        left += masses[run];
    left *= uniform;
    int run = 0;
    ROLLED
    for (; run < THREADS && !(left < masses[run]); run++)
        left -= masses[run];
    for (int i = run * length; i < MIN((run + 1) * length, width) && left >= 0; i++) {
        if (x[i] >= limit && weights[i] > 0) {
            fallback = i;
            left -= weights[i];
        }
    }
    return fallback;
}

__global__ void THREADS_IN_BLOCK(THREADS)
    draw_rows(struct logits logits, const struct draw *draws, float *scratch, int32_t *columns)
{
    const struct draw draw = draws[blockIdx.x];
    const float *x = row_of(logits, blockIdx.x);
    int width = logits.width, column = best_column(x, width);
    if (draw.temperature >= FLT_MIN && draw.top_k != 1) {
        float *weights = scratch + (size_t)blockIdx.x * width, limit = -FLT_MAX;
        for (int i = threadIdx.x; i < width; i += THREADS)
            weights[i] = expf((x[i] - x[column]) / draw.temperature);
        if (draw.top_k > 0 && draw.top_k < width)
            limit = limit_for(x, NULL, width, draw.top_k);
        if (draw.top_p < 1)
            limit = fmaxf(limit, limit_for(x, weights, width, draw.top_p * mass_above(x, weights, width, limit)));
        column = pick(x, weights, width, limit, draw.uniform, column);
    }
    if (threadIdx.x == 0)
        columns[blockIdx.x] = column;
}

static void draw_tokens(struct device *device, const struct logits *logits, const struct draw *draws, float *scratch,
                        int32_t *columns)
{
    size_t size = logits->rows * sizeof *columns;
    int32_t *drawn = (int32_t *)cuda_borrow(device, size);
    launch(device, draw_rows, logits->rows, THREADS, sizeof(exchange), *logits, describe(device, draws, logits->rows),
           scratch, drawn);
    device->download(device, columns, drawn, size);
}

__global__ void THREADS_IN_BLOCK(THREADS) rank_rows(struct logits logits, int count, int32_t *columns)
{
    merit last = ~0ULL;
    for (int i = 0; i < count; i++) {
        last = best_below(row_of(logits, blockIdx.x), logits.width, last);
        if (threadIdx.x == 0)
            columns[(size_t)blockIdx.x * count + i] = column_of(last);
    }
}

static void rank(struct device *device, const struct logits *logits, int count, int32_t *columns)
{
    size_t size = (size_t)logits->rows * count * sizeof *columns;
    int32_t *ranked = (int32_t *)cuda_borrow(device, size);
    launch(device, rank_rows, logits->rows, THREADS, sizeof(exchange), *logits, count, ranked);
    device->download(device, columns, ranked, size);
}

void cuda_install_softmax(struct device *device)
{
    device->softmax = softmax;
    device->logprobs = logprobs;
    device->softmax_backward = softmax_backward;
    device->draw = draw_tokens;
    device->rank = rank;
}
