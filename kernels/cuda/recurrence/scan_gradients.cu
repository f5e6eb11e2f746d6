/* Step 4 of scan_backward.cuh: the gradients of q, k and the gates. A block takes one chunk of one key head, and goes
 * through that head's value heads in order.
 *
 * A row uses k twice: to read the state, and to write to it. With X = c dO D' diag(b) * M and Y = -dV D' diag(b) * N,
 *
 *     dQ = c diag(f) dO S' + X K     dK(read) = -diag(f) dV S' + Y K     dK(write) = diag(e b) D G' + X' Q + Y' K
 *
 * The gradient of log f[i] is q . dq + k . dk(read) - k . dk(write) in row i. The last row's also has the terms that
 * pass through the next state: f[last] S . G, and the sum of K * diag(e b) D G'. The gradient of a row's log(decay) is
 * the sum of the gradients of log f over that row and the later ones. The terms that cancel in this sum come from the
 * same bf16 numbers and are added in fp32, so they leave little error even when the decay is strong. Finally, the
 * gradient of log(beta) is dv . delta.
 *
 * Mamba-2 has no dK(read) and no Y, and the gradient of its log(step) is k . dk(write). */
#include "kernels/cuda/recurrence/scan_backward.cuh"

/* Each warp takes one row of fragments, and one half of the columns. */
constexpr int WARPS = 2 * CHUNK_FRAGMENTS, THREADS = WARPS * WARP;

template <int KEY_SIZE> struct v_block_stage {
    swizzled_tile<SCAN_CHUNK, BLOCK_V> dout, dv, deltas;
    state_block<KEY_SIZE> state, dstate;
};

template <int KEY_SIZE> struct chunk_shared {
    swizzled_tile<SCAN_CHUNK, KEY_SIZE> q, k;
    union {
        v_block_stage<KEY_SIZE> stages[2];
        struct {
            swizzled_tile<SCAN_CHUNK, SCAN_CHUNK> x, y;
            swizzled_tile<SCAN_CHUNK, KEY_SIZE> dq, dk;
        } results; /* reuses the stages once all value blocks are done */
    };
    chunk_gates gates;
    float dlog_f[2][SCAN_CHUNK]; /* the gradient of log f, from each half of the columns */
    float dlog_b[2][SCAN_CHUNK]; /* likewise of log b; the delta rule has all of it in the first */
    float dlog_last[WARPS];
};

template <int KEY_SIZE> struct warp_acc {
    static constexpr int FRAGMENTS = KEY_SIZE / FRAGMENT / 2, ROW_FRAGMENTS = CHUNK_FRAGMENTS / 2;
    acc_fragment dq[FRAGMENTS], dk_read[FRAGMENTS], dk_write[FRAGMENTS], x[ROW_FRAGMENTS], y[ROW_FRAGMENTS];
    float dlog_last; /* this thread's part of the last row's terms through the next state */
};

/* Mamba-2 has up to 32 value heads for each key head, too many to add up in bf16. So their sums stay in registers. */
template <int KEY_SIZE> struct key_sums {
    acc_fragment dq[warp_acc<KEY_SIZE>::FRAGMENTS], dk[warp_acc<KEY_SIZE>::FRAGMENTS];
};

INLINE int warp_row()
{
    return (int)threadIdx.x / WARP / 2;
}

INLINE int warp_half()
{
    return (int)threadIdx.x / WARP % 2;
}

template <scan_rule RULE, int KEY_SIZE> INLINE void add_v_block(v_block_stage<KEY_SIZE> &stage, warp_acc<KEY_SIZE> &acc)
{
    UNROLLED
    for (int step = 0; step < BLOCK_V / FRAGMENT; step++) {
        operand_fragment dout = load_a(stage.dout, warp_row(), step);
        operand_fragment dv = RULE == SCAN_DELTA ? load_a(stage.dv, warp_row(), step) : operand_fragment{};
        operand_fragment deltas = load_a(stage.deltas, warp_row(), step);
        UNROLLED
        for (int i = 0; i < acc.FRAGMENTS; i++) {
            int fragment_column = warp_half() * acc.FRAGMENTS + i;
            operand_fragment state = load_b(stage.state, step, fragment_column);
            acc.dq[i].add_matmul(dout, state);
            if constexpr (RULE == SCAN_DELTA)
                acc.dk_read[i].add_matmul(dv, state);
            acc.dk_write[i].add_matmul(deltas, load_b(stage.dstate, step, fragment_column));
        }
        UNROLLED
        for (int i = 0; i < acc.ROW_FRAGMENTS; i++) {
            operand_fragment others = load_b_transposed(stage.deltas, warp_half() * acc.ROW_FRAGMENTS + i, step);
            acc.x[i].add_matmul(dout, others);
            if constexpr (RULE == SCAN_DELTA)
                acc.y[i].add_matmul(dv, others);
        }
    }
}

