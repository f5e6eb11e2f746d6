/* Choosing experts, and moving rows to their places and back. The host never learns the choices. */
#include "kernels/cuda/kernel.cuh"

/* An expert's place among the picks is the number of those that beat it. */
INLINE void choose(const struct routing &routing, size_t row, int lane)
{
    float *scores = routing.scores + row * routing.experts;
    merit best = 0, least = 0;
    for (int expert = lane; expert < routing.experts; expert += WARP) {
        merit own = merit_of(scores, expert);
        int place = 0;
        for (int other = 0; other < routing.experts; other++)
            place += merit_of(scores, other) > own;
        if (place < routing.chosen)
            routing.picks[row * routing.chosen + place] = expert;
        best = MAX(best, own);
        least = place == routing.chosen - 1 && routing.normalizes ? own : least;
    }
    float maximum = scores[column_of(team_max(best))], sum = 0;
    least = team_max(least);
    __syncwarp(); /* a shuffle does not order memory */
    for (int expert = lane; expert < routing.experts; expert += WARP)
        sum += scores[expert] = merit_of(scores, expert) >= least ? expf(scores[expert] - maximum) : 0;
    sum = team_sum(sum);
    for (int expert = lane; expert < routing.experts; expert += WARP)
        scores[expert] /= sum;
}

/* Sets the expert's starts as if it were the first, and returns how many rows it has. */
INLINE int count_rows(const struct routing &routing, int expert, int lane)
{
    int *starts = routing.starts + (size_t)expert * (routing.rows + 1), before = 0;
    for (int first = 0; first <= routing.rows; first += WARP) {
        int row = first + lane;
        bool comes = false;
        for (int i = 0; row < routing.rows && i < routing.chosen; i++)
            comes = comes || routing.picks[(size_t)row * routing.chosen + i] == routing.first + expert;
        unsigned comers = __ballot_sync(ALL_LANES, comes);
        if (row <= routing.rows)
            starts[row] = before + __popc(comers & ((1U << lane) - 1));
        before += __popc(comers);
    }
    return before;
}

static void route(struct device *device, const struct routing *given)
{
    const struct routing routing = *given;
    int *counts = (int *)cuda_borrow(device, routing.count * sizeof(int));
    device->zero(device, routing.weights, routing_places(given) * sizeof(float));
    for_each<WARP>(device, routing.rows, [=] __device__(size_t row, int lane) { choose(routing, row, lane); });
    for_each<WARP>(device, routing.count, [=] __device__(size_t expert, int lane) {
        int count = count_rows(routing, (int)expert, lane);
        if (lane == 0)
            counts[expert] = count;
    });
    for_each<WARP>(device, routing.count, [=] __device__(size_t expert, int lane) {
        int before = 0;
        for (size_t other = lane; other < expert; other += WARP)
            before += counts[other];
        before = team_sum(before);
        for (int row = lane; row <= routing.rows; row += WARP)
            routing.starts[expert * (routing.rows + 1) + row] += before;
    });
    for_each(device, (size_t)routing.rows * routing.chosen, [=] __device__(size_t pair) {
        size_t row = pair / routing.chosen;
        int expert = routing.picks[pair] - routing.first;
        int place = routing.places[pair] =
            expert >= 0 && expert < routing.count ? routing.starts[(size_t)expert * (routing.rows + 1) + row] : -1;
        if (place >= 0)
            routing.weights[place] = routing.scores[row * routing.experts + routing.picks[pair]];
    });
}

static void route_backward(struct device *device, const struct routing *given, const float *dweights)
{
    const struct routing routing = *given;
    for_each(device, (size_t)routing.rows * routing.experts, [=] __device__(size_t i) {
        size_t first = i / routing.experts * routing.chosen;
        float mean = 0, own = 0;
        for (size_t pair = first; pair < first + routing.chosen; pair++) {
            int place = routing.places[pair];
            mean += place >= 0 ? routing.weights[place] * dweights[place] : 0;
            own = place >= 0 && routing.picks[pair] == (int)(i % routing.experts) ? dweights[place] : own;
        }
        routing.scores[i] *= own - mean;
    });
}

static void dispatch(struct device *device, const struct routing *given, const float *x, int width, float *grouped)
{
    const struct routing routing = *given;
    for_each(device, (size_t)routing.rows * routing.chosen * width, [=] __device__(size_t i) {
        int place = routing.places[i / width];
        if (place >= 0)
            grouped[(size_t)place * width + i % width] = x[i / width / routing.chosen * width + i % width];
    });
}

static void combine(struct device *device, const struct routing *given, const float *grouped, int width, float *x)
{
    const struct routing routing = *given;
    for_each(device, (size_t)routing.rows * width, [=] __device__(size_t i) {
        const int *places = routing.places + i / width * routing.chosen;
        float sum = x[i];
        for (int pick = 0; pick < routing.chosen; pick++)
            sum += places[pick] >= 0 ? grouped[(size_t)places[pick] * width + i % width] : 0;
        x[i] = sum;
    });
}

void cuda_install_routing(struct device *device)
{
    device->route = route;
    device->route_backward = route_backward;
    device->dispatch = dispatch;
    device->combine = combine;
}
