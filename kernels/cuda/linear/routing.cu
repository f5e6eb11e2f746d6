/* Mixture-of-experts routing, all on the device: the host never learns which experts were chosen.
 *
 *     top-k and softmax    a warp per row
 *     permutation          a block per expert, which assigns that expert's permuted rows and tiles
 *     combine              a thread per vector, which adds up a row's permuted rows
 *     backward             a thread per vector of the router's logits
 *
 * A pair is a row together with one of its top-k picks. */
#include "kernels/cuda/linear/warp_tile.cuh"

namespace
{

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int BATCHED_LOADS = 8; /* loads that a lane has in flight at a time */

/* A warp picks a row's top-k experts, and replaces the row's logits with their softmax. Each pick is the best expert
 * that ranks below the previous pick. Padding rows pick none. A lane reads only the scores that it will overwrite
 * itself, so no barrier is needed. */
INLINE void top_k_softmax(const struct routing &routing, size_t row, bool is_padding, int lane)
{
    int *top_experts = routing.top_experts + row * routing.top_k;
    for (int i = lane; i < routing.top_k; i += WARP) {
        routing.permuted_rows[row * routing.top_k + i] = -1;
        if (is_padding)
            top_experts[i] = -1;
    }
    if (is_padding)
        return;
    float *scores = tensor_floats(routing.scores, row), maximum = -INFINITY, sum = 0;
    sort_key last = ~(sort_key)0;
    for (int i = 0; i < routing.top_k; i++) {
        sort_key best = 0;
        for (int expert = lane; expert < routing.experts; expert += WARP) {
            MAIN_LOOP
            const float score = scores[expert];
            const sort_key key = sort_key_of(score, expert);
            best = key < last && key > best ? key : best;
            maximum = fmaxf(maximum, score);
        }
        last = warp_reduce_max(best);
        if (lane == 0)
            top_experts[i] = sort_key_column(last);
    }
    maximum = warp_reduce_max(maximum);
    for (int expert = lane; expert < routing.experts; expert += WARP) {
        const float score = scores[expert];
        sum += scores[expert] = !routing.normalizes || sort_key_of(score, expert) >= last ? expf(score - maximum) : 0;
    }
    const float inverse = __fdividef(1, warp_reduce_sum(sum));
    for (int expert = lane; expert < routing.experts; expert += WARP)
        scores[expert] *= inverse;
}

/* Calls visit(pair, expert) for this warp's share of the pairs, in order, one pair per lane at a time. `expert` counts
 * from the first local expert, and is negative for a lane past the last pair. */
template <class Visit> INLINE void for_each_pair(const struct routing &routing, int pairs, Visit visit)
{
    const int pairs_per_warp = ROUND_UP(CEIL_DIV(pairs, WARPS), WARP), lane = threadIdx.x % WARP;
    const int first = threadIdx.x / WARP * pairs_per_warp, end = MIN(first + pairs_per_warp, pairs);
    for (int start = first; start < end; start += BATCHED_LOADS * WARP) {
        int top_experts[BATCHED_LOADS];
        UNROLLED
        for (int i = 0; i < BATCHED_LOADS; i++) {
            MAIN_LOOP
            top_experts[i] = start + i * WARP + lane < end ? routing.top_experts[start + i * WARP + lane] : -1;
        }
        UNROLLED
        for (int i = 0; i < BATCHED_LOADS; i++)
            if (start + i * WARP < end)
                visit(start + i * WARP + lane, top_experts[i] - routing.first);
    }
}

/* Returns the first tile of the expert whose permuted rows begin at `start`. The expert owns the tiles up to the next
 * expert's first. Those suffice, since the first term grows with its full tiles, and the second by one if it has any
 * row. */
INLINE int first_tile(int expert, int start, int height)
{
    return start / height + MIN(expert, start);
}

struct pair_counts {
    int earlier[WARPS], current[WARPS]; /* per warp: pairs that picked an earlier expert, and this block's expert */
};

/* Each block goes through all the pairs twice: first to count them, and then to assign its expert's permuted rows. */
__global__ void LAUNCH_BOUNDS(THREADS) permute_kernel(const struct routing routing, int pairs, int tiles, int height)
{
    const int expert = blockIdx.x, warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    int earlier = 0, current = 0;
    for_each_pair(routing, pairs, [&](int, int picked) {
        earlier += picked >= 0 && picked < expert;
        current += picked == expert;
    });
    earlier = warp_reduce_sum(earlier), current = warp_reduce_sum(current);
    pair_counts &counts = shared<pair_counts>();
    if (lane == 0)
        counts.earlier[warp] = earlier, counts.current[warp] = current;
    __syncthreads();

    int start = 0, end = 0, next = 0;
    for (int other = 0; other < WARPS; other++) {
        start += counts.earlier[other];
        end += counts.earlier[other] + counts.current[other];
        next += counts.earlier[other] + (other < warp ? counts.current[other] : 0);
    }
    for_each_pair(routing, current > 0 ? pairs : 0, [&](int pair, int picked) {
        const unsigned lanes = __ballot_sync(ALL_LANES, picked == expert);
        const int permuted_row = next + __popc(lanes & ((1U << lane) - 1));
        if (picked == expert) {
            routing.permuted_rows[pair] = permuted_row;
            routing.sources[permuted_row] = pair / routing.top_k;
        }
        next += __popc(lanes);
    });
    __syncthreads();

    for (int permuted_row = start + threadIdx.x; permuted_row < end; permuted_row += THREADS)
        routing.weights[permuted_row] =
            tensor_floats(routing.scores, routing.sources[permuted_row])[routing.first + expert];
    const bool is_last = expert == routing.count - 1;
    const int tile = first_tile(expert, start, height);
    for (int i = threadIdx.x; tile + i < (is_last ? tiles : first_tile(expert + 1, end, height)); i += THREADS)
        routing.tiles[tile + i] = {expert, MIN(start + i * height, end), MIN(start + (i + 1) * height, end)};
    if (threadIdx.x == 0)
        routing.starts[expert] = start;
    if (threadIdx.x == 0 && is_last)
        routing.starts[expert + 1] = end;
}

} // namespace

