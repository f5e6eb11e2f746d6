/* Checks of projections, dense and through experts. */
#include "launcher/selftest/trial.h"

struct shape {
    int rows, inputs, outputs, rank;
    enum dtype dtype;
};

static struct factor make_factor(struct trial *trial, int rank, int width, int copies)
{
    size_t stride = (size_t)width + (trial->large ? 0 : 3), count = (size_t)rank * stride;
    return (struct factor){trial_random(trial, count * (size_t)copies), trial_random(trial, count * (size_t)copies),
                           stride, copies > 1 ? count : 0};
}

/* Two adapters of different ranks, after some rows that have none. Experts share A if they widen, and otherwise B. */
static struct linear make_linear(struct trial *trial, const struct shape *shape, const struct routing *routing)
{
    int experts = routing ? routing->count : 1, bare = shape->rows / 8,
        places = routing ? routing_places(routing) : shape->rows;
    struct matrix *weight = trial_host(trial, 1, sizeof *weight);
    struct lora_span *spans = trial_host(trial, 2, sizeof *spans);
    *weight = trial_matrix(trial, shape->dtype, shape->outputs, shape->inputs, experts);
    spans[0] = (struct lora_span){bare, shape->rows - 2 * bare, shape->rank, 0.25F};
    spans[1] = (struct lora_span){shape->rows - bare, bare, CEIL_DIV(shape->rank, 2), 0.5F};
    for (struct lora_span *span = spans; span < spans + 2; span++) {
        span->a = make_factor(trial, span->rank, shape->inputs, shape->outputs > shape->inputs ? 1 : experts);
        span->b = make_factor(trial, span->rank, shape->outputs, shape->outputs > shape->inputs ? experts : 1);
    }
    return (struct linear){
        .weight = weight,
        .bias = routing ? NULL : trial_random(trial, (size_t)shape->outputs),
        .spans = spans,
        .span_count = 1 + (bare > 0),
        .rows = shape->rows,
        .x = trial_random(trial, (size_t)places * (size_t)shape->inputs),
        .low = trial_zeros(trial, (size_t)places * (size_t)shape->rank),
        .low_stride = shape->rank,
        .routing = routing,
    };
}

/* Returns y. */
static float *project(struct trial *trial, const struct linear *op, bool accumulate)
{
    size_t rows = (size_t)(op->routing ? routing_places(op->routing) : op->rows), inputs = (size_t)op->weight->inputs,
           outputs = (size_t)op->weight->outputs;
    float *y = trial_random(trial, rows * outputs), *dy = trial_random(trial, rows * outputs),
          *dx = trial_random(trial, rows * inputs);
    float *dlow = trial_zeros(trial, rows * (size_t)op->low_stride);
    while (trial_repeats(trial, 4.0 * (double)(rows * inputs * outputs))) {
        trial->device->linear(trial->device, op, y);
        trial->device->linear_backward(trial->device, op, dy, dlow, dx, accumulate);
    }
    trial_keep(trial, y, rows * outputs, OPERANDS);
    trial_keep(trial, dx, rows * inputs, OPERANDS);
    for (const struct lora_span *span = op->spans; span < op->spans + op->span_count; span++) {
        for (const struct factor *factor = &span->a; factor; factor = factor == &span->a ? &span->b : NULL)
            trial_keep(trial, factor->gradient,
                       factor->expert_stride ? factor->expert_stride * (size_t)op->routing->count
                                             : (size_t)span->rank * factor->stride,
                       OPERANDS);
    }
    return y;
}

/* Some of the first adapter's rows on their own must come out as they did in the crowd. */
static void project_apart(struct trial *trial, struct linear op, const float *y, int first, int rows)
{
    size_t outputs = (size_t)op.weight->outputs;
    struct lora_span span = op.spans[0];
    float *apart = trial_zeros(trial, (size_t)rows * outputs);
    first += span.first_row;
    span.first_row = 0;
    op.rows = span.rows = rows;
    op.spans = &span;
    op.span_count = 1;
    op.x += (size_t)first * (size_t)op.weight->inputs;
    trial->device->linear(trial->device, &op, apart);
    trial_same_bits(trial, apart, y + (size_t)first * outputs, (size_t)rows * outputs);
}

