/* The short convolution and the gated delta rule, row by row, with their states in registers.
 *
 * The passes are those that kernels/cpu/ops/delta_rule.c derives. Here a few lanes share one line of a state: a column,
 * or for two of the backward passes a row. */
#include "kernels/cuda/kernel.cuh"

constexpr int EARLIER = CONVOLUTION_TAPS - 1;
constexpr int LINE_TEAM = 8, LINES = WARP / LINE_TEAM, HELD = LARGEST_STATE / LINE_TEAM;

static struct recurrence described(struct device *device, struct recurrence recurrence)
{
    recurrence.stretches = describe(device, recurrence.stretches, recurrence.trees[recurrence.tree_count]);
    recurrence.trees = describe(device, recurrence.trees, recurrence.tree_count + 1);
    return recurrence;
}

/* Where a thread's values lie in a slot. Those from `count` on have no place. */
struct places {
    int first, step, count;
};

/* Takes COUNT values through a tree. Going forward a stretch sets its slot, and going backward it adds to what its
 * siblings have left there. */
template <bool BACKWARD, int COUNT, class Step>
INLINE void walk(const struct recurrence &recurrence, size_t tree, float (&state)[COUNT], places own, Step step)
{
    float *slots = recurrence.slots + own.first;
    int first = recurrence.trees[tree], count = recurrence.trees[tree + 1] - first;
    for (int index = 0; index < count; index++) {
        const struct stretch stretch = recurrence.stretches[first + (BACKWARD ? count - 1 - index : index)];
        int from = BACKWARD ? stretch.to : stretch.from, to = BACKWARD ? stretch.from : stretch.to;
        UNROLLED
        for (int i = 0; i < COUNT; i++)
            state[i] = from >= 0 && i < own.count ? (slots + from * recurrence.slot_stride)[i * own.step] : 0;
        ROLLED
        for (int i = 0; i < stretch.rows; i++)
            step((size_t)stretch.first_row + (BACKWARD ? stretch.rows - 1 - i : i));
        UNROLLED
        for (int i = 0; i < COUNT; i++) {
            if (to >= 0 && i < own.count) {
                float *kept = slots + to * recurrence.slot_stride + i * own.step;
                *kept = BACKWARD ? *kept + state[i] : state[i];
            }
        }
    }
}

/* Going backward, the window holds what later rows have added to the gradients of the rows in it. */
template <bool BACKWARD>
INLINE void convolve_channel(const struct convolution &op, size_t item, const float *from, float *to)
{
    int channel = (int)(item % op.channels);
    float window[EARLIER] = {}, weights[CONVOLUTION_TAPS];
    UNROLLED
    for (int tap = 0; tap < CONVOLUTION_TAPS; tap++)
        weights[tap] = op.weights[channel * CONVOLUTION_TAPS + tap];

    walk<BACKWARD>(op.recurrence, item / op.channels, window, {channel, op.channels, EARLIER}, [&](size_t row) {
        size_t index = row * op.channels + channel;
        if (BACKWARD) {
            float dsum = from[index] * silu_slope(op.sums[index]);
            to[index] = fmaf(weights[EARLIER], dsum, window[EARLIER - 1]);
            UNROLLED
            for (int tap = EARLIER - 1; tap > 0; tap--)
                window[tap] = fmaf(weights[tap], dsum, window[tap - 1]);
            window[0] = weights[0] * dsum;
            return;
        }
        float x = from[index], sum = 0;
        UNROLLED
        for (int tap = 0; tap < EARLIER; tap++) {
            sum = fmaf(weights[tap], window[tap], sum);
            window[tap] = tap + 1 < EARLIER ? window[(tap + 1) % EARLIER] : x;
        }
        op.sums[index] = sum = fmaf(weights[EARLIER], x, sum);
        to[index] = sum * sigmoid(sum);
    });
}

template <bool BACKWARD>
static void convolve(struct device *device, const struct convolution *given, const float *from, float *to)
{
    struct convolution op = *given;
    op.recurrence = described(device, op.recurrence);
    if (BACKWARD)
        recurrence_clear(device, &op.recurrence);
    for_each(device, (size_t)op.recurrence.tree_count * op.channels,
             [=] __device__(size_t item) { convolve_channel<BACKWARD>(op, item, from, to); });
}

struct line {
    float values[HELD];
    int member, length;

    /* line . z, which all of its lanes get */
    INLINE float read(const float *z) const
    {
        float sum = 0;
        UNROLLED
        for (int i = 0; i < HELD; i++)
            sum = member + i * LINE_TEAM < length ? fmaf(z[member + i * LINE_TEAM], values[i], sum) : sum;
        return team_sum<LINE_TEAM>(sum);
    }

    /* line = keep * line + x y */
    INLINE void update(float keep, const float *x, float y)
    {
        UNROLLED
        for (int i = 0; i < HELD; i++)
            values[i] = member + i * LINE_TEAM < length ? fmaf(x[member + i * LINE_TEAM], y, keep * values[i]) : 0;
    }
};

enum pass { FORWARD, VALUES, KEYS, QUERIES };

