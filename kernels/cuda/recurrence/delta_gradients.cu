/* Step 4 of delta_backward.cuh: a block takes one chunk of one key head, and its value heads in turn.
 *
 * A row uses k twice: to read the state, and to write to it. With X = c dO D' diag(b) * M and Y = -dV D' diag(b) * N,
 *
 *     dQ = c diag(f) dO S' + X K     dK(read) = -diag(f) dV S' + Y K     dK(write) = diag(e b) D G' + X' Q + Y' K
 *
 * The gradient of log f[i] is q . dq + k . dk(read) - k . dk(write) in row i. That of the last row also has what passes
 * through the next state: f[last] S . G, and the sum of K * diag(e b) D G'. A row's log(decay) gets the sum of these
 * over that row and the later ones. The terms that cancel in this sum come from the same bf16 numbers and are added in
 * fp32, so little is left of them even when the decay is strong. Finally, the gradient of log(beta) is dv . delta. */
#include "kernels/cuda/recurrence/delta_backward.cuh"

/* A warp has one row of squares, and one half of the columns. */
constexpr int WARPS = 2 * CHUNK_SQUARES, THREADS = WARPS * WARP;

template <int KEYS> struct slice_stage {
    swizzled_tile<SCAN_CHUNK, SLICE_VALUES> dout, dv, deltas;
    state_slice<KEYS> state, gradient;
};

template <int KEYS> struct chunk_shared {
    swizzled_tile<SCAN_CHUNK, KEYS> q, k;
    union {
        slice_stage<KEYS> stages[2];
        struct {
            swizzled_tile<SCAN_CHUNK, SCAN_CHUNK> x, y;
            swizzled_tile<SCAN_CHUNK, KEYS> dq, dk;
        } after; /* the slices are done with */
    };
    chunk_gates gates;
    float dlog_from_start[2][SCAN_CHUNK]; /* from each half of the columns */
    float dlog_last[WARPS], dlog_betas[SCAN_CHUNK];
};

template <int KEYS> struct warp_sums {
    static constexpr int SQUARES = KEYS / SIDE / 2, ROW_SQUARES = CHUNK_SQUARES / 2;
    square_sums dq[SQUARES], dk_read[SQUARES], dk_write[SQUARES], x[ROW_SQUARES], y[ROW_SQUARES];
    float dlog_last; /* this thread's part */
};

INLINE int warp_down()
{
    return (int)threadIdx.x / WARP / 2;
}

INLINE int warp_half()
{
    return (int)threadIdx.x / WARP % 2;
}

template <int KEYS> INLINE void add_slice(slice_stage<KEYS> &stage, warp_sums<KEYS> &sums)
{
    UNROLLED
    for (int step = 0; step < SLICE_VALUES / SIDE; step++) {
        square_operand dout = left_square(stage.dout, warp_down(), step), dv = left_square(stage.dv, warp_down(), step);
        square_operand deltas = left_square(stage.deltas, warp_down(), step);
        UNROLLED
        for (int i = 0; i < sums.SQUARES; i++) {
            int across = warp_half() * sums.SQUARES + i;
            square_operand state = right_square(stage.state, step, across);
            sums.dq[i].add_product(dout, state);
            sums.dk_read[i].add_product(dv, state);
            sums.dk_write[i].add_product(deltas, right_square(stage.gradient, step, across));
        }
        UNROLLED
        for (int i = 0; i < sums.ROW_SQUARES; i++) {
            square_operand others = right_transposed(stage.deltas, warp_half() * sums.ROW_SQUARES + i, step);
            sums.x[i].add_product(dout, others);
            sums.y[i].add_product(dv, others);
        }
    }
}

/* This thread's part of S . G in a slice. */
template <int KEYS> INLINE float slice_dot(const slice_stage<KEYS> &stage)
{
    float sum = 0;
    for (unsigned i = threadIdx.x; i < SLICE_VALUES * KEYS / CHUNK; i += THREADS) {
        float state[CHUNK], gradient[CHUNK];
        widen_bits(state, ((const uint4 *)&stage.state)[i]);
        widen_bits(gradient, ((const uint4 *)&stage.gradient)[i]);
        UNROLLED
        for (int j = 0; j < CHUNK; j++)
            sum = fmaf(state[j], gradient[j], sum);
    }
    return sum;
}