/* Returns this thread's part of S . G in one value block. */
template <int KEY_SIZE> INLINE float state_dot_gradient(const v_block_stage<KEY_SIZE> &stage)
{
    float sum = 0;
    for (unsigned i = threadIdx.x; i < BLOCK_V * KEY_SIZE / VEC; i += THREADS) {
        float state[VEC], dstate[VEC];
        unpack_vector(state, ((const uint4 *)&stage.state)[i]);
        unpack_vector(dstate, ((const uint4 *)&stage.dstate)[i]);
        UNROLLED
        for (int j = 0; j < VEC; j++)
            sum = fmaf(state[j], dstate[j], sum);
    }
    return sum;
}

/* Computes the matmuls that sum over the value dimension, without their gates and scales. */
template <scan_rule RULE, int KEY_SIZE>
INLINE void sum_over_values(const scan_backward_params &params, struct scan_chunk chunk, int index, int head,
                            warp_acc<KEY_SIZE> &acc)
{
    const struct scan &op = params.op;
    chunk_shared<KEY_SIZE> &smem = shared<chunk_shared<KEY_SIZE>>();
    auto prefetch = [&](int v_block) {
        v_block_stage<KEY_SIZE> &stage = smem.stages[v_block % 2];
        int first = v_block * BLOCK_V;
        fill_tile_async<THREADS>(stage.dout, value_columns(op, params.d.out, head, first), chunk.first_row, chunk.rows);
        if constexpr (RULE == SCAN_DELTA)
            fill_tile_async<THREADS>(stage.dv, value_columns(op, params.d.v, head, first), chunk.first_row, chunk.rows);
        fill_tile_async<THREADS>(stage.deltas, value_columns(op, op.deltas, head, first), chunk.first_row, chunk.rows);
        copy_struct_async<THREADS>(stage.state, params.state_block_of<KEY_SIZE>(params.states, index, head, v_block));
        copy_struct_async<THREADS>(stage.dstate, params.state_block_of<KEY_SIZE>(params.dstates, index, head, v_block));
        cp_async_commit();
    };
    copy_struct_async<THREADS>(smem.gates, params.intra_chunk_of(index, head).gates);
    prefetch(0);
    ROLLED
    for (int v_block = 0; v_block < v_block_count(op.shape); v_block++) {
        MAIN_LOOP
        cp_async_wait<0>();
        __syncthreads();
        if (v_block + 1 < v_block_count(op.shape))
            prefetch(v_block + 1);
        if (warp_row() * FRAGMENT < chunk.rows)
            add_v_block<RULE>(smem.stages[v_block % 2], acc);
        acc.dlog_last += state_dot_gradient(smem.stages[v_block % 2]);
    }
    acc.dlog_last *= smem.gates.decay_from_start[SCAN_CHUNK - 1];
}

/* For each of this lane's two rows, adds to `dots` the lane's part of the dot product of the warp's fragments with the
 * same region of a tile. */
template <int KEY_SIZE, int FRAGMENTS>
INLINE void add_row_dots(acc_fragment (&fragments)[FRAGMENTS], swizzled_tile<SCAN_CHUNK, KEY_SIZE> &tile,
                         float (&dots)[2])
{
    UNROLLED
    for (int i = 0; i < FRAGMENTS; i++) {
        acc_fragment others = to_acc(load_a(tile, warp_row(), warp_half() * FRAGMENTS + i));
        UNROLLED
        for (int j = 0; j < 8; j++)
            dots[j / 2 % 2] = fmaf(fragments[i].at(j / 2, j % 2), others.at(j / 2, j % 2), dots[j / 2 % 2]);
    }
}

