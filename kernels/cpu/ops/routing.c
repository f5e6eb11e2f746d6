/* The routing of a mixture of experts (`struct routing`): choosing each row's experts, copying rows to their permuted
 * rows, and summing them back. A "pair" is a row and one of its chosen experts, with the index row * top_k + i. */
#include "kernels/cpu/ops/linear.h"

/* Picks each row's top_k experts, and turns its logits into a softmax. */
static void choose_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct routing *routing = argument;
    size_t experts = (size_t)routing->experts, top_k = (size_t)routing->top_k;
    for (size_t row = begin; row < end; row++) {
        float *scores = tensor_floats(routing->scores, row), kept[top_k];
        int *top_experts = routing->top_experts + row * top_k;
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
        routing->weights[permuted_row] = tensor_floats(routing->scores, pair / top_k)[routing->top_experts[pair]];
    }
}

/* The softmax's backward pass: dlogits = scores * (dscores - scores . dscores), where dscores is zero except at the
 * chosen local experts. */
static void route_backward(struct device *device, const struct routing *routing, const float *dweights,
                           struct tensor dlogits)
{
    (void)device;
    size_t top_k = (size_t)routing->top_k;
    for (size_t row = 0; row < (size_t)routing->batch->rows; row++) {
        const int *top_experts = routing->top_experts + row * top_k,
                  *permuted_rows = routing->permuted_rows + row * top_k;
        float *out = tensor_floats(dlogits, row), mean = 0;
        for (size_t i = 0; i < top_k; i++)
            mean += permuted_rows[i] >= 0 ? routing->weights[permuted_rows[i]] * dweights[permuted_rows[i]] : 0;
        row_scale(tensor_floats(routing->scores, row), (size_t)routing->experts, -mean, out);
        for (size_t i = 0; i < top_k; i++)
            out[top_experts[i]] +=
                permuted_rows[i] >= 0 ? routing->weights[permuted_rows[i]] * dweights[permuted_rows[i]] : 0;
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

void routing_install(struct device *device)
{
    device->linear.route = route;
    device->linear.route_backward = route_backward;
}
