/* A scan's forward pass, as a recurrence from row to row (fused_recurrent in flash-linear-attention). Training,
 * prefill and decoding all use this one kernel, so they give the same bits.
 *
 * The value columns of a state are independent of each other. A block therefore takes 32 columns of one head, and each
 * warp keeps 8 of them in registers, so that one sequence with 32 heads of 128 values makes 128 blocks. A lane holds
 * two columns, and an eighth of their key dimension. The next tile of rows is copied while the current one is
 * computed. */
#include "kernels/cuda/recurrence/scan.cuh"

constexpr int THREADS = 128, WARP_COLUMNS = 8, COLUMNS = THREADS / WARP * WARP_COLUMNS;
constexpr int TILE_ROWS = 32;
constexpr int LANE_KEYS = 2 * VEC;

template <int COLUMN_COUNT> struct input_tile {
    static constexpr int ROWS = TILE_ROWS, WIDTH = COLUMN_COUNT;
    bf16 elements[ROWS][WIDTH];

    INLINE bf16 *at(int row, int column)
    {
        return &elements[row][column];
    }
};

struct forward_stage {
    input_tile<GPU_MAX_STATE_SIZE> q, k;
    input_tile<COLUMNS> v;
    float2 gates[TILE_ROWS];             /* the decay, and b */
    bf16 results[TILE_ROWS][2][COLUMNS]; /* the output and the delta */
};

struct forward_shared {
    forward_stage stages[2];
};

/* A lane's part of the state. Four adjacent lanes hold the same keys, so that their loads from shared memory are
 * broadcasts. Lanes i and i ^ 16 hold the same two columns in opposite orders, and each computes the results of its
 * first column. */
struct lane_state {
    float values[2][LANE_KEYS];
};

INLINE int lane_column(int which)
{
    int thread = (int)threadIdx.x;
    return thread / WARP * WARP_COLUMNS + thread % 4 + (thread / 16 % 2 ^ which) * 4;
}

INLINE int lane_key(int index)
{
    return (int)threadIdx.x % WARP / 4 * VEC + index / VEC * (GPU_MAX_STATE_SIZE / 2) + index % VEC;
}

/* Calls body(index, values) for each four of the lane's values that lie inside a state in global memory, where `index`
 * counts float4. */
template <class Body>
INLINE void for_each_state_float4(const struct scan &op, int head, int first_column, lane_state &state, Body body)
{
    const state_layout layout(op.shape);
    UNROLLED
    for (int i = 0; i < 2 * LANE_KEYS; i += 4) {
        int key = lane_key(i % LANE_KEYS), column = first_column + lane_column(i / LANE_KEYS);
        if (key < layout.keys && column < layout.columns)
            body(layout.float4_index(head, key, column), &state.values[i / LANE_KEYS][i % LANE_KEYS]);
    }
}

/* Returns the dot product of x with the lane's first column of the state, reduced over the lanes that share that
 * column. */
INLINE float state_dot(const lane_state &state, const float (&x)[LANE_KEYS])
{
    float sums[2][2] = {};
    UNROLLED
    for (int i = 0; i < LANE_KEYS; i++) {
        sums[0][i % 2] = fmaf(state.values[0][i], x[i], sums[0][i % 2]);
        sums[1][i % 2] = fmaf(state.values[1][i], x[i], sums[1][i % 2]);
    }
    float sum = sums[0][0] + sums[0][1] + __shfl_xor_sync(ALL_LANES, sums[1][0] + sums[1][1], 16);
    sum += __shfl_xor_sync(ALL_LANES, sum, 8);
    return sum + __shfl_xor_sync(ALL_LANES, sum, 4);
}

struct packed_keys {
    uint4 chunks[2];
};

INLINE packed_keys load_keys(input_tile<GPU_MAX_STATE_SIZE> &tile, int row)
{
    return {{*(const uint4 *)tile.at(row, lane_key(0)), *(const uint4 *)tile.at(row, lane_key(VEC))}};
}

INLINE void unpack_keys(float (&x)[LANE_KEYS], const packed_keys &bits)
{
    unpack_vector(x, bits.chunks[0]);
    unpack_vector(x + VEC, bits.chunks[1]);
}

/* What a row's update needs from shared memory. */
struct row_inputs {
    packed_keys k;
    float2 gates;
    bf16 v;
};

