/* The delta rule's forward pass, row by row. Training, prefill and decoding all use this one kernel.
 *
 * A state's columns do not mix, so a warp keeps 8 of them in registers, and one sequence of 32 heads makes 128 blocks.
 * A lane has two columns, and an eighth of their keys. The next tile of rows is copied while this one is computed. */
#include "kernels/cuda/recurrence/delta.cuh"

constexpr int THREADS = 128, WARP_COLUMNS = 8, COLUMNS = THREADS / WARP * WARP_COLUMNS;
constexpr int TILE_ROWS = 32;
constexpr int LANE_KEYS = 2 * CHUNK;

template <int ITEMS> struct input_tile {
    static constexpr int ROWS = TILE_ROWS, WIDTH = ITEMS;
    bf16 items[ROWS][WIDTH];

    INLINE bf16 *at(int row, int column)
    {
        return &items[row][column];
    }
};

struct forward_stage {
    input_tile<LARGEST_STATE> q, k;
    input_tile<COLUMNS> v;
    float2 gates[TILE_ROWS];             /* the decay and b */
    bf16 results[TILE_ROWS][2][COLUMNS]; /* the output and the delta */
};

struct forward_shared {
    forward_stage stages[2];
};

/* Lanes that are neighbours have the same keys, so that their loads from shared memory merge. The two halves of a warp
 * hold their columns in opposite orders: the first column of a lane is its own, and the second is its partner's. */
struct state_part {
    float values[2][LANE_KEYS];
};

INLINE int lane_column(int which)
{
    int thread = (int)threadIdx.x;
    return thread / WARP * WARP_COLUMNS + thread % 4 + (thread / 16 % 2 ^ which) * 4;
}

INLINE int lane_key(int index)
{
    return (int)threadIdx.x % WARP / 4 * CHUNK + index / CHUNK * (LARGEST_STATE / 2) + index % CHUNK;
}

/* In memory a head's state is [key size / 4][value size][4], with both sizes padded. Calls body(place, values) for each
 * four values that have a place there. */
template <class Body>
INLINE void for_places(const struct delta_rule &op, int head, int first_column, state_part &state, Body body)
{
    int keys = ROUND_UP(op.shape.heads.size, 16), columns = ROUND_UP(op.shape.value_size, 16);
    UNROLLED
    for (int i = 0; i < 2 * LANE_KEYS; i += 4) {
        int key = lane_key(i % LANE_KEYS), column = first_column + lane_column(i / LANE_KEYS);
        if (key < keys && column < columns)
            body((head * keys + key) / 4 * columns + column, &state.values[i / LANE_KEYS][i % LANE_KEYS]);
    }
}

/* The lane's own column of the state, times x. */
INLINE float read_state(const state_part &state, const float (&x)[LANE_KEYS])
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

struct key_bits {
    uint4 chunks[2];
};

INLINE key_bits load_keys(input_tile<LARGEST_STATE> &tile, int row)
{
    return {{*(const uint4 *)tile.at(row, lane_key(0)), *(const uint4 *)tile.at(row, lane_key(CHUNK))}};
}

INLINE void widen_keys(float (&x)[LANE_KEYS], const key_bits &bits)
{
    widen_bits(x, bits.chunks[0]);
    widen_bits(x + CHUNK, bits.chunks[1]);
}

/* What a row's update needs from shared memory. */
struct row_inputs {
    key_bits k;
    float2 gates;
    bf16 v;
};

INLINE row_inputs load_inputs(forward_stage &stage, int row)
{
    return {load_keys(stage.k, row), stage.gates[row], *stage.v.at(row, lane_column(0))};
}

/* What a row adds to the state: k times b delta, for each of the lane's columns. */
struct row_update {
    float k[LANE_KEYS], scaled_deltas[2], delta;
};