static void route(struct device *device, const struct routing *host_op)
{
    const struct routing routing = *host_op;
    const int32_t *row_segments = routing.batch->row_segments;
    const int rows = routing.batch->rows, pairs = rows * routing.top_k, height = expert_tile_height(host_op);
    for_each<WARP>(device, rows, 2 * tensor_bytes(routing.scores) + 2 * (size_t)pairs * sizeof(int),
                   [=] __device__(size_t row, int lane) { top_k_softmax(routing, row, row_segments[row] < 0, lane); });
    launch(device, permute_kernel, {(size_t)routing.count, THREADS, sizeof(pair_counts)},
           ((size_t)pairs + 5 * (size_t)expected_permuted_rows(host_op)) * sizeof(int), routing, pairs,
           routing_max_tiles(host_op, height), height);
}

static void route_backward(struct device *device, const struct routing *host_op, const float *dweights,
                           struct tensor dlogits)
{
    const struct routing routing = *host_op;
    const size_t rows = routing.batch->rows, vectors_per_row = CEIL_DIV(routing.experts, VEC);
    size_t lists = 2 * (rows * routing.top_k + expected_permuted_rows(host_op)) * sizeof(int);
    for_each(device, rows * vectors_per_row, tensor_bytes(routing.scores) + tensor_bytes(dlogits) + lists,
             [=] __device__(size_t item) {
                 const size_t row = item / vectors_per_row;
                 const int first = (int)(item - row * vectors_per_row) * VEC;
                 float scores[VEC], dscores[VEC] = {}, mean = 0;
                 load_vector(scores, tensor_floats(routing.scores, row) + first, routing.experts - first);
                 for (size_t pair = row * routing.top_k; pair < (row + 1) * routing.top_k; pair++) {
                     const int permuted_row = routing.permuted_rows[pair], pick = routing.top_experts[pair];
                     const float dweight = permuted_row >= 0 ? dweights[permuted_row] : 0;
                     mean = permuted_row >= 0 ? fmaf(routing.weights[permuted_row], dweight, mean) : mean;
                     UNROLLED
                     for (int i = 0; i < VEC; i++)
                         dscores[i] = pick == first + i ? dweight : dscores[i];
                 }
                 UNROLLED
                 for (int i = 0; i < VEC; i++)
                     scores[i] *= dscores[i] - mean;
                 store_vector(bf16_row(dlogits, row) + first, routing.experts - first, scores);
             });
}

/* Adds one vector from each of the first `count` permuted rows, BATCHED_LOADS at most, and skips entries of -1. */
INLINE void add_permuted_rows(float (&sum)[VEC], const int *permuted_rows, int count, const bf16 *from, size_t stride)
{
    int rows[BATCHED_LOADS];
    uint4 bits[BATCHED_LOADS];
    UNROLLED
    for (int j = 0; j < BATCHED_LOADS; j++)
        rows[j] = j < count ? permuted_rows[j] : -1;
    MAIN_LOOP
    UNROLLED
    for (int j = 0; j < BATCHED_LOADS; j++) {
        bits[j] = uint4{};
        if (rows[j] >= 0)
            bits[j] = *(const uint4 *)(from + rows[j] * stride);
    }
    UNROLLED
    for (int j = 0; j < BATCHED_LOADS; j++) {
        UNROLLED
        for (int i = 0; i < VEC; i++)
            sum[i] += element_of(bits[j], i);
    }
}

void launch_combine(struct device *device, const struct routing *routing, struct tensor permuted, bool accumulates,
                    struct tensor out)
{
    const int *permuted_rows = routing->permuted_rows;
    const int top_k = routing->top_k;
    const size_t rows = routing->batch->rows, vectors_per_row = CEIL_DIV(out.width, VEC);
    size_t bytes =
        permuted_bytes(permuted, routing) + (1 + accumulates) * tensor_bytes(out) + rows * top_k * sizeof(int);
    for_each(device, rows * vectors_per_row, bytes, [=] __device__(size_t item) {
        const size_t row = item / vectors_per_row;
        const int first = (int)(item - row * vectors_per_row) * VEC;
        float sum[VEC] = {};
        if (accumulates)
            load_vector(sum, bf16_row(out, row) + first, out.width - first);
        for (int pick = 0; pick < top_k; pick += BATCHED_LOADS)
            add_permuted_rows(sum, permuted_rows + row * top_k + pick, top_k - pick,
                              (const bf16 *)permuted.data + first, permuted.stride);
        store_vector(bf16_row(out, row) + first, out.width - first, sum);
    });
}

void routing_install(struct device *device)
{
    device->linear.route = route;
    device->linear.route_backward = route_backward;
}