/* Applies the gates to the accumulators, and stores X and Y in shared memory for all warps to read. */
template <scan_rule RULE, int KEY_SIZE>
INLINE void apply_gates(chunk_shared<KEY_SIZE> &smem, float scale, warp_acc<KEY_SIZE> &acc)
{
    const chunk_gates &gates = smem.gates;
    int top = warp_row() * FRAGMENT;
    UNROLLED
    for (int i = 0; i < acc.FRAGMENTS; i++) {
        acc.dq[i].map([&](float x, int row, int) { return x * (scale * gates.decay_from_start[top + row]); });
        acc.dk_read[i].map([&](float x, int row, int) { return -x * gates.decay_from_start[top + row]; });
        acc.dk_write[i].map(
            [&](float x, int row, int) { return x * (gates.decay_to_end[top + row] * gates.b[top + row]); });
    }
    float dots[2] = {};
    add_row_dots(acc.dk_write, smem.k, dots);
    acc.dlog_last += dots[0] + dots[1];

    UNROLLED
    for (int fragment = 0; fragment < acc.ROW_FRAGMENTS; fragment++) {
        int fragment_column = warp_half() * acc.ROW_FRAGMENTS + fragment;
        UNROLLED
        for (int element = 0; element < 8; element++) {
            int i = top + pair_row(element / 2),
                j = fragment_column * FRAGMENT + pair_column(element / 2) + element % 2;
            float &x = acc.x[fragment].at(element / 2, element % 2), &y = acc.y[fragment].at(element / 2, element % 2);
            float factor = gates.decay_between(i, j) * gates.b[j];
            if (RULE == SCAN_DELTA && i == j)
                smem.dlog_b[0][i] = y;
            x = i >= j ? scale * factor * x : 0;
            y = i > j ? -factor * y : 0;
        }
        store_fragment(smem.results.x, warp_row(), fragment_column, acc.x[fragment].packed());
        if constexpr (RULE == SCAN_DELTA)
            store_fragment(smem.results.y, warp_row(), fragment_column, acc.y[fragment].packed());
    }
}

/* Adds the matmuls that sum over the chunk's rows. X and Y are lower triangular. */
template <scan_rule RULE, int KEY_SIZE>
INLINE void sum_over_rows(chunk_shared<KEY_SIZE> &smem, int rows, warp_acc<KEY_SIZE> &acc)
{
    int fragment_row = warp_row(), first = warp_half() * acc.FRAGMENTS;
    ROLLED
    for (int step = 0; step <= fragment_row; step++) {
        MAIN_LOOP
        operand_fragment x = load_a(smem.results.x, fragment_row, step);
        operand_fragment y = RULE == SCAN_DELTA ? load_a(smem.results.y, fragment_row, step) : operand_fragment{};
        UNROLLED
        for (int i = 0; i < acc.FRAGMENTS; i++) {
            operand_fragment keys = load_b(smem.k, step, first + i);
            acc.dq[i].add_matmul(x, keys);
            if constexpr (RULE == SCAN_DELTA)
                acc.dk_read[i].add_matmul(y, keys);
        }
    }
    ROLLED
    for (int step = fragment_row; step * FRAGMENT < rows; step++) {
        MAIN_LOOP
        operand_fragment x = load_a_transposed(smem.results.x, step, fragment_row);
        UNROLLED
        for (int i = 0; i < acc.FRAGMENTS; i++)
            acc.dk_write[i].add_matmul(x, load_b(smem.q, step, first + i));
        if constexpr (RULE == SCAN_DELTA) {
            operand_fragment y = load_a_transposed(smem.results.y, step, fragment_row);
            UNROLLED
            for (int i = 0; i < acc.FRAGMENTS; i++)
                acc.dk_write[i].add_matmul(y, load_b(smem.k, step, first + i));
        }
    }
}

/* Puts the warp's part of dQ, dK and the gradient of log f into shared memory. */
template <scan_rule RULE, int KEY_SIZE>
INLINE void store_warp_results(chunk_shared<KEY_SIZE> &smem, warp_acc<KEY_SIZE> &acc, key_sums<KEY_SIZE> &sums)
{
    float reads[2] = {}, writes[2] = {};
    add_row_dots(acc.dq, smem.q, reads);
    if constexpr (RULE == SCAN_DELTA)
        add_row_dots(acc.dk_read, smem.k, reads);
    add_row_dots(acc.dk_write, smem.k, writes);
    UNROLLED
    for (int i = 0; i < 2; i++) {
        int row = warp_row() * FRAGMENT + pair_row(i);
        float dlog_f = warp_reduce_sum<4>(reads[i] - writes[i]);
        float dlog_b = RULE == SCAN_MAMBA ? warp_reduce_sum<4>(writes[i]) : 0;
        if (threadIdx.x % 4 == 0)
            smem.dlog_f[warp_half()][row] = dlog_f;
        if (RULE == SCAN_MAMBA && threadIdx.x % 4 == 0)
            smem.dlog_b[warp_half()][row] = dlog_b;
    }
    UNROLLED
    for (int i = 0; i < acc.FRAGMENTS; i++) {
        acc_fragment &dq = RULE == SCAN_DELTA ? acc.dq[i] : sums.dq[i];
        acc_fragment &dk = RULE == SCAN_DELTA ? acc.dk_read[i] : sums.dk[i];
        if constexpr (RULE == SCAN_MAMBA)
            dq.add_scaled(1, acc.dq[i]);
        dk.add_scaled(1, acc.dk_write[i]);
        store_fragment(smem.results.dq, warp_row(), warp_half() * acc.FRAGMENTS + i, dq.packed());
        store_fragment(smem.results.dk, warp_row(), warp_half() * acc.FRAGMENTS + i, dk.packed());
    }
}

