/* The gradients of all the LoRA factors of a group, in one launch: gradient += narrow' wide.
 *
 * For A, narrow is the gradient of low and wide is x. For B, narrow is low and wide is the gradient of y. A block takes
 * RANK_STEP ranks of a panel of one factor, and its warps share out the rows. These are counted from the span's first,
 * and the warps' sums are added in order, so the bits do not depend on where the span lies in the batch. */
#include "kernels/cuda/linear/panel.cuh"

namespace
{

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int STEP = 64, LANE_ROWS = STEP / 4; /* the rows that a warp takes at a time, and each lane's share */

struct operands {
    struct tensor wide, narrow;
    int panels;  /* of all the parts' factors */
    int experts; /* 0 if they share the factor; otherwise `wide` has a row for each place, and `narrow` for each row */
};

struct job {
    operands a, b;
    const int *starts;
};

struct warp_sums {
    float each[WARPS][2 * 4][CHUNK][WARP]; /* a lane's sums, chunk by chunk */
};

/* What a block takes. Its `wide` and `narrow` start at its own columns. */
struct share {
    const bf16 *wide, *narrow;
    size_t wide_stride, narrow_stride;
    const int *sources;
    int first, end; /* places */
    int columns, ranks;
};

/* The mma's rows are ranks: rows g and g + 8 of tile m are ranks 4 g + 2 m and the next, which a lane loads at once. */
INLINE void add_rows(panel_sums<2> &sums, const share &own, int start)
{
    const int g = threadIdx.x % WARP / 4, first = start + threadIdx.x % 4;
    uint4 wide[LANE_ROWS];
    uint2 narrow[LANE_ROWS];
    int rows[LANE_ROWS];
    UNROLLED
    for (int j = 0; j < LANE_ROWS; j++)
        rows[j] = own.sources && first + 4 * j < own.end ? own.sources[first + 4 * j] : first + 4 * j;
    MAIN_LOOP
    load_rows(wide, own.wide + first * own.wide_stride + chunk_of(g) * CHUNK, 4 * own.wide_stride,
              CEIL_DIV(own.end - first, 4), own.columns - chunk_of(g) * CHUNK);
    UNROLLED
    for (int j = 0; j < LANE_ROWS; j++) {
        narrow[j] = uint2{};
        if (first + 4 * j < own.end && 4 * g < own.ranks)
            narrow[j] = *(const uint2 *)(own.narrow + rows[j] * own.narrow_stride + 4 * g);
    }
    UNROLLED
    for (int j = 0; j < LANE_ROWS; j += 4) {
        if (start + 4 * j >= own.end)
            break;
        const uint2 *four = narrow + j;
        const unsigned left[2][4] = {{halves(four[0].x, four[1].x, 0), halves(four[0].x, four[1].x, 1),
                                      halves(four[2].x, four[3].x, 0), halves(four[2].x, four[3].x, 1)},
                                     {halves(four[0].y, four[1].y, 0), halves(four[0].y, four[1].y, 1),
                                      halves(four[2].y, four[3].y, 0), halves(four[2].y, four[3].y, 1)}};
        UNROLLED
        for (int i = 0; i < CHUNK; i++) {
            uint2 right = right_fragment(wide + j, i);
            mma(sums[0][i], left[0], right.x, right.y);
            mma(sums[1][i], left[1], right.x, right.y);
        }
    }
}

/* Each of a lane's eight chunks is added up by the same lane of one of the warps. */
INLINE void add_share(const share &own, float *gradient, size_t stride)
{
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const int busy = MIN(CEIL_DIV(own.end - own.first, STEP), WARPS);
    if (warp < busy) {
        panel_sums<2> sums = {};
        ROLLED
        for (int start = own.first + warp * STEP; start < own.end; start += WARPS * STEP)
            add_rows(sums, own, start);
        UNROLLED
        for (int chunk = 0; chunk < 2 * 4; chunk++) {
            UNROLLED
            for (int i = 0; i < CHUNK; i++)
                shared<warp_sums>().each[warp][chunk][i][lane] = sums[chunk / 4][i][chunk % 4];
        }
    }
    const int rank = lane / 4 * 4 + warp / 2, column = warp % 2 * STRIP + lane % 4 * CHUNK;
    const int left = rank < own.ranks ? own.columns - column : 0;
    float stored[CHUNK], sum[CHUNK] = {};
    load_chunk(stored, gradient + rank * stride + column, left);
    __syncthreads();
    for (int other = 0; other < busy && left > 0; other++) {
        UNROLLED
        for (int i = 0; i < CHUNK; i++)
            sum[i] += shared<warp_sums>().each[other][warp][i][lane];
    }
    UNROLLED
    for (int i = 0; i < CHUNK; i++)
        sum[i] += stored[i];
    store_chunk(gradient + rank * stride + column, left, sum);
}

inline ON_DEVICE int blocks_of(const operands &side)
{
    return side.panels * MAX(side.experts, 1);
}

/* The blocks of a factor that all experts share take longest, and come first. The parts' A factors take turns, so that
 * they read x at the same time. */
__global__ void THREADS_IN_BLOCK(THREADS) lora_gradient(const projection op, const job all)
{
    const int blocks = blocks_of(all.a) + blocks_of(all.b), rank_steps = CEIL_DIV(op.spans.rank, RANK_STEP);
    const int first_rank = blockIdx.x % rank_steps * RANK_STEP;
    const lora_span span = op.spans.each[blockIdx.x / rank_steps / blocks];
    int index = (blockIdx.x / rank_steps + (all.a.experts ? blocks_of(all.a) : 0)) % blocks;
    const bool is_b = index >= blocks_of(all.a);
    const operands side = is_b ? all.b : all.a;
    index -= is_b ? blocks_of(all.a) : 0;
    const int expert = index / side.panels, panel = index % side.panels, a_column = panel / op.part_count * PANEL;
    const strip columns =
        is_b ? find_output_strip(op, panel, 0) : strip{panel % op.part_count, a_column, op.inputs - a_column};

    int first = span.first_row, end = first + span.rows;
    if (side.experts) {
        first = find_place(op.sources, all.starts[expert], all.starts[expert + 1], first);
        end = find_place(op.sources, first, all.starts[expert + 1], end);
    }
    if (first == end || first_rank >= span.rank)
        return;
    const struct factor factor = find_factor(op, span, columns.part, is_b, expert);
    if (!factor.values || !factor.gradient)
        return;
    const share own = {
        (const bf16 *)side.wide.data + (is_b ? op.parts[columns.part].column : 0) + columns.first,
        (const bf16 *)side.narrow.data + columns.part * op.spans.rank + first_rank,
        side.wide.stride,
        side.narrow.stride,
        side.experts ? op.sources : NULL,
        first,
        end,
        columns.left,
        span.rank - first_rank,
    };
    add_share(own, factor.gradient + first_rank * factor.stride + columns.first, factor.stride);
}

size_t bytes_of(const projection &op, const operands &side, bool is_b, const struct routing *routing)
{
    routing = side.experts ? routing : NULL;
    size_t gradient = factor_bytes(op, is_b) / sizeof(bf16) * sizeof(float) * usual_experts(routing);
    return placed_bytes(side.wide, routing) + tensor_bytes(side.narrow) + 2 * gradient;
}

} // namespace

/* With a routing, the narrow operand of the shared factor is first added up over each row's places, into
 * `summed_intermediate`.
 */
void launch_gradients(struct device *device, const projection &forward, const projection &backward,
                      const struct routing *routing, struct tensor summed_intermediate)
{
    projection op = forward;
    op.activation = {};
    job all = {{forward.in, backward.intermediate, op.part_count * CEIL_DIV(op.inputs, PANEL)},
               {backward.in, forward.intermediate, panel_count(op)},
               routing ? routing->starts : NULL};
    if (routing) {
        operands &common = forward.gathers ? all.a : all.b, &separate = forward.gathers ? all.b : all.a;
        launch_combine(device, routing, common.narrow, false, summed_intermediate);
        common.narrow = summed_intermediate;
        separate.experts = routing->count;
    }
    size_t blocks = (size_t)(blocks_of(all.a) + blocks_of(all.b)) * CEIL_DIV(op.spans.rank, RANK_STEP) * op.spans.count;
    launch(device, lora_gradient, {blocks, THREADS, sizeof(warp_sums)},
           bytes_of(op, all.a, false, routing) + bytes_of(op, all.b, true, routing), op, all);
}
