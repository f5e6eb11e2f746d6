/* Rows of logits: their softmax, its gradient, and draws from it. */
#include "kernels/cpu/ops/ops.h"

#include <float.h>

static float *row_of(const struct logits *logits, size_t row)
{
    return logits->values + row * (size_t)logits->width;
}

static float *cell_of(const struct logits *logits, int index)
{
    const struct cell *cell = &logits->cells[index];
    return cell->column >= 0 && cell->column < logits->width ? row_of(logits, (size_t)cell->row) + cell->column : NULL;
}

static void for_rows(struct device *device, const struct logits *logits, pool_task *task, const void *job)
{
    pool_run(cpu_of(device)->pool, (size_t)logits->rows, rows_per_task((size_t)logits->width), task, job);
}

static float *pair_of(const struct logits *logits, int part, size_t row)
{
    return logits->totals + 2 * ((size_t)part * (size_t)logits->rows + row);
}

static void softmax_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct logits *logits = context;
    size_t width = (size_t)logits->width;
    for (size_t row = begin; row < end; row++) {
        const float *x = row_of(logits, row);
        float *pair = pair_of(logits, logits->part, row);
        pair[0] = row_max(x, width);
        /* One fp32 sum over a whole vocabulary would drop the many small terms that follow a large one. */
        double sum = 0;
        for (size_t i = 0; i < width; i += KIB)
            sum += row_exp(x + i, MIN(width - i, KIB), pair[0], 1, NULL);
        pair[1] = (float)sum;
    }
}

static void softmax(struct device *device, const struct logits *logits)
{
    memset(logits->totals, 0, logits_total_count(logits) * sizeof(float));
    for_rows(device, logits, softmax_task, logits);
    for (int i = 0; i < logits->cell_count; i++)
        if (cell_of(logits, i))
            pair_of(logits, logits->parts, 0)[i] = *cell_of(logits, i);
}

static void logprobs(struct device *device, const struct logits *logits)
{
    (void)device;
    for (int row = 0, cell = 0; row < logits->rows; row++) {
        double maximum = -INFINITY, sum = 0;
        for (int part = 0; part < logits->parts; part++) /* with fmax, gcc 12 for arm64 crashes */
            maximum = MAX(pair_of(logits, part, (size_t)row)[0], maximum);
        for (int part = 0; part < logits->parts; part++)
            sum += pair_of(logits, part, (size_t)row)[1] * exp(pair_of(logits, part, (size_t)row)[0] - maximum);
        double log_sum = maximum + log(sum);
        logits->log_sums[row] = (float)log_sum;
        for (; cell < logits->cell_count && logits->cells[cell].row == row; cell++)
            logits->logprobs[cell] = (float)(pair_of(logits, logits->parts, 0)[cell] - log_sum);
    }
}

struct backward_job {
    const struct logits *logits;
    const struct slope *slopes;
};

static void backward_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct backward_job *job = context;
    const struct logits *logits = job->logits;
    size_t width = (size_t)logits->width;
    for (size_t row = begin; row < end; row++) {
        int first = logits_first_cell(logits, (int)row), last = logits_first_cell(logits, (int)row + 1);
        float *x = row_of(logits, row), total = 0;
        for (int i = first; i < last; i++)
            total += slope_at(&job->slopes[i], logits->logprobs[i]);
        vec log_sum = vec_splat(logits->log_sums[row]), scale = vec_splat(-total);
        for (size_t i = 0, left = width; i < width; i += LANES, left -= LANES)
            vec_store_some(x + i, left, vec_mul(vec_exp(vec_sub(vec_load_some(x + i, left), log_sum)), scale));
        for (int i = first; i < last; i++)
            if (cell_of(logits, i))
                *cell_of(logits, i) += slope_at(&job->slopes[i], logits->logprobs[i]);
    }
}

static void softmax_backward(struct device *device, const struct logits *logits, const struct slope *slopes)
{
    for_rows(device, logits, backward_task, &(struct backward_job){logits, slopes});
}