INLINE row_inputs load_inputs(forward_stage &stage, int row)
{
    return {load_keys(stage.k, row), stage.gates[row], *stage.v.at(row, lane_column(0))};
}

/* A row's rank-one update of the state: k times b delta, for each of the lane's two columns. */
struct row_update {
    float k[LANE_KEYS], scaled_deltas[2], delta;
};

template <scan_rule RULE> INLINE row_update update_of(const lane_state &state, const row_inputs &inputs)
{
    row_update update;
    unpack_keys(update.k, inputs.k);
    update.delta = low_to_float(inputs.v);
    if constexpr (RULE == SCAN_DELTA)
        update.delta = fmaf(-inputs.gates.x, state_dot(state, update.k), update.delta);
    update.scaled_deltas[0] = inputs.gates.y * update.delta;
    update.scaled_deltas[1] = __shfl_xor_sync(ALL_LANES, update.scaled_deltas[0], 16);
    return update;
}

INLINE void decay_state(lane_state &state, float decay)
{
    UNROLLED
    for (int i = 0; i < 2 * LANE_KEYS; i++)
        state.values[i % 2][i / 2] *= decay;
}

/* The loop is software-pipelined. From row to row, only the update and the next delta depend on each other. So each
 * iteration starts the next row's delta as early as it can, and computes this row's output and the next decay while the
 * shuffles are in flight. The last iteration has no next row: it repeats its own, with a decay of 1, and drops the
 * result. */
template <scan_rule RULE>
INLINE void scan_tile(forward_stage &stage, int rows, output_factors factors, lane_state &state)
{
    int result = (int)threadIdx.x / 4 % 4; /* 0 stores the output and 1 the delta; 2 and 3 store nothing */
    row_inputs first = load_inputs(stage, 0), next = load_inputs(stage, MIN(1, rows - 1));
    packed_keys query = load_keys(stage.q, 0);
    row_update update = update_of<RULE>(state, first);
    decay_state(state, first.gates.x);
    _Pragma("unroll 4") for (int row = 0; row < rows; row++)
    {
        MAIN_LOOP
        float q[LANE_KEYS], delta = update.delta, decay = row + 1 < rows ? next.gates.x : 1;
        UNROLLED
        for (int i = 0; i < 2 * LANE_KEYS; i++)
            state.values[i % 2][i / 2] = fmaf(update.k[i / 2], update.scaled_deltas[i % 2], state.values[i % 2][i / 2]);
        update = update_of<RULE>(state, next);
        unpack_keys(q, query);
        next = load_inputs(stage, MIN(row + 2, rows - 1));
        query = load_keys(stage.q, MIN(row + 1, rows - 1));
        float read = state_dot(state, q);
        float out = RULE == SCAN_DELTA ? factors.scale * read : fmaf(factors.skip, delta, read);
        decay_state(state, decay);
        if (result < 2)
            stage.results[row][result][lane_column(0)] = (bf16)pack_bf16(result == 0 ? out : delta, 0);
    }
}

INLINE void store_results(const struct scan &op, const forward_stage &stage, int head, int first_column, int first_row,
                          int rows)
{
    constexpr int ROW_VECTORS = COLUMNS / VEC;
    int result = (int)threadIdx.x / ROW_VECTORS % 2, column = (int)threadIdx.x % ROW_VECTORS * VEC;
    if (result == 1 && !op.deltas.data)
        return;
    ROLLED
    for (int row = (int)threadIdx.x / (2 * ROW_VECTORS); row < rows; row += THREADS / (2 * ROW_VECTORS)) {
        bf16 *to = result == 0 ? bf16_row(op.out, first_row + row) : bf16_row(op.deltas, first_row + row);
        store_packed(to + head * op.shape.value_size + first_column + column,
                     op.shape.value_size - first_column - column, *(const uint4 *)&stage.results[row][result][column]);
    }
}

