/* The online softmax of the forward kernels. The keys are cut into splits of SPLIT_SIZE, each with a softmax of its
 * own, and the splits are merged in order: see attention_forward.cu. */
#pragma once

#include "kernels/cuda/attention/head_tiles.cuh"

/* The running maximum before any score. It is finite, so that subtracting it from itself gives 0 and not NaN. */
constexpr float INITIAL_MAXIMUM = -1e30F;

/* The state of an online softmax: the highest scaled score so far, and the sum of 2^(score - maximum). */
struct __align__(8) softmax_state
{
    float maximum, sum;
};
static_assert(sizeof(softmax_state) == SOFTMAX_STATE_BYTES);

/* The scales for the accumulators of the earlier splits and of the next split, when the two are added. */
struct merge_scales {
    float earlier, later;
};

INLINE float merged(float earlier, float later, merge_scales scales)
{
    return fmaf(later, scales.later, earlier * scales.earlier);
}

/* Merges `earlier` into `later`, and returns the scales for their accumulators. */
INLINE merge_scales merge_states(softmax_state earlier, softmax_state &later)
{
    float maximum = fmaxf(earlier.maximum, later.maximum);
    merge_scales scales = {fast_exp2(earlier.maximum - maximum), fast_exp2(later.maximum - maximum)};
    later = {maximum, merged(earlier.sum, later.sum, scales)};
    return scales;
}

INLINE float output_scale(softmax_state state)
{
    return __fdividef(1, state.sum);
}

INLINE float logsumexp(softmax_state state)
{
    return fmaf(state.maximum, (float)M_LN2, logf(state.sum));
}

/* A lane's registers for the split that its warp is working on, with a softmax state for each of its two rows. Until
 * the split ends, a state's sum covers only the lane's own columns. */
template <int HEAD_SIZE> struct split_acc {
    float acc[HEAD_SIZE / 8][4];
    softmax_state states[2];
};

template <int HEAD_SIZE> INLINE void begin_split(split_acc<HEAD_SIZE> &running)
{
    clear(running.acc);
    running.states[0] = running.states[1] = {INITIAL_MAXIMUM, 0};
}

/* Runs one step of the online softmax for the lane's row `r`: turns the scores into unnormalized probabilities, and
 * rescales the accumulators to the new maximum. */
template <int HEAD_SIZE, int COUNT>
INLINE void softmax_step(split_acc<HEAD_SIZE> &running, float (&scores)[COUNT][4], int r, float scale)
{
    softmax_state &state = running.states[r];
    float lane_maximum = -INFINITY, step_sum = 0;
    UNROLLED
    for (int i = 0; i < 2 * COUNT; i++)
        lane_maximum = fmaxf(lane_maximum, scores[i / 2][2 * r + i % 2]);
    float maximum = fmaxf(state.maximum, warp_reduce_max<QUAD>(lane_maximum) * scale),
          rescale = fast_exp2(state.maximum - maximum);
    UNROLLED
    for (int i = 0; i < 2 * COUNT; i++) {
        float &score = scores[i / 2][2 * r + i % 2];
        score = fast_exp2(fmaf(score, scale, -maximum));
        step_sum += score;
    }
    state = {maximum, fmaf(state.sum, rescale, step_sum)};
    UNROLLED
    for (int j = 0; j < HEAD_SIZE / 8; j++)
        running.acc[j][2 * r] *= rescale, running.acc[j][2 * r + 1] *= rescale;
}

/* Merges the results of one query's splits that ran in parallel: it sets `result`, and returns two columns of the
 * accumulators. `states` and `acc` point into split 0 of arrays of [splits][queries] and [splits][queries][size].
 * Several splits are loaded at a time, to overlap their latency. */
INLINE float2 merge_pair(softmax_state &result, const softmax_state *states, const float *acc, size_t queries, int size,
                         int splits)
{
    constexpr int BATCHED_LOADS = 8;
    float2 sum = {0, 0};
    result = {INITIAL_MAXIMUM, 0};
    for (int first = 0; first < splits; first += BATCHED_LOADS) {
        softmax_state loaded[BATCHED_LOADS];
        float2 partials[BATCHED_LOADS];
        UNROLLED
        for (int i = 0; i < BATCHED_LOADS; i++) {
            size_t at = MIN(first + i, splits - 1) * queries;
            loaded[i] = states[at];
            partials[i] = *(const float2 *)&acc[at * size];
        }
        UNROLLED
        for (int i = 0; i < BATCHED_LOADS; i++) {
            merge_scales scales = merge_states(result, loaded[i]);
            if (first + i < splits) {
                sum = {merged(sum.x, partials[i].x, scales), merged(sum.y, partials[i].y, scales)};
                result = loaded[i];
            }
        }
    }
    return sum;
}
