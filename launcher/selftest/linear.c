/* Checks of projections, dense and through experts, and of routing. */
#include "launcher/selftest/linear_example.h"

static void keep_if_given(struct trial *trial, struct tensor tensor)
{
    if (tensor.data)
        trial_keep(trial, tensor, ACTIVATIONS);
}

static void keep_results(struct trial *trial, const struct example_results *results)
{
    keep_if_given(trial, results->y);
    keep_if_given(trial, results->dx);
    keep_if_given(trial, results->dgates);
    for (int i = 0; i < EXAMPLE_ADAPTERS; i++)
        for (size_t j = 0; j < COUNT_OF(results->gradients[i]); j++)
            keep_if_given(trial, results->gradients[i][j]);
}

/* The first rows of `part` against those from `first` of `whole`. */
static void compare_rows(struct trial *trial, const struct example_results *whole, int first, int rows,
                         const struct example_results *part)
{
    trial_same_bits(trial, tensor_rows(whole->y, first, rows), tensor_rows(part->y, 0, rows));
    trial_same_bits(trial, tensor_rows(whole->dx, first, rows), tensor_rows(part->dx, 0, rows));
    if (whole->dgates.data)
        trial_same_bits(trial, tensor_rows(whole->dgates, first, rows), tensor_rows(part->dgates, 0, rows));
}

static void compare_first_adapter(struct trial *trial, const struct example_results *a, const struct example_results *b)
{
    for (size_t i = 0; i < COUNT_OF(a->gradients[0]); i++)
        if (a->gradients[0][i].data)
            trial_same_bits(trial, a->gradients[0][i], b->gradients[0][i]);
}

/* The first adapter must get the same rows and gradients alone as in the crowd, and so it must beside an adapter of
 * NaNs. So must a few of its rows. An adapter whose B is zero must change nothing. */
static void check_invariance(const struct example *example, const struct example_results *whole)
{
    struct trial *trial = example->trial;
    const struct lora_span *span = &example->spans[0];
    struct example_results other = example_run(example, (struct example_batch){span->first_row, span->rows});
    compare_rows(trial, whole, span->first_row, span->rows, &other);
    compare_first_adapter(trial, whole, &other);

    int end = example->spans[1].first_row, first = MAX(end - 20, 0), rows = MIN(example->shape.rows - first, 40);
    other = example_run(example, (struct example_batch){first, rows, ADAPTERS_SECOND_IS_NAN});
    compare_rows(trial, whole, first, end - first, &other);

    for (int few = 1; few + 3 <= span->rows && (few < 100 || trial->large); few *= 12) {
        other = example_run(example, (struct example_batch){span->first_row + 3, few});
        compare_rows(trial, whole, span->first_row + 3, few, &other);
    }

    struct example_results bare = example_run(example, (struct example_batch){first, rows, ADAPTERS_NONE});
    other = example_run(example, (struct example_batch){first, rows, ADAPTERS_B_IS_ZERO});
    compare_rows(trial, &bare, 0, rows, &other);
}

/* Regular shapes are for counting what the kernels do with a real model's, so they are run in one batch only. */
static void check_shapes(struct trial *trial, const struct example_shape *shapes, size_t count)
{
    for (const struct example_shape *shape = shapes; shape < shapes + count; shape++) {
        struct example *example = example_make(trial, shape);
        struct example_results whole = example_run(example, (struct example_batch){0, shape->rows});
        keep_results(trial, &whole);
        if (!shape->regular)
            check_invariance(example, &whole);
        if (trial->large)
            example_run(example, (struct example_batch){0, shape->rows, .timed = true});
    }
}
#define CHECK_SHAPES(trial, shapes) check_shapes(trial, shapes, COUNT_OF(shapes))

static void check_linear(struct trial *trial)
{
    const int side = trial->large;
    const struct example_shape small[] = {
        {EXAMPLE_GROUP, 1, 1, {1}, 1, .precise = true},
        {EXAMPLE_GROUP, 75, 37, {70}, 5, DTYPE_BF16, .biased = true},
        {EXAMPLE_GROUP, 19, 530, {17}, 66, DTYPE_F16, .precise = true},
        {EXAMPLE_GROUP, 33, 46, {22, 8, 11, 101}, 9, DTYPE_BF16, .biased = true, .accumulates = true},
    };
    const struct example_shape large[] = {
        {EXAMPLE_GROUP, side, side, {side, side / 4, side / 4}, 32, DTYPE_BF16},
        {EXAMPLE_GROUP, side / 2, 3 * side, {side}, 32, DTYPE_BF16},
        {EXAMPLE_GROUP, side / 4, side, {2 * side}, 32, DTYPE_BF16, .precise = true},
    };
    if (side)
        CHECK_SHAPES(trial, large);
    else
        CHECK_SHAPES(trial, small);
}

/* Enough rows for the kernels that training takes, whose bits the fewer rows of decoding must match. */
static void check_many_rows(struct trial *trial)
{
    const struct example_shape shapes[] = {{EXAMPLE_GROUP, 720, 280, {24, 13}, 12, DTYPE_BF16, .precise = true}};
    if (!trial->large)
        CHECK_SHAPES(trial, shapes);
}

