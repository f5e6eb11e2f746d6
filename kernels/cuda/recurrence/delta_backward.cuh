/* The delta rule's backward pass, in chunks on the tensor cores.
 *
 * Take one head and one chunk, whose rows make the matrices Q, K, V, O and D (the deltas). S is the state before the
 * chunk, and G the gradient of the state after it. With delta.cuh's b, c = 1 / sqrt(key size) and * item by item, let
 *
 *     f[i] = the decay from the start through row i     e[i] = that from after row i to the end
 *     M[i][j] = that from after row j through row i, for i >= j, and otherwise 0; N is M without its diagonal
 *     P = c Q K' * M     T = (I + diag(b) (K K' * N))^-1 diag(b)
 *
 * Every decay is the exponential of a sum that is not positive, so nothing overflows and nothing is divided.
 *
 *   1. For all chunks side by side, delta_factors.cu computes f, e, P and T.
 *   2. Forward in time, delta_scans.cu computes    next S = f[last] S + K' diag(e b) D
 *   3. and backward in time                        dV = T' (P' dO + diag(e) K G)
 *                                                  earlier G = f[last] G + c Q' diag(f) dO - K' diag(f) dV.
 *   4. For all chunks side by side, delta_gradients.cu computes the gradients of q, k and the gates. */
#pragma once

#include "kernels/cuda/recurrence/delta.cuh"
#include "kernels/cuda/recurrence/squares.cuh"

constexpr int CHUNK_SQUARES = SCAN_CHUNK / SIDE;

/* Rows past the chunk's end have a decay of 1 and a b of 0. */
struct chunk_gates {
    float log2_from_start[SCAN_CHUNK], from_start[SCAN_CHUNK], to_end[SCAN_CHUNK], b[SCAN_CHUNK];

    /* M[i][j], for i >= j. */
    INLINE float between(int i, int j) const
    {
        return fast_exp2(log2_from_start[i] - log2_from_start[j]);
    }
};

struct chunk_factors {
    blocked_tile<SCAN_CHUNK, SCAN_CHUNK> p, t_transposed;
    chunk_gates gates;
};

/* The kernels are compiled for two key sizes, to which smaller ones are padded. */
constexpr int FEW_KEYS = 32;

static inline int padded_keys(const struct delta_rule &op)
{
    return op.shape.heads.size <= FEW_KEYS ? FEW_KEYS : LARGEST_STATE;
}

/* S and G are kept transposed, in slices of this many values. */
constexpr int SLICE_VALUES = 32;

template <int KEYS> using state_slice = blocked_tile<SLICE_VALUES, KEYS>;

static inline ON_DEVICE int slice_count(const struct delta_rule &op)
{
    return CEIL_DIV(op.shape.value_size, SLICE_VALUES);
}

/* Of all the heads' states, padded as they are here. */
static inline size_t sliced_state_items(const struct delta_rule &op)
{
    return (size_t)op.shape.heads.queries * (size_t)(slice_count(op) * SLICE_VALUES * padded_keys(op));
}

/* The arguments of all the steps, with the parts of the workspace. */
struct delta_backward {
    struct delta_rule op;
    struct delta_gradients d;
    chunk_factors *factors;   /* [chunks][heads] */
    bf16 *states, *gradients; /* S and G: [chunks][heads][slices] of state_slice */
    float *forks;             /* in step 2 each inner range's last S, and in step 3 each branch's earliest G */

    INLINE chunk_factors &factors_of(int chunk, int head) const
    {
        return factors[(size_t)chunk * op.shape.heads.queries + head];
    }

    template <int KEYS> INLINE state_slice<KEYS> &slice_of(bf16 *all, int chunk, int head, int slice) const
    {
        return ((state_slice<KEYS> *)all)[((size_t)chunk * op.shape.heads.queries + head) * slice_count(op) + slice];
    }
};

void delta_compute_factors(struct device *device, const delta_backward &pass);
void delta_scan_states(struct device *device, const delta_backward &pass);
void delta_scan_gradients(struct device *device, const delta_backward &pass);
void delta_compute_gradients(struct device *device, const delta_backward &pass);
