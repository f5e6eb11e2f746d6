/* Choosing experts, and moving rows to their places and back. */
#include "kernels/cpu/ops/ops.h"

struct job {
    const struct routing *routing;
    const float *from;
    float *to;
    size_t width;
};

static void choose_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct routing *routing = context;
    size_t experts = (size_t)routing->experts, chosen = (size_t)routing->chosen;
    for (size_t row = begin; row < end; row++) {
        float *scores = routing->scores + row * experts, kept[chosen];
        int *picks = routing->picks + row * chosen;
        row_rank(scores, routing->experts, routing->chosen, picks);
        float sum = row_exp(scores, experts, scores[picks[0]], 1, scores);
        if (routing->normalizes) {
            sum = 0;
            for (size_t i = 0; i < chosen; i++)
                sum += kept[i] = scores[picks[i]];
            memset(scores, 0, experts * sizeof *scores);
            for (size_t i = 0; i < chosen; i++)
                scores[picks[i]] = kept[i];
        }
        row_scale(scores, experts, 1 / sum, scores);
    }
}

static int *starts_of(const struct routing *routing, int expert)
{
    bool is_here = expert >= routing->first && expert < routing->first + routing->count;
    return is_here ? routing->starts + (size_t)(expert - routing->first) * ((size_t)routing->rows + 1) : NULL;
}

static void route(struct device *device, const struct routing *routing)
{
    size_t rows = (size_t)routing->rows, pairs = rows * (size_t)routing->chosen,
           count = (size_t)routing->count * (rows + 1);
    pool_run(cpu_of(device)->pool, rows, rows_per_task((size_t)routing->experts * LANES), choose_task, routing);
    memset(routing->starts, 0, count * sizeof(int));
    for (size_t pair = 0; pair < pairs; pair++)
        if (starts_of(routing, routing->picks[pair]))
            starts_of(routing, routing->picks[pair])[pair / (size_t)routing->chosen + 1] = 1;
    for (size_t i = 1; i < count; i++)
        routing->starts[i] += routing->starts[i - 1];
    memset(routing->weights, 0, (size_t)routing_places(routing) * sizeof(float));
    for (size_t pair = 0; pair < pairs; pair++) {
        const int *starts = starts_of(routing, routing->picks[pair]);
        size_t row = pair / (size_t)routing->chosen;
        routing->places[pair] = starts ? starts[row] : -1;
        if (starts)
            routing->weights[starts[row]] =
                routing->scores[row * (size_t)routing->experts + (size_t)routing->picks[pair]];
    }
}

static void route_backward(struct device *device, const struct routing *routing, const float *dweights)
{
    (void)device;
    size_t experts = (size_t)routing->experts, chosen = (size_t)routing->chosen;
    for (size_t row = 0; row < (size_t)routing->rows; row++) {
        const int *picks = routing->picks + row * chosen, *places = routing->places + row * chosen;
        float *scores = routing->scores + row * experts, mean = 0;
        for (size_t i = 0; i < chosen; i++)
            mean += places[i] >= 0 ? routing->weights[places[i]] * dweights[places[i]] : 0;
        row_scale(scores, experts, -mean, scores);
        for (size_t i = 0; i < chosen; i++)
            scores[picks[i]] += places[i] >= 0 ? routing->weights[places[i]] * dweights[places[i]] : 0;
    }
}

static void dispatch_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct job *job = context;
    size_t chosen = (size_t)job->routing->chosen;
    for (size_t pair = begin * chosen; pair < end * chosen; pair++)
        if (job->routing->places[pair] >= 0)
            memcpy(job->to + (size_t)job->routing->places[pair] * job->width, job->from + pair / chosen * job->width,
                   job->width * sizeof(float));
}

static void combine_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct job *job = context;
    size_t chosen = (size_t)job->routing->chosen;
    for (size_t pair = begin * chosen; pair < end * chosen; pair++) {
        float *row = job->to + pair / chosen * job->width;
        if (job->routing->places[pair] >= 0)
            row_add(row, job->from + (size_t)job->routing->places[pair] * job->width, job->width, row);
    }
}

static void for_rows(struct device *device, pool_task *task, const struct job *job)
{
    pool_run(cpu_of(device)->pool, (size_t)job->routing->rows, rows_per_task(job->width * (size_t)job->routing->chosen),
             task, job);
}

static void dispatch(struct device *device, const struct routing *routing, const float *x, int width, float *grouped)
{
    for_rows(device, dispatch_task, &(struct job){routing, x, grouped, (size_t)width});
}

static void combine(struct device *device, const struct routing *routing, const float *grouped, int width, float *x)
{
    for_rows(device, combine_task, &(struct job){routing, grouped, x, (size_t)width});
}

void routing_install(struct device *device)
{
    device->route = route;
    device->route_backward = route_backward;
    device->dispatch = dispatch;
    device->combine = combine;
}
