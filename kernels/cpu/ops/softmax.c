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

struct softmax_job {
    const struct logits *logits;
    struct softmax_sum *sums;
};

static void softmax_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct softmax_job *job = context;
    size_t width = (size_t)job->logits->width;
    for (size_t row = begin; row < end; row++) {
        const float *x = row_of(job->logits, row);
        float maximum = row_max(x, width);
        /* One fp32 sum over a whole vocabulary would drop the many small terms that follow a large one. */
        double sum = 0;
        for (size_t i = 0; i < width; i += KIB)
            sum += row_exp(x + i, MIN(width - i, KIB), maximum, 1, NULL);
        job->sums[row] = (struct softmax_sum){maximum, (float)sum};
    }
}

static void softmax(struct device *device, const struct logits *logits, struct softmax_sum *sums, float *values)
{
    for_rows(device, logits, softmax_task, &(struct softmax_job){logits, sums});
    for (int i = 0; i < logits->cell_count; i++) {
        const float *cell = cell_of(logits, i);
        values[i] = cell ? *cell : 0;
    }
}

struct backward_job {
    const struct logits *logits;
    const struct softmax_slope *slopes;
};

static void backward_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct backward_job *job = context;
    size_t width = (size_t)job->logits->width;
    for (size_t row = begin; row < end; row++) {
        float *x = row_of(job->logits, row);
        vec log_sum = vec_splat(job->slopes[row].log_sum), scale = vec_splat(job->slopes[row].scale);
        for (size_t i = 0, left = width; i < width; i += LANES, left -= LANES)
            vec_store_some(x + i, left, vec_mul(vec_exp(vec_sub(vec_load_some(x + i, left), log_sum)), scale));
    }
}

static void softmax_backward(struct device *device, const struct logits *logits, const struct softmax_slope *slopes,
                             const float *gradients)
{
    for_rows(device, logits, backward_task, &(struct backward_job){logits, slopes});
    for (int i = 0; i < logits->cell_count; i++) {
        float *cell = cell_of(logits, i);
        if (cell)
            *cell += gradients[i];
    }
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
    for (size_t row = begin; row < end; row++) {
        const float *x = row_of(job->logits, row);
        int32_t *best = job->columns + row * (size_t)job->count;
        for (int column = 0; column < job->logits->width; column++) {
            int place = MIN(column, job->count);
            for (; place > 0 && x[column] > x[best[place - 1]]; place--)
                if (place < job->count)
                    best[place] = best[place - 1];
            if (place < job->count)
                best[place] = column;
        }
    }
}

static void rank(struct device *device, const struct logits *logits, int count, int32_t *columns)
{
    for_rows(device, logits, rank_task, &(struct rank_job){logits, count, columns});
}

void softmax_install(struct device *device)
{
    device->rank = rank;
    device->softmax = softmax;
    device->softmax_backward = softmax_backward;
    device->draw = draw;
}