/* The products that sum over the values, without their scales. */
template <int KEYS>
INLINE void sum_over_values(const delta_backward &pass, struct scan_chunk chunk, int index, int head,
                            warp_sums<KEYS> &sums)
{
    const struct delta_rule &op = pass.op;
    chunk_shared<KEYS> &s = shared<chunk_shared<KEYS>>();
    auto fetch = [&](int slice) {
        slice_stage<KEYS> &stage = s.stages[slice % 2];
        int first = slice * SLICE_VALUES;
        fill_tile_async<THREADS>(stage.dout, value_columns(op, pass.d.out, head, first), chunk.first_row, chunk.rows);
        fill_tile_async<THREADS>(stage.dv, value_columns(op, pass.d.v, head, first), chunk.first_row, chunk.rows);
        fill_tile_async<THREADS>(stage.deltas, value_columns(op, op.deltas, head, first), chunk.first_row, chunk.rows);
        copy_whole_async<THREADS>(stage.state, pass.slice_of<KEYS>(pass.states, index, head, slice));
        copy_whole_async<THREADS>(stage.gradient, pass.slice_of<KEYS>(pass.gradients, index, head, slice));
        cp_async_commit();
    };
    copy_whole_async<THREADS>(s.gates, pass.factors_of(index, head).gates);
    fetch(0);
    ROLLED
    for (int slice = 0; slice < slice_count(op); slice++) {
        MAIN_LOOP
        cp_async_wait<0>();
        __syncthreads();
        if (slice + 1 < slice_count(op))
            fetch(slice + 1);
        if (warp_down() * SIDE < chunk.rows)
            add_slice(s.stages[slice % 2], sums);
        sums.dlog_last += slice_dot(s.stages[slice % 2]);
    }
    sums.dlog_last *= s.gates.from_start[SCAN_CHUNK - 1];
}

/* Adds to `dots` the products of the warp's squares with the same part of a tile, for each of this lane's two rows. */
template <int KEYS, int SQUARES>
INLINE void add_row_dots(square_sums (&squares)[SQUARES], swizzled_tile<SCAN_CHUNK, KEYS> &tile, float (&dots)[2])
{
    UNROLLED
    for (int i = 0; i < SQUARES; i++) {
        square_sums others = sums_of(left_square(tile, warp_down(), warp_half() * SQUARES + i));
        UNROLLED
        for (int j = 0; j < 8; j++)
            dots[j / 2 % 2] = fmaf(squares[i].at(j / 2, j % 2), others.at(j / 2, j % 2), dots[j / 2 % 2]);
    }
}

/* Applies the gates to the sums, and puts X and Y where all warps can read them. */
template <int KEYS> INLINE void apply_gates(chunk_shared<KEYS> &s, float scale, warp_sums<KEYS> &sums)
{
    const chunk_gates &gates = s.gates;
    int top = warp_down() * SIDE;
    UNROLLED
    for (int i = 0; i < sums.SQUARES; i++) {
        sums.dq[i].map([&](float x, int row, int) { return x * (scale * gates.from_start[top + row]); });
        sums.dk_read[i].map([&](float x, int row, int) { return -x * gates.from_start[top + row]; });
        sums.dk_write[i].map([&](float x, int row, int) { return x * (gates.to_end[top + row] * gates.b[top + row]); });
    }
    float dots[2] = {};
    add_row_dots(sums.dk_write, s.k, dots);
    sums.dlog_last += dots[0] + dots[1];

    UNROLLED
    for (int square = 0; square < sums.ROW_SQUARES; square++) {
        int across = warp_half() * sums.ROW_SQUARES + square;
        UNROLLED
        for (int item = 0; item < 8; item++) {
            int i = top + pair_row(item / 2), j = across * SIDE + pair_column(item / 2) + item % 2;
            float &x = sums.x[square].at(item / 2, item % 2), &y = sums.y[square].at(item / 2, item % 2);
            float factor = gates.between(i, j) * gates.b[j];
            if (i == j)
                s.dlog_betas[i] = y;
            x = i >= j ? scale * factor * x : 0;
            y = i > j ? -factor * y : 0;
        }
        store_square(s.after.x, warp_down(), across, sums.x[square].packed());
        store_square(s.after.y, warp_down(), across, sums.y[square].packed());
    }
}

