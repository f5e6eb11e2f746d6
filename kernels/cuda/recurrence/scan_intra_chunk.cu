/* Step 1 of scan_backward.cuh: the gates, P and T. A block takes one head of one chunk. One warp computes the gates,
 * each warp then computes 16 rows of Q K' and K K', and finally each of the first 64 threads solves for one column of
 * T. */
#include "kernels/cuda/recurrence/scan_backward.cuh"

constexpr int THREADS = CHUNK_FRAGMENTS * WARP;

/* A row's log2(decay) is clamped here. Any lower value also erases the state, but would cost the cumulative sums of the
 * other rows their precision. */
constexpr float MIN_LOG2_DECAY = -60;

template <int KEY_SIZE> struct intra_chunk_shared {
    swizzled_tile<SCAN_CHUNK, KEY_SIZE> q, k;
    chunk_gates gates;
    float system[SCAN_CHUNK][SCAN_CHUNK + 4]; /* the transpose of diag(b) (K K' * N) */
};

/* The first warp computes the gates, with two rows per lane and a prefix sum of log2(decay). */
template <scan_rule RULE>
INLINE void compute_gates(const struct scan &op, struct scan_chunk chunk, int head, chunk_gates &gates)
{
    int lane = (int)threadIdx.x;
    float logs[2] = {};
    UNROLLED
    for (int i = 0; i < 2; i++) {
        int row = 2 * lane + i;
        float b = 0;
        if (row < chunk.rows) {
            row_gates own = gates_of<RULE>(op, head, load_gate_inputs<RULE>(op, chunk.first_row + row, head));
            b = own.b;
            logs[i] = own.log2_decay < MIN_LOG2_DECAY ? MIN_LOG2_DECAY : own.log2_decay;
        }
        gates.b[row] = b;
    }
    float sum = logs[0] + logs[1];
    UNROLLED
    for (int distance = 1; distance < WARP; distance *= 2) {
        float earlier = __shfl_up_sync(ALL_LANES, sum, distance);
        sum += lane >= distance ? earlier : 0;
    }
    float total = __shfl_sync(ALL_LANES, sum, WARP - 1);
    UNROLLED
    for (int i = 0; i < 2; i++) {
        float log = i == 0 ? sum - logs[1] : sum;
        gates.log2_decay_from_start[2 * lane + i] = log;
        gates.decay_from_start[2 * lane + i] = fast_exp2(log);
        gates.decay_to_end[2 * lane + i] = fast_exp2(total - log);
    }
}

/* Each warp computes one row of fragments of P, and of the triangular system that defines T. */
template <scan_rule RULE, int KEY_SIZE>
INLINE void compute_p_and_system(intra_chunk_shared<KEY_SIZE> &smem, int rows, float scale, intra_chunk &out)
{
    int fragment_row = (int)threadIdx.x / WARP;
    ROLLED
    for (int fragment_column = 0; fragment_column < CHUNK_FRAGMENTS; fragment_column++) {
        MAIN_LOOP
        acc_fragment qk = {}, kk = {};
        if (fragment_column <= fragment_row && fragment_row * FRAGMENT < rows) {
            UNROLLED
            for (int step = 0; step < KEY_SIZE / FRAGMENT; step++) {
                operand_fragment keys = load_b_transposed(smem.k, fragment_column, step);
                qk.add_matmul(load_a(smem.q, fragment_row, step), keys);
                if constexpr (RULE == SCAN_DELTA)
                    kk.add_matmul(load_a(smem.k, fragment_row, step), keys);
            }
        }
        UNROLLED
        for (int element = 0; element < 8; element++) {
            int i = fragment_row * FRAGMENT + pair_row(element / 2),
                j = fragment_column * FRAGMENT + pair_column(element / 2) + element % 2;
            float decay = smem.gates.decay_between(i, j), &score = qk.at(element / 2, element % 2);
            score = i >= j ? scale * decay * score : 0;
            if constexpr (RULE == SCAN_DELTA)
                smem.system[j][i] = i > j ? smem.gates.b[i] * decay * kk.at(element / 2, element % 2) : 0;
        }
        store_fragment(out.p, fragment_row, fragment_column, qk.packed());
    }
}