INLINE row_update update_of(const state_part &state, const row_inputs &inputs)
{
    row_update update;
    widen_keys(update.k, inputs.k);
    update.delta = fmaf(-inputs.gates.x, read_state(state, update.k), low_half(inputs.v));
    update.scaled_deltas[0] = inputs.gates.y * update.delta;
    update.scaled_deltas[1] = __shfl_xor_sync(ALL_LANES, update.scaled_deltas[0], 16);
    return update;
}

INLINE void decay_state(state_part &state, float decay)
{
    UNROLLED
    for (int i = 0; i < 2 * LANE_KEYS; i++)
        state.values[i % 2][i / 2] *= decay;
}

/* Only the update and the next delta depend on each other from row to row. So each turn starts on the next row's delta
 * as early as it can, and computes this row's output and the next decay while the shuffles are under way. The last turn
 * has no next row: it repeats its own, with a decay of 1, and the result is dropped. */
INLINE void run_tile(forward_stage &stage, int rows, float scale, state_part &state)
{
    int result = (int)threadIdx.x / 4 % 4; /* of the four lanes that have a column's results, two store one each */
    row_inputs first = load_inputs(stage, 0), next = load_inputs(stage, MIN(1, rows - 1));
    key_bits query = load_keys(stage.q, 0);
    row_update update = update_of(state, first);
    decay_state(state, first.gates.x);
    _Pragma("unroll 4") for (int row = 0; row < rows; row++)
    {
        MAIN_LOOP
        float q[LANE_KEYS], delta = update.delta, decay = row + 1 < rows ? next.gates.x : 1;
        UNROLLED
        for (int i = 0; i < 2 * LANE_KEYS; i++)
            state.values[i % 2][i / 2] = fmaf(update.k[i / 2], update.scaled_deltas[i % 2], state.values[i % 2][i / 2]);
        update = update_of(state, next);
        widen_keys(q, query);
        next = load_inputs(stage, MIN(row + 2, rows - 1));
        query = load_keys(stage.q, MIN(row + 1, rows - 1));
        float out = scale * read_state(state, q);
        decay_state(state, decay);
        if (result < 2)
            stage.results[row][result][lane_column(0)] = (bf16)pack_bf16(result == 0 ? out : delta, 0);
    }
}

INLINE void store_results(const struct delta_rule &op, const forward_stage &stage, int head, int first_column,
                          int first_row, int rows)
{
    constexpr int ACROSS = COLUMNS / CHUNK;
    int result = (int)threadIdx.x / ACROSS % 2, column = (int)threadIdx.x % ACROSS * CHUNK;
    if (result == 1 && !op.deltas.data)
        return;
    ROLLED
    for (int row = (int)threadIdx.x / (2 * ACROSS); row < rows; row += THREADS / (2 * ACROSS)) {
        bf16 *to = result == 0 ? bf16_row(op.out, first_row + row) : bf16_row(op.deltas, first_row + row);
        store_bits(to + head * op.shape.value_size + first_column + column, op.shape.value_size - first_column - column,
                   *(const uint4 *)&stage.results[row][result][column]);
    }
}

