/* Step 1 of delta_backward.cuh: a block computes the gates, P and T of one head in one chunk. */
#include "kernels/cuda/recurrence/delta_backward.cuh"

constexpr int THREADS = CHUNK_SQUARES * WARP;

/* A stronger decay is as good as none at all, and would cost the other rows' sums their precision. */
constexpr float LEAST_LOG2_DECAY = -60;

template <int KEYS> struct factors_shared {
    swizzled_tile<SCAN_CHUNK, KEYS> q, k;
    chunk_gates gates;
    float system[SCAN_CHUNK][SCAN_CHUNK + 4]; /* the transpose of diag(b) (K K' * N) */
};

/* By one warp, with two rows to a lane. */
INLINE void compute_gates(const struct delta_rule &op, struct scan_chunk chunk, int head, chunk_gates &gates)
{
    int lane = (int)threadIdx.x;
    float logs[2] = {};
    UNROLLED
    for (int i = 0; i < 2; i++) {
        int row = 2 * lane + i;
        float b = 0;
        if (row < chunk.rows) {
            b = scaled_beta_of(op, tensor_floats(op.b, chunk.first_row + row)[head]);
            logs[i] = log2_decay_of(op, head, tensor_floats(op.a, chunk.first_row + row)[head]);
            logs[i] = logs[i] < LEAST_LOG2_DECAY ? LEAST_LOG2_DECAY : logs[i];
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
        gates.log2_from_start[2 * lane + i] = log;
        gates.from_start[2 * lane + i] = fast_exp2(log);
        gates.to_end[2 * lane + i] = fast_exp2(total - log);
    }
}

/* Each warp takes a row of squares of P and of the system. */
template <int KEYS> INLINE void multiply_keys(factors_shared<KEYS> &s, int rows, float scale, chunk_factors &out)
{
    int down = (int)threadIdx.x / WARP;
    ROLLED
    for (int across = 0; across < CHUNK_SQUARES; across++) {
        MAIN_LOOP
        square_sums qk = {}, kk = {};
        if (across <= down && down * SIDE < rows) {
            UNROLLED
            for (int step = 0; step < KEYS / SIDE; step++) {
                square_operand keys = right_transposed(s.k, across, step);
                qk.add_product(left_square(s.q, down, step), keys);
                kk.add_product(left_square(s.k, down, step), keys);
            }
        }
        UNROLLED
        for (int item = 0; item < 8; item++) {
            int i = down * SIDE + pair_row(item / 2), j = across * SIDE + pair_column(item / 2) + item % 2;
            float decay = s.gates.between(i, j), b = s.gates.b[i], &score = qk.at(item / 2, item % 2);
            score = i >= j ? scale * decay * score : 0;
            s.system[j][i] = i > j ? b * decay * kk.at(item / 2, item % 2) : 0;
        }
        store_square(out.p, down, across, qk.packed());
    }
}

/* A thread finds one column of T by forward substitution, in fp32. */
template <int KEYS> INLINE void solve_column(factors_shared<KEYS> &s, int rows, int column, chunk_factors &out)
{
    float x[SCAN_CHUNK], b = s.gates.b[column];
    UNROLLED
    for (int i = 0; i < SCAN_CHUNK; i++)
        x[i] = i == column ? b : 0;
    UNROLLED
    for (int first = 0; first < SCAN_CHUNK; first += CHUNK) {
        MAIN_LOOP
        if (first < rows && first >= column / WARP * WARP) {
            UNROLLED
            for (int j = first; j < first + CHUNK; j++) {
                float known = -x[j];
                UNROLLED
                for (int i = (j + 1) / 4 * 4; i < SCAN_CHUNK; i += 4) {
                    float4 four = *(const float4 *)&s.system[j][i];
                    x[i] = fmaf(four.x, known, x[i]);
                    x[i + 1] = fmaf(four.y, known, x[i + 1]);
                    x[i + 2] = fmaf(four.z, known, x[i + 2]);
                    x[i + 3] = fmaf(four.w, known, x[i + 3]);
                }
            }
        }
        *(uint4 *)out.t_transposed.at(column, first) = {
            pack_bf16(x[first], x[first + 1]), pack_bf16(x[first + 2], x[first + 3]),
            pack_bf16(x[first + 4], x[first + 5]), pack_bf16(x[first + 6], x[first + 7])};
    }
}

template <int KEYS> static __global__ void THREADS_IN_BLOCK(THREADS) delta_factors(delta_backward pass)
{
    const struct delta_rule &op = pass.op;
    factors_shared<KEYS> &s = shared<factors_shared<KEYS>>();
    int index = (int)blockIdx.x / op.shape.heads.queries, head = (int)blockIdx.x % op.shape.heads.queries;
    int thread = (int)threadIdx.x;
    const struct scan_chunk chunk = op.recurrence.chunks[index];
    chunk_factors &out = pass.factors_of(index, head);
    if (chunk.rows == 0)
        return;

    fill_tile_async<THREADS>(s.q, key_columns(op, op.q, head), chunk.first_row, chunk.rows);
    fill_tile_async<THREADS>(s.k, key_columns(op, op.k, head), chunk.first_row, chunk.rows);
    cp_async_commit();
    if (thread < WARP)
        compute_gates(op, chunk, head, s.gates);
    cp_async_wait<0>();
    __syncthreads();
    multiply_keys(s, chunk.rows, output_scale(op), out);
    __syncthreads();

    static_assert(sizeof(chunk_gates) == (THREADS - SCAN_CHUNK) * sizeof(float4));
    if (thread < SCAN_CHUNK)
        solve_column(s, chunk.rows, thread, out);
    else
        ((float4 *)&out.gates)[thread - SCAN_CHUNK] = ((const float4 *)&s.gates)[thread - SCAN_CHUNK];
}

void delta_compute_factors(struct device *device, const delta_backward &pass)
{
    const struct delta_rule &op = pass.op;
    size_t heads = (size_t)op.shape.heads.queries, blocks = (size_t)op.recurrence.chunk_count * heads;
    size_t bytes =
        2 * (tensor_bytes(op.q) + tensor_bytes(op.a) + heads * sizeof(float)) + blocks * sizeof(chunk_factors);
    if (padded_keys(op) == FEW_KEYS)
        launch(device, delta_factors<FEW_KEYS>, {blocks, THREADS, sizeof(factors_shared<FEW_KEYS>)}, bytes, pass);
    else
        launch(device, delta_factors<LARGEST_STATE>, {blocks, THREADS, sizeof(factors_shared<LARGEST_STATE>)}, bytes,
               pass);
}
