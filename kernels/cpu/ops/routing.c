/* The routing of a mixture of experts (`struct routing`): choosing each row's experts, copying rows to their permuted
 * rows, and summing them back. A "pair" is a row and one of its chosen experts, with the index row * top_k + i. */
#include "kernels/cpu/ops/linear.h"

/* Picks a row's top_k experts, and turns its logits into a softmax. */
static void choose_by_softmax(const struct routing *routing, float *scores, int *top_experts)
{
    size_t experts = (size_t)routing->experts, top_k = (size_t)routing->top_k;
    float kept[top_k];
    row_top_k(scores, routing->experts, routing->top_k, top_experts);
    float sum = row_exp(scores, experts, scores[top_experts[0]], 1, scores);
    if (routing->normalizes) {
        sum = 0;
        for (size_t i = 0; i < top_k; i++)
            sum += kept[i] = scores[top_experts[i]];
        memset(scores, 0, experts * sizeof *scores);
        for (size_t i = 0; i < top_k; i++)
            scores[top_experts[i]] = kept[i];
    }
    row_scale(scores, experts, 1 / sum, scores);
}

/* Sets a row's biased scores to minus infinity outside its best groups. */
static void mask_groups(const struct routing *routing, float *biased)
{
    int groups = routing->sigmoid.groups, size = routing->experts / groups, order[MAX_EXPERT_GROUPS];
    float sums[MAX_EXPERT_GROUPS];
    for (int group = 0; group < groups; group++) {
        const float *members = biased + (size_t)group * (size_t)size;
        int best[2] = {0};
        row_top_k(members, size, 2, best);
        sums[group] = members[best[0]] + members[best[1]];
    }
    row_top_k(sums, groups, groups, order);
    for (int place = routing->sigmoid.top_groups; place < groups; place++)
        for (int i = 0; i < size; i++)
            biased[order[place] * size + i] = -INFINITY;
}

/* Turns a row's logits into their sigmoids, picks its top_k experts, and returns its entry of `row_scales`. */
static float choose_by_sigmoid(const struct routing *routing, float *scores, int *top_experts)
{
    size_t experts = (size_t)routing->experts;
    float biased[experts], sum = 0;
    for (size_t i = 0; i < experts; i += LANES)
        vec_store_partial(scores + i, experts - i, vec_sigmoid(vec_load_partial(scores + i, experts - i)));
    row_add(scores, routing->sigmoid.choice_bias, experts, biased);
    if (routing->sigmoid.groups > 0)
        mask_groups(routing, biased);
    row_top_k(biased, routing->experts, routing->top_k, top_experts);
    for (int i = 0; i < routing->top_k; i++)
        sum += scores[top_experts[i]];
    return routing->sigmoid.scale / (routing->normalizes ? sum + 1e-20F : 1);
}

static void choose_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct routing *routing = argument;
    bool is_sigmoid = routing_is_sigmoid(routing);
    for (size_t row = begin; row < end; row++) {
        float *scores = tensor_floats(routing->scores, row);
        int *top_experts = routing->top_experts + row * (size_t)routing->top_k;
        if (is_sigmoid)
            routing->sigmoid.row_scales[row] = choose_by_sigmoid(routing, scores, top_experts);
        else
            choose_by_softmax(routing, scores, top_experts);
    }
}

/* Returns the local index of a pair's expert, or -1 if the expert is not local or the row is padding. */
static int local_expert_of(const struct routing *routing, size_t pair)
{
    int expert = routing->top_experts[pair] - routing->first;
    bool is_padding = routing->batch->row_segments[pair / (size_t)routing->top_k] < 0;
    return !is_padding && expert >= 0 && expert < routing->count ? expert : -1;
}

/* Orders the pairs by expert with a counting sort. Each expert's permuted rows are filled from last to first, which
 * leaves its counter in `starts` at its first one. */
static void route(struct device *device, const struct routing *routing)
{
    size_t rows = (size_t)routing->batch->rows, top_k = (size_t)routing->top_k;
    thread_pool_run(cpu_of(device)->thread_pool, rows, rows_per_task((size_t)routing->experts * LANES), choose_task,
                    routing);
    memset(routing->starts, 0, ((size_t)routing->count + 1) * sizeof(int));
    for (size_t pair = 0; pair < rows * top_k; pair++)
        if (local_expert_of(routing, pair) >= 0)
            routing->starts[local_expert_of(routing, pair)]++;
    for (int expert = 0; expert < routing->count; expert++)
        routing->starts[expert + 1] += routing->starts[expert];
    for (size_t pair = rows * top_k; pair-- > 0;) {
        int expert = local_expert_of(routing, pair);
        int permuted_row = routing->permuted_rows[pair] = expert >= 0 ? --routing->starts[expert] : -1;
        if (permuted_row < 0)
            continue;
        routing->sources[permuted_row] = (int)(pair / top_k);
        routing->weights[permuted_row] = routing_weight(routing, pair / top_k, routing->top_experts[pair]);
    }
}