/* The products that sum over the chunk's rows. X and Y are lower triangular. */
template <int KEYS> INLINE void sum_over_rows(chunk_shared<KEYS> &s, int rows, warp_sums<KEYS> &sums)
{
    int down = warp_down(), first = warp_half() * sums.SQUARES;
    ROLLED
    for (int step = 0; step <= down; step++) {
        MAIN_LOOP
        square_operand x = left_square(s.after.x, down, step), y = left_square(s.after.y, down, step);
        UNROLLED
        for (int i = 0; i < sums.SQUARES; i++) {
            square_operand keys = right_square(s.k, step, first + i);
            sums.dq[i].add_product(x, keys);
            sums.dk_read[i].add_product(y, keys);
        }
    }
    ROLLED
    for (int step = down; step * SIDE < rows; step++) {
        MAIN_LOOP
        square_operand x = left_transposed(s.after.x, step, down), y = left_transposed(s.after.y, step, down);
        UNROLLED
        for (int i = 0; i < sums.SQUARES; i++)
            sums.dk_write[i].add_product(x, right_square(s.q, step, first + i));
        UNROLLED
        for (int i = 0; i < sums.SQUARES; i++)
            sums.dk_write[i].add_product(y, right_square(s.k, step, first + i));
    }
}

/* Puts the warp's part of dQ, dK and the gradient of log f into shared memory. */
template <int KEYS> INLINE void share_results(chunk_shared<KEYS> &s, warp_sums<KEYS> &sums)
{
    float reads[2] = {}, writes[2] = {};
    add_row_dots(sums.dq, s.q, reads);
    add_row_dots(sums.dk_read, s.k, reads);
    add_row_dots(sums.dk_write, s.k, writes);
    UNROLLED
    for (int i = 0; i < 2; i++) {
        float sum = team_sum<4>(reads[i] - writes[i]);
        if (threadIdx.x % 4 == 0)
            s.dlog_from_start[warp_half()][warp_down() * SIDE + pair_row(i)] = sum;
    }
    UNROLLED
    for (int i = 0; i < sums.SQUARES; i++) {
        UNROLLED
        for (int j = 0; j < 8; j++)
            sums.dk_read[i].at(j / 2, j % 2) += sums.dk_write[i].at(j / 2, j % 2);
        store_square(s.after.dq, warp_down(), warp_half() * sums.SQUARES + i, sums.dq[i].packed());
        store_square(s.after.dk, warp_down(), warp_half() * sums.SQUARES + i, sums.dk_read[i].packed());
    }
}

/* The value heads of a group add to the same gradient, in order, and each item always by the same thread. */
template <int KEYS>
INLINE void store_key_gradient(swizzled_tile<SCAN_CHUNK, KEYS> &tile, struct tensor to, struct scan_chunk chunk,
                               bool adds)
{
    constexpr int ACROSS = KEYS / CHUNK, STEP = THREADS / ACROSS;
    int top = (int)threadIdx.x / ACROSS, column = (int)threadIdx.x % ACROSS * CHUNK;
    uint4 earlier[SCAN_CHUNK / STEP] = {};
    UNROLLED
    for (int i = 0; i < SCAN_CHUNK / STEP; i++)
        if (adds && top + i * STEP < chunk.rows)
            earlier[i] = load_bits(bf16_row(to, chunk.first_row + top + i * STEP) + column, to.width - column);
    UNROLLED
    for (int i = 0; i < SCAN_CHUNK / STEP; i++) {
        if (top + i * STEP >= chunk.rows)
            return;
        float sum[CHUNK], term[CHUNK];
        widen_bits(sum, earlier[i]);
        widen_bits(term, *(const uint4 *)tile.at(top + i * STEP, column));
        UNROLLED
        for (int j = 0; j < CHUNK; j++)
            sum[j] += term[j];
        store_chunk(bf16_row(to, chunk.first_row + top + i * STEP) + column, to.width - column, sum);
    }
}

/* By one warp, with two rows to a lane. `a` and `b` are the inputs of those rows' gates. */
template <int KEYS>
INLINE void store_gate_gradients(const delta_backward &pass, const chunk_shared<KEYS> &s, struct scan_chunk chunk,
                                 int head, const float (&a)[2], const float (&b)[2])
{
    int lane = (int)threadIdx.x;
    float own[2];
    UNROLLED
    for (int i = 0; i < 2; i++)
        own[i] =
            2 * lane + i < chunk.rows ? s.dlog_from_start[0][2 * lane + i] + s.dlog_from_start[1][2 * lane + i] : 0;
    float sum = own[0] + own[1], rate = expf(pass.op.rates[head]), bias = pass.op.biases[head];
    UNROLLED
    for (int distance = 1; distance < WARP; distance *= 2) {
        float later = __shfl_down_sync(ALL_LANES, sum, distance);
        sum += lane + distance < WARP ? later : 0;
    }
    UNROLLED
    for (int warp = 0; warp < WARPS; warp++)
        sum += s.dlog_last[warp];
    UNROLLED
    for (int i = 0; i < 2; i++) {
        int row = 2 * lane + i;
        if (row >= chunk.rows)
            return;
        float dlog_decay = i == 0 ? sum : sum - own[0];
        bf16_row(pass.d.a, chunk.first_row + row)[head] = (bf16)pack_bf16(-dlog_decay * rate * sigmoid(a[i] + bias), 0);
        bf16_row(pass.d.b, chunk.first_row + row)[head] = (bf16)pack_bf16(s.dlog_betas[row] * sigmoid(-b[i]), 0);
    }
}