/* A thread finds one column of T by forward substitution, in fp32. */
template <int KEY_SIZE>
INLINE void solve_column(intra_chunk_shared<KEY_SIZE> &smem, int rows, int column, intra_chunk &out)
{
    float x[SCAN_CHUNK], b = smem.gates.b[column];
    UNROLLED
    for (int i = 0; i < SCAN_CHUNK; i++)
        x[i] = i == column ? b : 0;
    UNROLLED
    for (int first = 0; first < SCAN_CHUNK; first += VEC) {
        MAIN_LOOP
        if (first < rows && first >= column / WARP * WARP) {
            UNROLLED
            for (int j = first; j < first + VEC; j++) {
                float known = -x[j];
                UNROLLED
                for (int i = (j + 1) / 4 * 4; i < SCAN_CHUNK; i += 4) {
                    float4 loaded = *(const float4 *)&smem.system[j][i];
                    x[i] = fmaf(loaded.x, known, x[i]);
                    x[i + 1] = fmaf(loaded.y, known, x[i + 1]);
                    x[i + 2] = fmaf(loaded.z, known, x[i + 2]);
                    x[i + 3] = fmaf(loaded.w, known, x[i + 3]);
                }
            }
        }
        *(uint4 *)out.t_transposed.at(column, first) = {
            pack_bf16(x[first], x[first + 1]), pack_bf16(x[first + 2], x[first + 3]),
            pack_bf16(x[first + 4], x[first + 5]), pack_bf16(x[first + 6], x[first + 7])};
    }
}

template <int KEY_SIZE, scan_rule RULE>
static __global__ void LAUNCH_BOUNDS(THREADS) scan_intra_chunk_kernel(scan_backward_params params)
{
    const struct scan &op = params.op;
    intra_chunk_shared<KEY_SIZE> &smem = shared<intra_chunk_shared<KEY_SIZE>>();
    int index = (int)blockIdx.x / op.shape.heads.queries, head = (int)blockIdx.x % op.shape.heads.queries;
    int thread = (int)threadIdx.x;
    const struct scan_chunk chunk = op.recurrence.chunks[index];
    intra_chunk &out = params.intra_chunk_of(index, head);
    if (chunk.rows == 0)
        return;

    fill_tile_async<THREADS>(smem.q, key_columns(op, op.q, head), chunk.first_row, chunk.rows);
    fill_tile_async<THREADS>(smem.k, key_columns(op, op.k, head), chunk.first_row, chunk.rows);
    cp_async_commit();
    if (thread < WARP)
        compute_gates<RULE>(op, chunk, head, smem.gates);
    cp_async_wait<0>();
    __syncthreads();
    compute_p_and_system<RULE>(smem, chunk.rows, output_factors_of<RULE>(op, head).scale, out);
    __syncthreads();

    static_assert(sizeof(chunk_gates) == (THREADS - SCAN_CHUNK) * sizeof(float4));
    if (thread >= SCAN_CHUNK)
        ((float4 *)&out.gates)[thread - SCAN_CHUNK] = ((const float4 *)&smem.gates)[thread - SCAN_CHUNK];
    else if constexpr (RULE == SCAN_DELTA)
        solve_column(smem, chunk.rows, thread, out);
}

template <int KEY_SIZE, scan_rule RULE>
static void launch_intra_chunk(struct device *device, const scan_backward_params &params)
{
    const struct scan &op = params.op;
    size_t blocks = (size_t)op.recurrence.chunk_count * (size_t)op.shape.heads.queries;
    size_t bytes = 2 * tensor_bytes(op.q) + gate_bytes(op, (size_t)op.a.rows) + blocks * intra_chunk_bytes(op);
    launch(device, scan_intra_chunk_kernel<KEY_SIZE, RULE>, {blocks, THREADS, sizeof(intra_chunk_shared<KEY_SIZE>)},
           bytes, params);
}

void scan_compute_intra_chunk(struct device *device, const scan_backward_params &params)
{
    SCAN_INSTANCE(launch_intra_chunk, params.op)(device, params);
}