/* Returns a pair's weight times the weight's gradient, which is zero if its expert is not local. */
static float weighted_gradient(const struct routing *routing, const float *dweights, size_t pair)
{
    int permuted_row = routing->permuted_rows[pair];
    return permuted_row >= 0 ? routing->weights[permuted_row] * dweights[permuted_row] : 0;
}

/* With sum = weights . dweights over a row's experts,
 *
 *     softmax:  dlogits = weights * dweights - scores * sum
 *     sigmoid:  dlogits = (weights * dweights - weights * sum / scale) * (1 - scores), and zero for experts not chosen
 *
 * The sigmoid has the term with the sum only if it normalizes. */
static void route_backward(struct device *device, const struct routing *routing, const float *dweights,
                           struct tensor dlogits)
{
    (void)device;
    size_t top_k = (size_t)routing->top_k, experts = (size_t)routing->experts;
    for (size_t row = 0; row < (size_t)routing->batch->rows; row++) {
        size_t first = row * top_k, end = first + top_k;
        const float *scores = tensor_floats(routing->scores, row);
        float *out = tensor_floats(dlogits, row), sum = 0;
        for (size_t pair = first; pair < end; pair++)
            sum += weighted_gradient(routing, dweights, pair);
        if (!routing_is_sigmoid(routing)) {
            row_scale(scores, experts, -sum, out);
            for (size_t pair = first; pair < end; pair++)
                out[routing->top_experts[pair]] += weighted_gradient(routing, dweights, pair);
            continue;
        }
        float mean = routing->normalizes ? sum / routing->sigmoid.scale : 0;
        memset(out, 0, experts * sizeof *out);
        for (size_t pair = first; pair < end; pair++) {
            int expert = routing->top_experts[pair];
            out[expert] = (weighted_gradient(routing, dweights, pair) - routing_weight(routing, row, expert) * mean) *
                          (1 - scores[expert]);
        }
    }
}

int routing_lower_bound(const struct routing *routing, int expert, int row)
{
    int first = routing->starts[expert], end = routing->starts[expert + 1];
    while (first < end) {
        int middle = first + (end - first) / 2;
        if (routing->sources[middle] < row)
            first = middle + 1;
        else
            end = middle;
    }
    return first;
}

struct permute_args {
    const struct routing *routing;
    struct tensor rows, permuted;
    bool accumulates;
    const float *bias; /* these two are for expert_bias_backward, whose `rows` are dy */
    float *dweights;
};

static void dispatch_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct permute_args *args = argument;
    size_t top_k = (size_t)args->routing->top_k;
    for (size_t pair = begin * top_k; pair < end * top_k; pair++)
        if (args->routing->permuted_rows[pair] >= 0)
            memcpy(tensor_floats(args->permuted, (size_t)args->routing->permuted_rows[pair]),
                   tensor_floats(args->rows, pair / top_k), (size_t)args->rows.width * sizeof(float));
}

static void combine_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct permute_args *args = argument;
    size_t top_k = (size_t)args->routing->top_k, width = (size_t)args->rows.width;
    for (size_t row = begin; row < end; row++) {
        const int *permuted_rows = args->routing->permuted_rows + row * top_k;
        float *sum = tensor_floats(args->rows, row);
        if (!args->accumulates)
            memset(sum, 0, width * sizeof *sum);
        for (size_t i = 0; i < top_k; i++)
            if (permuted_rows[i] >= 0)
                row_add(sum, tensor_floats(args->permuted, (size_t)permuted_rows[i]), width, sum);
    }
}

static void bias_backward_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct permute_args *args = argument;
    const struct routing *routing = args->routing;
    size_t top_k = (size_t)routing->top_k, width = (size_t)args->rows.width;
    for (size_t pair = begin * top_k; pair < end * top_k; pair++) {
        if (routing->permuted_rows[pair] < 0)
            continue;
        const float *bias = args->bias + (size_t)local_expert_of(routing, pair) * width;
        args->dweights[routing->permuted_rows[pair]] += row_dot(tensor_floats(args->rows, pair / top_k), bias, width);
    }
}

static void for_rows(struct cpu *cpu, thread_pool_task *task, const struct permute_args *args)
{
    thread_pool_run(cpu->thread_pool, (size_t)args->routing->batch->rows,
                    rows_per_task((size_t)args->rows.width * (size_t)args->routing->top_k), task, args);
}

void routing_dispatch(struct cpu *cpu, const struct routing *routing, struct tensor x, struct tensor permuted)
{
    for_rows(cpu, dispatch_task, &(struct permute_args){routing, x, permuted});
}

void routing_combine(struct cpu *cpu, const struct routing *routing, struct tensor permuted, bool accumulates,
                     struct tensor y)
{
    for_rows(cpu, combine_task, &(struct permute_args){routing, y, permuted, accumulates});
}

static void expert_bias_backward(struct device *device, const struct linear *op, struct tensor dy, float *dweights)
{
    for_rows(cpu_of(device), bias_backward_task,
             &(struct permute_args){op->routing, dy, .bias = op->parts[0].bias, .dweights = dweights});
}

void routing_install(struct device *device)
{
    device->linear.expert_bias_backward = expert_bias_backward;
    device->linear.route = route;
    device->linear.route_backward = route_backward;
}