template <int KEYS>
INLINE void run_head(const delta_backward &pass, struct scan_chunk chunk, int index, int head, bool adds)
{
    const struct delta_rule &op = pass.op;
    chunk_shared<KEYS> &s = shared<chunk_shared<KEYS>>();
    bool has_rows = warp_down() * SIDE < chunk.rows;
    float a[2] = {}, b[2] = {};
    UNROLLED
    for (int i = 0; i < 2; i++) {
        int row = 2 * (int)threadIdx.x + i;
        if (row < chunk.rows) {
            a[i] = tensor_floats(op.a, chunk.first_row + row)[head];
            b[i] = tensor_floats(op.b, chunk.first_row + row)[head];
        }
    }

    warp_sums<KEYS> sums = {};
    sum_over_values(pass, chunk, index, head, sums);
    __syncthreads();
    if (has_rows)
        apply_gates(s, output_scale(op), sums);
    float dlog_last = team_sum(sums.dlog_last);
    if (threadIdx.x % WARP == 0)
        s.dlog_last[threadIdx.x / WARP] = dlog_last;
    __syncthreads();
    if (has_rows) {
        sum_over_rows(s, chunk.rows, sums);
        share_results(s, sums);
    }
    __syncthreads();
    store_key_gradient(s.after.dq, key_columns(op, pass.d.q, head), chunk, adds);
    store_key_gradient(s.after.dk, key_columns(op, pass.d.k, head), chunk, adds);
    if (threadIdx.x < WARP)
        store_gate_gradients(pass, s, chunk, head, a, b);
}

template <int KEYS> static __global__ void THREADS_IN_BLOCK(THREADS) delta_chunk_gradients(delta_backward pass)
{
    const struct delta_rule &op = pass.op;
    const struct head_shape &heads = op.shape.heads;
    chunk_shared<KEYS> &s = shared<chunk_shared<KEYS>>();
    int index = (int)blockIdx.x / heads.keys, start = (int)blockIdx.x % heads.keys * heads.group - heads.group_offset;
    int first = MAX(start, 0), end = MIN(start + heads.group, heads.queries);
    const struct scan_chunk chunk = op.recurrence.chunks[index];
    if (chunk.rows == 0)
        return;

    fill_tile_async<THREADS>(s.q, key_columns(op, op.q, first), chunk.first_row, chunk.rows);
    fill_tile_async<THREADS>(s.k, key_columns(op, op.k, first), chunk.first_row, chunk.rows);
    ROLLED
    for (int head = first; head < end; head++) {
        if (head > first)
            __syncthreads();
        run_head<KEYS>(pass, chunk, index, head, head > first);
    }
}

void delta_compute_gradients(struct device *device, const delta_backward &pass)
{
    const struct delta_rule &op = pass.op;
    size_t chunks = (size_t)op.recurrence.chunk_count, heads = (size_t)op.shape.heads.queries;
    size_t blocks = chunks * (size_t)op.shape.heads.keys;
    size_t bytes = 4 * tensor_bytes(op.q) + 3 * tensor_bytes(op.v) +
                   2 * (tensor_bytes(op.a) + tensor_bytes(pass.d.a) + heads * sizeof(float)) +
                   chunks * (heads * sizeof(chunk_gates) + 2 * sliced_state_items(op) * sizeof(bf16));
    if (padded_keys(op) == FEW_KEYS)
        launch(device, delta_chunk_gradients<FEW_KEYS>, {blocks, THREADS, sizeof(chunk_shared<FEW_KEYS>)}, bytes, pass);
    else
        launch(device, delta_chunk_gradients<LARGEST_STATE>, {blocks, THREADS, sizeof(chunk_shared<LARGEST_STATE>)},
               bytes, pass);
}