static void check_linear(struct trial *trial)
{
    const int side = trial->large;
    const struct shape small[] = {{1, 1, 1, 1}, {300, 37, 70, 5, DTYPE_BF16}, {19, 530, 17, 66, DTYPE_F16}};
    const struct shape large[] = {{side, side, side, 32, DTYPE_BF16},
                                  {side / 2, side, side / 4, 32, DTYPE_BF16},
                                  {side / 2, 3 * side, side, 32, DTYPE_BF16}};
    for (size_t i = 0; i < COUNT_OF(small); i++) {
        struct linear op = make_linear(trial, side ? &large[i] : &small[i], NULL);
        const float *y = project(trial, &op, i == 2);
        for (int rows = 1; rows + 3 <= op.spans[0].rows; rows *= 13)
            project_apart(trial, op, y, 3, rows);
    }
}

static struct routing make_routing(struct trial *trial, int rows, int experts, int first, int count, bool normalizes)
{
    struct routing routing = {
        rows, experts, 3, first, count, normalizes, trial_random(trial, (size_t)rows * (size_t)experts)};
    routing.picks = (int *)trial_zeros(trial, 3 * (size_t)rows);
    routing.places = (int *)trial_zeros(trial, 3 * (size_t)rows);
    routing.starts = (int *)trial_zeros(trial, (size_t)count * ((size_t)rows + 1));
    routing.weights = trial_zeros(trial, (size_t)routing_places(&routing));
    trial->device->route(trial->device, &routing);
    return routing;
}

static void check_experts(struct trial *trial)
{
    const int side = trial->large;
    const struct shape shapes[] = {
        {side ? side : 150, side ? side / 2 : 21, side ? side / 4 : 18, side ? 32 : 5, DTYPE_BF16},
        {side ? side : 9, side ? side / 4 : 18, side ? side / 2 : 70, side ? 32 : 3, DTYPE_BF16}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        struct routing routing = make_routing(trial, shapes[i].rows, side ? 32 : 5, side ? 0 : 1, side ? 32 : 3, true);
        struct linear op = make_linear(trial, &shapes[i], &routing);
        project(trial, &op, i == 1);
    }
}

static void keep_list(struct trial *trial, const int *list, size_t count)
{
    int32_t *host = trial_host(trial, count, sizeof *host);
    trial->device->download(trial->device, host, list, count * sizeof *host);
    trial_keep_integers(trial, host, count);
}

static void check_routing(struct trial *trial)
{
    struct device *device = trial->device;
    for (int normalizes = 0; normalizes < 2; normalizes++) {
        size_t rows = trial->large ? (size_t)trial->large : 64 + (size_t)normalizes, width = trial->large ? rows : 7;
        struct routing routing =
            make_routing(trial, (int)rows, 75, normalizes ? 0 : 30, normalizes ? 75 : 40, normalizes);
        size_t places = (size_t)routing_places(&routing);
        float *x = trial_random(trial, rows * width), *grouped = trial_zeros(trial, places * width);
        keep_list(trial, routing.places, 3 * rows);
        keep_list(trial, routing.starts, (size_t)routing.count * (rows + 1));
        trial_keep(trial, routing.weights, places, FP32);
        while (trial_repeats(trial, 4.0 * (double)(9 * rows * width) * routing.count / routing.experts)) {
            device->dispatch(device, &routing, x, (int)width, grouped);
            device->combine(device, &routing, grouped, (int)width, x);
        }
        trial_keep(trial, grouped, places * width, EXACT);
        trial_keep(trial, x, rows * width, FP32);
        device->route_backward(device, &routing, trial_random(trial, places));
        trial_keep(trial, routing.scores, rows * (size_t)routing.experts, FP32);
    }
}

static void check_embedding(struct trial *trial)
{
    struct matrix table = trial_matrix(trial, DTYPE_BF16, 37, 21, 1);
    float *out = trial_random(trial, (size_t)4 * 21);
    trial->device->embed(trial->device, &table, (int32_t[]){99, 136, 100, 137}, 4, 100, out);
    trial_keep(trial, out, (size_t)4 * 21, EXACT);
}

const struct check product_checks[] = {
    {"linear", "FLOP", check_linear},
    {"experts", "FLOP", check_experts},
    {"routing", "B", check_routing},
    {"embedding", NULL, check_embedding},
    {0},
};