/* Stores dQ or dK. The value heads of one key head add to the same gradient in order, and one thread always handles the
 * same element, so no atomics are needed. */
template <int KEY_SIZE>
INLINE void store_key_gradient(swizzled_tile<SCAN_CHUNK, KEY_SIZE> &tile, struct tensor to, struct scan_chunk chunk,
                               bool accumulates)
{
    constexpr int ROW_VECTORS = KEY_SIZE / VEC, ROWS_PER_COPY = THREADS / ROW_VECTORS;
    int top = (int)threadIdx.x / ROW_VECTORS, column = (int)threadIdx.x % ROW_VECTORS * VEC;
    uint4 earlier[SCAN_CHUNK / ROWS_PER_COPY] = {};
    UNROLLED
    for (int i = 0; i < SCAN_CHUNK / ROWS_PER_COPY; i++)
        if (accumulates && top + i * ROWS_PER_COPY < chunk.rows)
            earlier[i] =
                load_packed(bf16_row(to, chunk.first_row + top + i * ROWS_PER_COPY) + column, to.width - column);
    UNROLLED
    for (int i = 0; i < SCAN_CHUNK / ROWS_PER_COPY; i++) {
        if (top + i * ROWS_PER_COPY >= chunk.rows)
            return;
        float sum[VEC], term[VEC];
        unpack_vector(sum, earlier[i]);
        unpack_vector(term, *(const uint4 *)tile.at(top + i * ROWS_PER_COPY, column));
        UNROLLED
        for (int j = 0; j < VEC; j++)
            sum[j] += term[j];
        store_vector(bf16_row(to, chunk.first_row + top + i * ROWS_PER_COPY) + column, to.width - column, sum);
    }
}

/* The first warp computes the gradients of the gates, with two rows per lane and a suffix sum. `inputs` are those
 * rows'. */
template <scan_rule RULE, int KEY_SIZE>
INLINE void store_gate_gradients(const scan_backward_params &params, const chunk_shared<KEY_SIZE> &smem,
                                 struct scan_chunk chunk, int head, const gate_inputs (&inputs)[2])
{
    const struct scan &op = params.op;
    int lane = (int)threadIdx.x;
    float dlog_f[2];
    UNROLLED
    for (int i = 0; i < 2; i++)
        dlog_f[i] = 2 * lane + i < chunk.rows ? smem.dlog_f[0][2 * lane + i] + smem.dlog_f[1][2 * lane + i] : 0;
    float sum = dlog_f[0] + dlog_f[1];
    UNROLLED
    for (int distance = 1; distance < WARP; distance *= 2) {
        float later = __shfl_down_sync(ALL_LANES, sum, distance);
        sum += lane + distance < WARP ? later : 0;
    }
    UNROLLED
    for (int warp = 0; warp < WARPS; warp++)
        sum += smem.dlog_last[warp];
    UNROLLED
    for (int i = 0; i < 2; i++) {
        int row = 2 * lane + i;
        if (row >= chunk.rows)
            return;
        float dlog_decay = i == 0 ? sum : sum - dlog_f[0], dlog_b = smem.dlog_b[0][row], a = inputs[i].a;
        float da = RULE == SCAN_DELTA ? -dlog_decay * expf(op.rates[head]) * sigmoid(a + op.biases[head])
                                      : mamba_gate_gradient(&op, head, a, dlog_decay, dlog_b + smem.dlog_b[1][row]);
        bf16_row(params.d.a, chunk.first_row + row)[head] = (bf16)pack_bf16(da, 0);
        if constexpr (RULE == SCAN_DELTA)
            bf16_row(params.d.b, chunk.first_row + row)[head] = (bf16)pack_bf16(dlog_b * sigmoid(-inputs[i].b), 0);
    }
}