static void check_swiglu(struct trial *trial)
{
    const int side = trial->large;
    const struct example_shape small[] = {
        {EXAMPLE_MLP, 37, 46, {101, 101}, 5, DTYPE_BF16, .biased = true},
        {EXAMPLE_SHARED_EXPERT, 18, 24, {264, 264}, 8, DTYPE_BF16},
    };
    const struct example_shape large[] = {{EXAMPLE_MLP, side / 2, side, {2 * side, 2 * side}, 32, DTYPE_BF16}};
    if (side)
        CHECK_SHAPES(trial, large);
    else
        CHECK_SHAPES(trial, small);
}

static void check_linear_aligned(struct trial *trial)
{
    const struct example_shape shapes[] = {
        {EXAMPLE_GROUP, 640, 576, {128, 64}, 32, DTYPE_BF16, .regular = true},
        {EXAMPLE_GROUP, 128, 128, {320}, 32, DTYPE_BF16, .precise = true, .regular = true},
        {EXAMPLE_GROUP, 128, 128, {128}, 32, DTYPE_BF16, .accumulates = true, .regular = true},
        {EXAMPLE_MLP, 64, 128, {512, 512}, 32, DTYPE_BF16, .regular = true},
    };
    if (!trial->large)
        CHECK_SHAPES(trial, shapes);
}

static struct routing routing_of(int experts, int chosen, int first, int count)
{
    return (struct routing){NULL, experts, chosen, first, count, .normalizes = count == experts};
}

static void check_experts(struct trial *trial)
{
    const int side = trial->large;
    const struct example_shape small[] = {
        {EXAMPLE_EXPERTS, 35, 70, {21, 21}, 5, DTYPE_BF16, .accumulates = true, .routing = routing_of(5, 3, 1, 3)},
        {EXAMPLE_EXPERTS, 9, 18, {8, 8}, 35, DTYPE_BF16, .routing = routing_of(11, 9, 8, 2)},
    };
    const struct example_shape large[] = {
        {EXAMPLE_EXPERTS, side, side / 2, {side / 8, side / 8}, 32, DTYPE_BF16, .routing = routing_of(32, 4, 0, 32)}};
    if (side)
        CHECK_SHAPES(trial, large);
    else
        CHECK_SHAPES(trial, small);
}

static void check_many_places(struct trial *trial)
{
    const struct example_shape shapes[] = {
        {EXAMPLE_EXPERTS, 210, 264, {24, 24}, 8, DTYPE_BF16, .routing = routing_of(3, 2, 1, 2)}};
    if (!trial->large)
        CHECK_SHAPES(trial, shapes);
}

static void check_experts_aligned(struct trial *trial)
{
    const struct example_shape shapes[] = {
        {EXAMPLE_EXPERTS, 128, 256, {64, 64}, 32, DTYPE_BF16, .routing = routing_of(4, 2, 0, 4), .regular = true},
        {EXAMPLE_EXPERTS, 64, 256, {64, 64}, 32, DTYPE_BF16, .routing = routing_of(4, 2, 0, 4), .regular = true},
    };
    if (!trial->large)
        CHECK_SHAPES(trial, shapes);
}

/* Returns the last. */
static int keep_list(struct trial *trial, const int *list, int count)
{
    int32_t *host = trial_host(trial, (size_t)count, sizeof *host);
    trial->device->download(trial->device, host, list, (size_t)count * sizeof *host);
    trial_keep_integers(trial, host, (size_t)count);
    return host[count - 1];
}

static void check_one_routing(struct trial *trial, struct routing numbers, int rows, int padding)
{
    struct device *device = trial->device;
    struct tensor logits = trial_tensor(trial, DTYPE_F32, rows, numbers.experts);
    const struct routing *routing = example_routing(trial, &numbers, logits, padding);
    while (trial_repeats(trial, (double)tensor_bytes(logits))) {
        device->copy(device, routing->scores.data, logits.data, tensor_extent(logits));
        device->linear.route(device, routing);
    }
    int permuted_rows = keep_list(trial, routing->starts, routing->count + 1);
    keep_list(trial, routing->top_experts, rows * routing->top_k);
    keep_list(trial, routing->permuted_rows, (rows + padding) * routing->top_k);
    keep_list(trial, routing->sources, permuted_rows);
    trial_keep(trial, tensor_of_floats(routing->weights, permuted_rows), FP32);
    trial_keep(trial, tensor_rows(routing->scores, 0, rows), FP32);

    struct tensor dlogits = example_blank(trial, device->activations, rows + padding, routing->experts);
    device->linear.route_backward(device, routing, trial_random(trial, (size_t)permuted_rows), dlogits);
    trial_keep(trial, tensor_rows(dlogits, 0, rows), ACTIVATIONS);
}

/* The logits are exact in bf16, so some of them tie. */
static void check_routing(struct trial *trial)
{
    if (trial->large) {
        check_one_routing(trial, routing_of(128, 8, 0, 128), 4 * trial->large, 0);
        return;
    }
    check_one_routing(trial, routing_of(75, 3, 30, 40), 64, 0);
    check_one_routing(trial, routing_of(75, 3, 0, 75), 1, 3);
    check_one_routing(trial, routing_of(12, 10, 0, 12), 230, 5);
}

const struct check linear_checks[] = {
    {"linear", "FLOP", check_linear},
    {"linear-tall", NULL, check_many_rows},
    {"gates", "FLOP", check_swiglu},
    {"linear-aligned", NULL, check_linear_aligned},
    {"experts", "FLOP", check_experts},
    {"experts-tall", NULL, check_many_places},
    {"experts-aligned", NULL, check_experts_aligned},
    {"routing", "B", check_routing},
    {0},
};