/* Runs the recurrence through a range, in double-buffered tiles. The first iteration only loads. */
template <scan_rule RULE>
INLINE void scan_rows(const struct scan &op, const struct scan_range &range, int head, int first_column,
                      lane_state &state)
{
    int thread = (int)threadIdx.x;
    bool has_columns = first_column + thread / WARP * WARP_COLUMNS < op.shape.value_size;
    ROLLED
    for (int done = -TILE_ROWS, buffer = 0; done < range.rows; done += TILE_ROWS, buffer ^= 1) {
        forward_stage &next_stage = shared<forward_shared>().stages[buffer],
                      &current_stage = shared<forward_shared>().stages[buffer ^ 1];
        int rows = MIN(range.rows - done, TILE_ROWS), next_row = range.first_row + done + TILE_ROWS;
        int next_rows = MIN(range.rows - done - TILE_ROWS, TILE_ROWS);
        gate_inputs inputs = {};
        if (thread < next_rows)
            inputs = load_gate_inputs<RULE>(op, next_row + thread, head);
        if (next_rows > 0) {
            MAIN_LOOP
            fill_tile_async<THREADS>(next_stage.q, key_columns(op, op.q, head), next_row, next_rows);
            fill_tile_async<THREADS>(next_stage.k, key_columns(op, op.k, head), next_row, next_rows);
            fill_tile_async<THREADS>(next_stage.v, value_columns(op, op.v, head, first_column), next_row, next_rows);
        }
        cp_async_commit();
        if (done >= 0 && has_columns)
            scan_tile<RULE>(current_stage, rows, output_factors_of<RULE>(op, head), state);
        if (thread < next_rows) {
            row_gates gates = gates_of<RULE>(op, head, inputs);
            next_stage.gates[thread] = {fast_exp2(gates.log2_decay), gates.b};
        }
        cp_async_wait<0>();
        __syncthreads();
        if (done >= 0)
            store_results(op, current_stage, head, first_column, range.first_row + done, rows);
    }
}

/* Returns where a range's last state is kept, or NULL. One that outlasts the call needs no copy in a slot. */
INLINE float *last_state_of(const struct scan &op, const struct scan_range &range)
{
    float *state = scan_final_state(op.states, &range);
    return state || range.slot < 0 ? state : (float *)op.workspace + range.slot * scan_state_floats(op.shape);
}

template <scan_rule RULE> static __global__ void LAUNCH_BOUNDS(THREADS) scan_forward_kernel(struct scan op, bool inner)
{
    int column_blocks = CEIL_DIV(op.shape.value_size, COLUMNS), heads = op.shape.heads.queries, block = (int)blockIdx.x;
    int first_column = block % column_blocks * COLUMNS, head = block / column_blocks % heads;
    for_each_range<false>(op.recurrence, inner, block / column_blocks / heads, [&](const struct scan_range &range) {
        const float *from = range.parent >= 0 ? last_state_of(op, op.recurrence.ranges[range.parent])
                                              : scan_initial_state(op.states, &range);
        float *to = last_state_of(op, range);

        lane_state state = {};
        if (from) {
            MAIN_LOOP
            for_each_state_float4(op, head, first_column, state, [&](int index, float *values) {
                float4 loaded = ((const float4 *)from)[index];
                values[0] = loaded.x, values[1] = loaded.y, values[2] = loaded.z, values[3] = loaded.w;
            });
        }
        scan_rows<RULE>(op, range, head, first_column, state);
        if (to)
            for_each_state_float4(op, head, first_column, state, [&](int index, float *values) {
                ((float4 *)to)[index] = {values[0], values[1], values[2], values[3]};
            });
    });
}

static void launch_phase(struct device *device, const struct scan &op, bool inner)
{
    scan_phase phase = phase_of(op, inner);
    size_t heads = (size_t)op.shape.heads.queries;
    size_t states = op.recurrence.paged ? 2 * phase.tasks : phase.states + (inner ? 0 : phase.outgoing_cuts);
    size_t row_bytes = 2 * key_row_bytes(op) + (op.deltas.data ? 3 : 2) * value_row_bytes(op);
    size_t bytes =
        phase.rows * row_bytes + gate_bytes(op, phase.rows) + states * scan_state_floats(op.shape) * sizeof(float);
    size_t blocks = phase.tasks * heads * (size_t)CEIL_DIV(op.shape.value_size, COLUMNS);
    auto kernel = op.rule == SCAN_DELTA ? scan_forward_kernel<SCAN_DELTA> : scan_forward_kernel<SCAN_MAMBA>;
    launch(device, kernel, {blocks, THREADS, sizeof(forward_shared)}, bytes, op, inner);
}

static void scan_forward(struct device *device, const struct scan *op)
{
    launch_phase(device, *op, true);
    launch_phase(device, *op, false);
}

void cuda_install_recurrence(struct device *device)
{
    convolution_install(&device->recurrence);
    gated_norm_install(&device->recurrence);
    scan_backward_install(&device->recurrence);
    device->recurrence.scan = scan_forward;
}