/* The total weight of the logits at or above `limit`. Without weights, their number. */
static double mass_above(const float *x, const float *weights, size_t width, float limit)
{
    double mass = 0;
    for (size_t start = 0; start < width; start += KIB) {
        vec sum = vec_zero();
        for (size_t i = start; i < MIN(start + KIB, width); i += LANES) {
            vec weight = weights ? vec_load_some(weights + i, width - i) : vec_splat(1);
            sum = vec_add(sum, vec_unless_below(vec_load_or(x + i, width - i, -INFINITY), vec_splat(limit), weight));
        }
        mass += vec_sum(sum);
    }
    return mass;
}

/* The highest limit that leaves `wanted` mass at or above it. It is found bit by bit, which needs no sorting. */
static float limit_for(const float *x, const float *weights, size_t width, double wanted)
{
    const uint32_t sign = 0x80000000;
    uint32_t rank = 0; /* floats in increasing order, numbered from 0 */
    float limit = -FLT_MAX;
    for (uint32_t bit = sign; bit != 0; bit >>= 1) {
        uint32_t trial = rank | bit;
        float candidate = float_from_bits(trial & sign ? trial ^ sign : ~trial);
        if (isfinite(candidate) && mass_above(x, weights, width, candidate) >= wanted) {
            rank = trial;
            limit = candidate;
        }
    }
    return limit;
}

static int32_t draw_row(const float *x, size_t width, const struct draw *draw, float *weights)
{
    float maximum = row_max(x, width);
    size_t best = 0;
    while (best + 1 < width && x[best] != maximum)
        best++;
    if (draw->temperature < FLT_MIN || draw->top_k == 1)
        return (int32_t)best;

    row_exp(x, width, maximum, 1 / draw->temperature, weights);
    float limit = -FLT_MAX;
    if (draw->top_k > 0 && (size_t)draw->top_k < width)
        limit = limit_for(x, NULL, width, draw->top_k);
    if (draw->top_p < 1)
        limit = fmaxf(limit, limit_for(x, weights, width, draw->top_p * mass_above(x, weights, width, limit)));

    double left = draw->uniform * mass_above(x, weights, width, limit);
    for (size_t start = 0; start < width; start += KIB) {
        size_t count = MIN(width - start, KIB);
        double mass = mass_above(x + start, weights + start, count, limit);
        if (!(left < mass)) {
            left -= mass;
            continue;
        }
        /* Should rounding leave a little over, the block's last candidate takes it. */
        for (size_t i = start; i < start + count && left >= 0; i++) {
            if (x[i] >= limit && weights[i] > 0) {
                best = i;
                left -= weights[i];
            }
        }
        break;
    }
    return (int32_t)best;
}

struct draw_job {
    const struct logits *logits;
    const struct draw *draws;
    float *scratch;
    int32_t *columns;
};

static void draw_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct draw_job *job = context;
    size_t width = (size_t)job->logits->width;
    for (size_t row = begin; row < end; row++)
        job->columns[row] = draw_row(row_of(job->logits, row), width, &job->draws[row], job->scratch + begin * width);
}

static void draw(struct device *device, const struct logits *logits, const struct draw *draws, float *scratch,
                 int32_t *columns)
{
    for_rows(device, logits, draw_task, &(struct draw_job){logits, draws, scratch, columns});
}

struct rank_job {
    const struct logits *logits;
    int count;
    int32_t *columns;
};

static void rank_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct rank_job *job = context;
    for (size_t row = begin; row < end; row++)
        row_rank(row_of(job->logits, row), job->logits->width, job->count, job->columns + row * (size_t)job->count);
}

static void rank(struct device *device, const struct logits *logits, int count, int32_t *columns)
{
    for_rows(device, logits, rank_task, &(struct rank_job){logits, count, columns});
}

void softmax_install(struct device *device)
{
    device->rank = rank;
    device->softmax = softmax;
    device->logprobs = logprobs;
    device->softmax_backward = softmax_backward;
    device->draw = draw;
}
