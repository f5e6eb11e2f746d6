/* A scan's backward pass, in the chunked form, on the tensor cores (as in flash-linear-attention's chunk
 * kernels).
 *
 * Take one head and one chunk, whose rows form the matrices Q, K, V, O and D (the deltas). S is the state before the
 * chunk, and G is the gradient of the state after it. With b = beta / n as in scan.cuh, c = 1 / sqrt(key size), and *
 * for the elementwise product, let
 *
 *     f[i] = the decay from the chunk's start through row i     e[i] = the decay from after row i to the chunk's end
 *     M[i][j] = the decay from after row j through row i, for i >= j, and otherwise 0; N is M without its diagonal
 *     P = c Q K' * M     T = (I + diag(b) (K K' * N))^-1 diag(b)
 *
 * Every decay is the exponential of a sum that is not positive, so nothing overflows and no decay is divided by
 * another.
 *
 *   1. For all chunks in parallel, scan_intra_chunk.cu computes f, e, P and T.
 *   2. Forward in time, scan_states.cu computes    next S = f[last] S + K' diag(e b) D
 *   3. and backward in time                        dV = T' (P' dO + diag(e) K G)
 *                                                  earlier G = f[last] G + c Q' diag(f) dO - K' diag(f) dV.
 *   4. For all chunks in parallel, scan_gradients.cu computes the gradients of q, k and the gates.
 *
 * Mamba-2 lacks all that comes from the delta's dependence on the state. There D = V, c = 1 and T = diag(b), the
 * earlier G has no term with K, and dV has the further term skip * dO. */
#pragma once

#include "kernels/cuda/recurrence/fragments.cuh"
#include "kernels/cuda/recurrence/scan.cuh"
#include "kernels/cuda/recurrence/workspace.h"

constexpr int CHUNK_FRAGMENTS = SCAN_CHUNK / FRAGMENT;

/* A chunk's log2(f), f, e and b. Rows past the chunk's end have a decay of 1 and a b of 0. */
struct chunk_gates {
    float log2_decay_from_start[SCAN_CHUNK], decay_from_start[SCAN_CHUNK], decay_to_end[SCAN_CHUNK], b[SCAN_CHUNK];

    /* Returns M[i][j], for i >= j. */
    INLINE float decay_between(int i, int j) const
    {
        return fast_exp2(log2_decay_from_start[i] - log2_decay_from_start[j]);
    }
};

/* The results of step 1 for one head of one chunk: P, T' and the gates. Mamba-2 leaves T' unused. */
struct intra_chunk {
    blocked_tile<SCAN_CHUNK, SCAN_CHUNK> p, t_transposed;
    chunk_gates gates;
};
static_assert(sizeof(intra_chunk) == INTRA_CHUNK_BYTES);

/* Returns the bytes of an intra_chunk that are in use. */
static inline size_t intra_chunk_bytes(const struct scan &op)
{
    return sizeof(intra_chunk) - (op.rule == SCAN_DELTA ? 0 : sizeof(intra_chunk::t_transposed));
}

/* Of a function template with a key size and a rule as its parameters, this is the instance for the op. */
#define SCAN_INSTANCE_FOR_RULE(function, size, op) \
    ((op).rule == SCAN_DELTA ? function<size, SCAN_DELTA> : function<size, SCAN_MAMBA>)
#define SCAN_INSTANCE(function, op)                                                                       \
    (padded_key_size((op).shape) == SMALL_KEY_SIZE ? SCAN_INSTANCE_FOR_RULE(function, SMALL_KEY_SIZE, op) \
                                                   : SCAN_INSTANCE_FOR_RULE(function, GPU_MAX_STATE_SIZE, op))

template <int KEY_SIZE> using state_block = blocked_tile<BLOCK_V, KEY_SIZE>;

/* The argument of all four steps, with pointers into the workspace. */
struct scan_backward_params {
    struct scan op;
    struct scan_gradients d;
    intra_chunk *intra;     /* [chunks][heads] */
    bf16 *states, *dstates; /* S and G: [chunks][heads][value blocks] of state_block */
    float *branch_states;   /* each inner range's last S in step 2; each branch's earliest G in step 3 */

    INLINE intra_chunk &intra_chunk_of(int chunk, int head) const
    {
        return intra[(size_t)chunk * op.shape.heads.queries + head];
    }

    template <int KEY_SIZE>
    INLINE state_block<KEY_SIZE> &state_block_of(bf16 *all, int chunk, int head, int v_block) const
    {
        return ((state_block<KEY_SIZE> *)
                    all)[((size_t)chunk * op.shape.heads.queries + head) * v_block_count(op.shape) + v_block];
    }
};

/* These functions launch steps 1 to 4. */
void scan_compute_intra_chunk(struct device *device, const scan_backward_params &params);
void scan_carry_states(struct device *device, const scan_backward_params &params);
void scan_carry_gradients(struct device *device, const scan_backward_params &params);
void scan_compute_gradients(struct device *device, const scan_backward_params &params);