/* The first turn only fetches. */
INLINE void run_range(const struct delta_rule &op, const struct scan_range &range, int head, int first_column,
                      state_part &state)
{
    int thread = (int)threadIdx.x;
    bool has_columns = first_column + thread / WARP * WARP_COLUMNS < op.shape.value_size;
    ROLLED
    for (int done = -TILE_ROWS, turn = 0; done < range.rows; done += TILE_ROWS, turn ^= 1) {
        forward_stage &coming = shared<forward_shared>().stages[turn], &now = shared<forward_shared>().stages[turn ^ 1];
        int rows = MIN(range.rows - done, TILE_ROWS), next_row = range.first_row + done + TILE_ROWS;
        int next_rows = MIN(range.rows - done - TILE_ROWS, TILE_ROWS);
        float a = 0, b = 0;
        if (thread < next_rows) {
            a = tensor_floats(op.a, next_row + thread)[head];
            b = tensor_floats(op.b, next_row + thread)[head];
        }
        if (next_rows > 0) {
            MAIN_LOOP
            fill_tile_async<THREADS>(coming.q, key_columns(op, op.q, head), next_row, next_rows);
            fill_tile_async<THREADS>(coming.k, key_columns(op, op.k, head), next_row, next_rows);
            fill_tile_async<THREADS>(coming.v, value_columns(op, op.v, head, first_column), next_row, next_rows);
        }
        cp_async_commit();
        if (done >= 0 && has_columns)
            run_tile(now, rows, output_scale(op), state);
        if (thread < next_rows)
            coming.gates[thread] = {fast_exp2(log2_decay_of(op, head, a)), scaled_beta_of(op, b)};
        cp_async_wait<0>();
        __syncthreads();
        if (done >= 0)
            store_results(op, now, head, first_column, range.first_row + done, rows);
    }
}

static __global__ void THREADS_IN_BLOCK(THREADS) delta_forward(struct delta_rule op, bool inner)
{
    int strips = CEIL_DIV(op.shape.value_size, COLUMNS), heads = op.shape.heads.queries, block = (int)blockIdx.x;
    int first_column = block % strips * COLUMNS, head = block / strips % heads;
    for_ranges<false>(op.recurrence, inner, block / strips / heads, [&](const struct scan_range &range) {
        auto slot_at = [&](int slot) { return (float *)op.workspace + slot * delta_state_floats(op.shape); };
        float *own = range.states ? range.states + op.state_offset : nullptr;
        const float *from = range.parent >= 0 ? slot_at(op.recurrence.ranges[range.parent].slot)
                            : range.resumes   ? own
                                              : nullptr;
        float *to = inner ? slot_at(range.slot) : own;

        state_part state = {};
        if (from) {
            MAIN_LOOP
            for_places(op, head, first_column, state, [&](int place, float *values) {
                float4 four = ((const float4 *)from)[place];
                values[0] = four.x, values[1] = four.y, values[2] = four.z, values[3] = four.w;
            });
        }
        run_range(op, range, head, first_column, state);
        if (to)
            for_places(op, head, first_column, state, [&](int place, float *values) {
                ((float4 *)to)[place] = {values[0], values[1], values[2], values[3]};
            });
    });
}

static void run_phase(struct device *device, const struct delta_rule &op, bool inner)
{
    scan_phase phase = phase_of(op, inner);
    size_t heads = (size_t)op.shape.heads.queries, states = op.recurrence.paged ? 2 * phase.tasks : phase.slots;
    size_t row_bytes =
        2 * key_row_bytes(op) + (op.deltas.data ? 3 : 2) * value_row_bytes(op) + 2 * heads * sizeof(float);
    size_t bytes = phase.rows * row_bytes + (states * delta_state_floats(op.shape) + 2 * heads) * sizeof(float);
    size_t blocks = phase.tasks * heads * (size_t)CEIL_DIV(op.shape.value_size, COLUMNS);
    launch(device, delta_forward, {blocks, THREADS, sizeof(forward_shared)}, bytes, op, inner);
}

static void apply_delta_rule(struct device *device, const struct delta_rule *op)
{
    run_phase(device, *op, true);
    run_phase(device, *op, false);
}

static size_t delta_workspace(const struct device *, const struct delta_rule *op, bool backward)
{
    size_t slots = (size_t)op->recurrence.slot_count * delta_state_floats(op->shape) * sizeof(float);
    return backward ? MAX(slots, delta_backward_workspace(op)) : slots;
}

void cuda_install_recurrence(struct device *device)
{
    convolution_install(&device->recurrence);
    gated_norm_install(&device->recurrence);
    delta_backward_install(&device->recurrence);
    device->recurrence.delta_workspace = delta_workspace;
    device->recurrence.delta_rule = apply_delta_rule;
}