/* Lines past the last do its work again, so that the warp stays whole, and write nothing. */
template <pass PASS>
INLINE void run_line(const struct delta_rule &op, const struct delta_gradients &d, size_t item, int lane)
{
    int size = op.heads.size, across = PASS < KEYS ? op.value_size : size, warps = CEIL_DIV(across, LINES);
    int wanted = (int)(item % warps) * LINES + lane / LINE_TEAM, at = MIN(wanted, across - 1),
        head = (int)(item / warps % op.heads.queries);
    int key_head = (head + op.heads.group_offset) / op.heads.group;
    float key_scale = 1 / sqrtf((float)size), query_scale = 1 / (float)size;
    line state;
    state.member = lane % LINE_TEAM;
    state.length = PASS < KEYS ? size : op.value_size;
    bool writes = wanted == at && state.member == 0;
    places own = {(head * across + at) * state.length + state.member, LINE_TEAM,
                  wanted == at ? CEIL_DIV(state.length - state.member, LINE_TEAM) : 0};
    walk<PASS == VALUES || PASS == KEYS>(
        op.recurrence, item / warps / op.heads.queries, state.values, own, [&](size_t row) {
            size_t index = row * op.heads.queries + head, value = index * op.value_size, own_key = index * size + at;
            const float *q = op.q + (row * op.heads.keys + key_head) * size, *k = op.k + (q - op.q);
            float decay = op.decays[index], fading = decay * key_scale, writing = op.strengths[index] * key_scale;
            if (PASS == FORWARD) {
                float surprise = op.v[value + at] - fading * state.read(k);
                state.update(decay, k, writing * surprise);
                float out = query_scale * state.read(q);
                if (writes)
                    op.surprises[value + at] = surprise, op.out[value + at] = out;
            } else if (PASS == VALUES) {
                state.update(1, q, query_scale * d.out[value + at]);
                float dv = writing * state.read(k);
                state.update(decay, k, -fading * dv);
                if (writes)
                    d.v[value + at] = dv;
            } else if (PASS == KEYS) {
                state.update(1, d.out + value, query_scale * q[at]);
                float dk = writing * state.read(op.surprises + value);
                state.update(decay, d.v + value, -fading * k[at]);
                if (writes)
                    d.head_k[own_key] = dk;
            } else {
                float dk = -fading * state.read(d.v + value);
                state.update(decay, op.surprises + value, writing * k[at]);
                float dq = query_scale * state.read(d.out + value);
                if (writes)
                    d.head_k[own_key] += dk, d.head_q[own_key] = dq;
            }
        });
}

template <pass PASS>
static void run_lines(struct device *device, const struct delta_rule op, const struct delta_gradients d)
{
    size_t warps = CEIL_DIV(PASS < KEYS ? op.value_size : op.heads.size, LINES);
    if (PASS == VALUES || PASS == KEYS)
        recurrence_clear(device, &op.recurrence);
    for_each<WARP>(device, warps * op.heads.queries * op.recurrence.tree_count,
                   [=] __device__(size_t item, int lane) { run_line<PASS>(op, d, item, lane); });
}

static void apply_delta_rule(struct device *device, const struct delta_rule *given)
{
    struct delta_rule op = *given;
    op.recurrence = described(device, op.recurrence);
    size_t heads = op.heads.queries;
    for_each(device, op.recurrence.rows * heads, [=] __device__(size_t i) {
        float x = op.a[i] + op.biases[i % heads];
        op.decays[i] = expf(-expf(op.rates[i % heads]) * (x > 20 ? x : log1pf(expf(x))));
        op.strengths[i] = sigmoid(op.b[i]);
    });
    run_lines<FORWARD>(device, op, {});
}

INLINE void sum_decay_terms(const struct delta_rule &op, const struct delta_gradients &d, size_t item)
{
    int head = (int)(item % op.heads.queries);
    float sum[1] = {};

    walk<true>(op.recurrence, item / op.heads.queries, sum, {head, 1, 1}, [&](size_t row) {
        size_t index = row * op.heads.queries + head;
        sum[0] += d.a[index];
        d.a[index] = -sum[0] * expf(op.rates[head]) * sigmoid(op.a[index] + op.biases[head]);
    });
}

static void delta_rule_backward(struct device *device, const struct delta_rule *given,
                                const struct delta_gradients *gradients)
{
    struct delta_rule op = *given;
    const struct delta_gradients d = *gradients;
    const struct head_shape heads = op.heads;
    size_t rows = op.recurrence.rows;
    op.recurrence = described(device, op.recurrence);
    run_lines<VALUES>(device, op, d);
    run_lines<KEYS>(device, op, d);
    run_lines<QUERIES>(device, op, d);
    for_each<WARP>(device, rows * heads.queries, [=] __device__(size_t index, int lane) {
        size_t value = index * op.value_size;
        float term = warp_dot(d.out + value, op.out + value, op.value_size, lane) -
                     warp_dot(d.v + value, op.v + value, op.value_size, lane);
        float db = warp_dot(d.v + value, op.surprises + value, op.value_size, lane) * (1 - op.strengths[index]);
        if (lane == 0)
            d.a[index] = term, d.b[index] = db;
    });
    recurrence_clear(device, &op.recurrence);
    for_each(device, (size_t)op.recurrence.tree_count * heads.queries,
             [=] __device__(size_t item) { sum_decay_terms(op, d, item); });
    for_each(device, rows * heads.keys * heads.size, [=] __device__(size_t i) {
        int first = (int)(i / heads.size % heads.keys) * heads.group - heads.group_offset;
        float dq = 0, dk = 0;
        for (int head = MAX(first, 0); head < MIN(first + heads.group, heads.queries); head++) {
            size_t source = (i / heads.size / heads.keys * heads.queries + head) * heads.size + i % heads.size;
            dq += d.head_q[source];
            dk += d.head_k[source];
        }
        d.q[i] = dq;
        d.k[i] = dk;
    });
}

void cuda_install_recurrence(struct device *device)
{
    device->convolve = convolve<false>;
    device->convolve_backward = convolve<true>;
    device->delta_rule = apply_delta_rule;
    device->delta_rule_backward = delta_rule_backward;
}