template <scan_rule RULE, int KEY_SIZE>
INLINE void head_gradients(const scan_backward_params &params, struct scan_chunk chunk, int index, int head,
                           bool is_first, bool is_last, key_sums<KEY_SIZE> &sums)
{
    const struct scan &op = params.op;
    chunk_shared<KEY_SIZE> &smem = shared<chunk_shared<KEY_SIZE>>();
    bool has_rows = warp_row() * FRAGMENT < chunk.rows;
    gate_inputs inputs[2] = {};
    UNROLLED
    for (int i = 0; i < 2; i++) {
        int row = 2 * (int)threadIdx.x + i;
        if (row < chunk.rows)
            inputs[i] = load_gate_inputs<RULE>(op, chunk.first_row + row, head);
    }

    warp_acc<KEY_SIZE> acc = {};
    sum_over_values<RULE>(params, chunk, index, head, acc);
    __syncthreads();
    if (has_rows)
        apply_gates<RULE>(smem, output_factors_of<RULE>(op, head).scale, acc);
    float dlog_last = warp_reduce_sum(acc.dlog_last);
    if (threadIdx.x % WARP == 0)
        smem.dlog_last[threadIdx.x / WARP] = dlog_last;
    __syncthreads();
    if (has_rows) {
        sum_over_rows<RULE>(smem, chunk.rows, acc);
        store_warp_results<RULE>(smem, acc, sums);
    }
    __syncthreads();
    if (RULE == SCAN_DELTA || is_last) {
        bool accumulates = RULE == SCAN_DELTA && !is_first;
        store_key_gradient(smem.results.dq, key_columns(op, params.d.q, head), chunk, accumulates);
        store_key_gradient(smem.results.dk, key_columns(op, params.d.k, head), chunk, accumulates);
    }
    if (threadIdx.x < WARP)
        store_gate_gradients<RULE>(params, smem, chunk, head, inputs);
}

template <int KEY_SIZE, scan_rule RULE>
static __global__ void LAUNCH_BOUNDS(THREADS) scan_chunk_gradients_kernel(scan_backward_params params)
{
    const struct scan &op = params.op;
    const struct head_shape &heads = op.shape.heads;
    chunk_shared<KEY_SIZE> &smem = shared<chunk_shared<KEY_SIZE>>();
    int index = (int)blockIdx.x / heads.keys, start = (int)blockIdx.x % heads.keys * heads.group - heads.group_offset;
    int first = MAX(start, 0), end = MIN(start + heads.group, heads.queries);
    const struct scan_chunk chunk = op.recurrence.chunks[index];
    if (chunk.rows == 0)
        return;

    fill_tile_async<THREADS>(smem.q, key_columns(op, op.q, first), chunk.first_row, chunk.rows);
    fill_tile_async<THREADS>(smem.k, key_columns(op, op.k, first), chunk.first_row, chunk.rows);
    key_sums<KEY_SIZE> sums = {};
    ROLLED
    for (int head = first; head < end; head++) {
        if (head > first)
            __syncthreads();
        head_gradients<RULE>(params, chunk, index, head, head == first, head + 1 == end, sums);
    }
}

template <int KEY_SIZE, scan_rule RULE>
static void launch_gradients(struct device *device, const scan_backward_params &params)
{
    const struct scan &op = params.op;
    size_t chunks = (size_t)op.recurrence.chunk_count, heads = (size_t)op.shape.heads.queries;
    size_t blocks = chunks * (size_t)op.shape.heads.keys;
    size_t bytes = 4 * tensor_bytes(op.q) + (RULE == SCAN_DELTA ? 3 : 2) * tensor_bytes(op.v) +
                   gate_bytes(op, (size_t)op.a.rows) + tensor_bytes(params.d.a) + tensor_bytes(params.d.b) +
                   chunks * (heads * sizeof(chunk_gates) + 2 * padded_state_elements(op.shape) * sizeof(bf16));
    launch(device, scan_chunk_gradients_kernel<KEY_SIZE, RULE>, {blocks, THREADS, sizeof(chunk_shared<KEY_SIZE>)},
           bytes, params);
}

void scan_compute_gradients(struct device *device, const scan_backward_params &params)
{
    SCAN_INSTANCE(launch_gradients, params.op)(device, params);
}
