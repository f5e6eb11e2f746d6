/* The gradients of all the LoRA factors of a projection, in one launch: gradient += intermediate' features.
 *
 * For factor A, `intermediate` is the gradient of the LoRA intermediate and `features` is x. For factor B, they are the
 * LoRA intermediate itself and the gradient of y. A block takes RANK_STEP ranks by one panel of one factor, and its
 * warps split the rows. Rows are counted from the start of the span, and the warps' partial sums are added in order, so
 * the bits do not depend on where the span lies in the batch. */
#include "kernels/cuda/linear/warp_tile.cuh"

namespace
{

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int WARP_ROWS = 64, LANE_ROWS = WARP_ROWS / 4; /* rows per step, for a warp and for each of its lanes */

/* The operands for the gradients of either the A factors or the B factors. */
struct operands {
    struct tensor features, intermediate;
    int panels;  /* summed over the parts */
    int experts; /* 0 if there is one factor for all experts; otherwise only `features` has permuted rows */
};

struct both_operands {
    operands a, b;
    const int *starts;
};

struct warp_sums {
    float partials[WARPS][2 * 4][VEC][WARP]; /* [warp][vector][element][lane] */
};

/* One block's work. `features` and `intermediate` point to the block's first column. */
struct block_task {
    const bf16 *features, *intermediate;
    size_t features_stride, intermediate_stride;
    const int *sources;
    int first, end; /* permuted rows */
    int columns, ranks;
};

/* Accumulates WARP_ROWS rows from `start` on. The M dimension of the mma is the LoRA rank: rows g and g + 8 of tile m
 * are ranks 4 g + 2 m and 4 g + 2 m + 1, so that a lane gets its four ranks in one load. */
INLINE void add_rows(panel_acc<2> &acc, const block_task &task, int start)
{
    const int g = threadIdx.x % WARP / 4, first = start + threadIdx.x % 4;
    uint4 features[LANE_ROWS];
    uint2 intermediate[LANE_ROWS];
    int rows[LANE_ROWS];
    UNROLLED
    for (int j = 0; j < LANE_ROWS; j++)
        rows[j] = task.sources && first + 4 * j < task.end ? task.sources[first + 4 * j] : first + 4 * j;
    MAIN_LOOP
    load_rows(features, task.features + first * task.features_stride + vector_of_column(g) * VEC,
              4 * task.features_stride, CEIL_DIV(task.end - first, 4), task.columns - vector_of_column(g) * VEC);
    UNROLLED
    for (int j = 0; j < LANE_ROWS; j++) {
        intermediate[j] = uint2{};
        if (first + 4 * j < task.end && 4 * g < task.ranks)
            intermediate[j] = *(const uint2 *)(task.intermediate + rows[j] * task.intermediate_stride + 4 * g);
    }
    UNROLLED
    for (int j = 0; j < LANE_ROWS; j += 4) {
        if (start + 4 * j >= task.end)
            break;
        const uint2 *four_rows = intermediate + j;
        const unsigned a[2][4] = {
            {pack_halves(four_rows[0].x, four_rows[1].x, 0), pack_halves(four_rows[0].x, four_rows[1].x, 1),
             pack_halves(four_rows[2].x, four_rows[3].x, 0), pack_halves(four_rows[2].x, four_rows[3].x, 1)},
            {pack_halves(four_rows[0].y, four_rows[1].y, 0), pack_halves(four_rows[0].y, four_rows[1].y, 1),
             pack_halves(four_rows[2].y, four_rows[3].y, 0), pack_halves(four_rows[2].y, four_rows[3].y, 1)}};
        UNROLLED
        for (int i = 0; i < VEC; i++) {
            uint2 b = b_fragment(features + j, i);
            mma(acc[0][i], a[0], b.x, b.y);
            mma(acc[1][i], a[1], b.x, b.y);
        }
    }
}

/* Adds the block's result to the gradient. A lane's accumulators are eight vectors, and the same lane of warp w adds up
 * all the warps' vector w. */
INLINE void accumulate_gradient(const block_task &task, float *gradient, size_t stride)
{
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const int busy_warps = MIN(CEIL_DIV(task.end - task.first, WARP_ROWS), WARPS);
    if (warp < busy_warps) {
        panel_acc<2> acc = {};
        ROLLED
        for (int start = task.first + warp * WARP_ROWS; start < task.end; start += WARPS * WARP_ROWS)
            add_rows(acc, task, start);
        UNROLLED
        for (int vector = 0; vector < 2 * 4; vector++) {
            UNROLLED
            for (int i = 0; i < VEC; i++)
                shared<warp_sums>().partials[warp][vector][i][lane] = acc[vector / 4][i][vector % 4];
        }
    }
    const int rank = lane / 4 * 4 + warp / 2, column = warp % 2 * STRIP + lane % 4 * VEC;
    const int remaining = rank < task.ranks ? task.columns - column : 0;
    float stored[VEC], sum[VEC] = {};
    load_vector(stored, gradient + rank * stride + column, remaining);
    __syncthreads();
    for (int source_warp = 0; source_warp < busy_warps && remaining > 0; source_warp++) {
        UNROLLED
        for (int i = 0; i < VEC; i++)
            sum[i] += shared<warp_sums>().partials[source_warp][warp][i][lane];
    }
    UNROLLED
    for (int i = 0; i < VEC; i++)
        sum[i] += stored[i];
    store_vector(gradient + rank * stride + column, remaining, sum);
}

inline HOST_DEVICE int blocks_of(const operands &inputs)
{
    return inputs.panels * MAX(inputs.experts, 1);
}

/* The blocks of a factor that all experts share take longest, so they come first in the grid. The blocks of the parts'
 * A factors are interleaved, so that they read the same columns of x at the same time. */
__global__ void LAUNCH_BOUNDS(THREADS) lora_gradients_kernel(const projection op, const both_operands both)
{
    const int blocks = blocks_of(both.a) + blocks_of(both.b), rank_steps = CEIL_DIV(op.spans.rank, RANK_STEP);
    const int first_rank = blockIdx.x % rank_steps * RANK_STEP;
    const lora_span span = op.spans.each[blockIdx.x / rank_steps / blocks];
    int index = (blockIdx.x / rank_steps + (both.a.experts ? blocks_of(both.a) : 0)) % blocks;
    const bool is_b = index >= blocks_of(both.a);
    const operands inputs = is_b ? both.b : both.a;
    index -= is_b ? blocks_of(both.a) : 0;
    const int expert = index / inputs.panels, panel = index % inputs.panels, a_column = panel / op.part_count * PANEL;
    const strip columns =
        is_b ? find_output_strip(op, panel, 0) : strip{panel % op.part_count, a_column, op.inputs - a_column};

    int first = span.first_row, end = first + span.rows;
    if (inputs.experts) {
        first = find_permuted_row(op.sources, both.starts[expert], both.starts[expert + 1], first);
        end = find_permuted_row(op.sources, first, both.starts[expert + 1], end);
    }
    if (first == end || first_rank >= span.rank)
        return;
    const struct factor factor = find_factor(op, span, columns.part, is_b, expert);
    if (!factor.values || !factor.gradient)
        return;
    const block_task task = {
        (const bf16 *)inputs.features.data + (is_b ? op.parts[columns.part].column : 0) + columns.first,
        (const bf16 *)inputs.intermediate.data + columns.part * op.spans.rank + first_rank,
        inputs.features.stride,
        inputs.intermediate.stride,
        inputs.experts ? op.sources : NULL,
        first,
        end,
        columns.remaining,
        span.rank - first_rank,
    };
    accumulate_gradient(task, factor.gradient + first_rank * factor.stride + columns.first, factor.stride);
}

size_t bytes_moved(const projection &op, const operands &inputs, bool is_b, const struct routing *routing)
{
    routing = inputs.experts ? routing : NULL;
    size_t gradient = factor_bytes(op, is_b) / sizeof(bf16) * sizeof(float) * expected_experts(routing);
    return permuted_bytes(inputs.features, routing) + tensor_bytes(inputs.intermediate) + 2 * gradient;
}

} // namespace

/* With a routing, the `intermediate` operand of the shared factor is first summed over each row's permuted rows, into
 * `summed_intermediate`. */
void launch_lora_gradients(struct device *device, const projection &forward, const projection &backward,
                           const struct routing *routing, struct tensor summed_intermediate)
{
    projection op = forward;
    op.activation = {};
    both_operands both = {{forward.in, backward.intermediate, op.part_count * CEIL_DIV(op.inputs, PANEL)},
                          {backward.in, forward.intermediate, panel_count(op)},
                          routing ? routing->starts : NULL};
    if (routing) {
        operands &shared_factor = forward.gathers ? both.a : both.b, &per_expert = forward.gathers ? both.b : both.a;
        launch_combine(device, routing, shared_factor.intermediate, false, summed_intermediate);
        shared_factor.intermediate = summed_intermediate;
        per_expert.experts = routing->count;
    }
    size_t blocks =
        (size_t)(blocks_of(both.a) + blocks_of(both.b)) * CEIL_DIV(op.spans.rank, RANK_STEP) * op.spans.count;
    launch(device, lora_gradients_kernel, {blocks, THREADS, sizeof(warp_sums)},
           bytes_moved(op, both.a, false, routing) + bytes_moved(op, both.b, true, routing), op, both);
}
