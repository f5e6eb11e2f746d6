/* Choosing experts, giving out places, and adding up each row's places. The host never learns the choices. */
#include "kernels/cuda/linear/panel.cuh"

namespace
{

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int AHEAD = 8; /* loads that a lane has on their way at a time */

/* Each pick is the best expert that is worse than the last one. Padding rows pick none. A lane reads no other scores
 * than those that it will overwrite. */
INLINE void choose(const struct routing &routing, size_t row, bool is_padding, int lane)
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
        last = team_max(best);
        if (lane == 0)
            top_experts[i] = column_of(last);
    }
    maximum = team_max(maximum);
    for (int expert = lane; expert < routing.experts; expert += WARP) {
        const float score = scores[expert];
        sum += scores[expert] = !routing.normalizes || sort_key_of(score, expert) >= last ? expf(score - maximum) : 0;
    }
    const float inverse = __fdividef(1, team_sum(sum));
    for (int expert = lane; expert < routing.experts; expert += WARP)
        scores[expert] *= inverse;
}

/* Calls visit(pair, expert) in order, 32 pairs at a time, for this warp's share of the pairs of a row and a pick.
 * Experts are counted from the first that is held here, and are negative past the end. */
template <class Visit> INLINE void for_pairs(const struct routing &routing, int pairs, Visit visit)
{
    const int share = ROUND_UP(CEIL_DIV(pairs, WARPS), WARP), lane = threadIdx.x % WARP;
    const int first = threadIdx.x / WARP * share, end = MIN(first + share, pairs);
    for (int start = first; start < end; start += AHEAD * WARP) {
        int top_experts[AHEAD];
        UNROLLED
        for (int i = 0; i < AHEAD; i++) {
            MAIN_LOOP
            top_experts[i] = start + i * WARP + lane < end ? routing.top_experts[start + i * WARP + lane] : -1;
        }
        UNROLLED
        for (int i = 0; i < AHEAD; i++)
            if (start + i * WARP < end)
                visit(start + i * WARP + lane, top_experts[i] - routing.first);
    }
}

/* An expert owns the tiles from here to the next one's. They are enough, since both terms grow if it has any place. */
INLINE int first_tile(int expert, int start, int height)
{
    return start / height + MIN(expert, start);
}

struct pair_counts {
    int earlier[WARPS], own[WARPS]; /* among each warp's pairs: those of earlier experts, and those of this one */
};

/* A block for each expert goes through all the pairs twice: to count, and to give out its places. */
__global__ void THREADS_IN_BLOCK(THREADS) give_places(const struct routing routing, int pairs, int tiles, int height)
{
    const int expert = blockIdx.x, warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    int earlier = 0, own = 0;
    for_pairs(routing, pairs, [&](int, int picked) {
        earlier += picked >= 0 && picked < expert;
        own += picked == expert;
    });
    earlier = team_sum(earlier), own = team_sum(own);
    pair_counts &counts = shared<pair_counts>();
    if (lane == 0)
        counts.earlier[warp] = earlier, counts.own[warp] = own;
    __syncthreads();

    int start = 0, end = 0, next = 0;
    for (int other = 0; other < WARPS; other++) {
        start += counts.earlier[other];
        end += counts.earlier[other] + counts.own[other];
        next += counts.earlier[other] + (other < warp ? counts.own[other] : 0);
    }
    for_pairs(routing, own > 0 ? pairs : 0, [&](int pair, int picked) {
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

static void route(struct device *device, const struct routing *given)
{
    const struct routing routing = *given;
    const int32_t *row_segments = routing.batch->row_segments;
    const int rows = routing.batch->rows, pairs = rows * routing.top_k, height = expert_tile_height(given);
    for_each<WARP>(device, rows, 2 * tensor_bytes(routing.scores) + 2 * (size_t)pairs * sizeof(int),
                   [=] __device__(size_t row, int lane) { choose(routing, row, row_segments[row] < 0, lane); });
    launch(device, give_places, {(size_t)routing.count, THREADS, sizeof(pair_counts)},
           ((size_t)pairs + 5 * (size_t)usual_places(given)) * sizeof(int), routing, pairs,
           routing_tiles(given, height), height);
}

static void route_backward(struct device *device, const struct routing *given, const float *dweights,
                           struct tensor dlogits)
{
    const struct routing routing = *given;
    const size_t rows = routing.batch->rows, chunks = CEIL_DIV(routing.experts, CHUNK);
    size_t lists = 2 * (rows * routing.top_k + usual_places(given)) * sizeof(int);
    for_each(device, rows * chunks, tensor_bytes(routing.scores) + tensor_bytes(dlogits) + lists,
             [=] __device__(size_t item) {
                 const size_t row = item / chunks;
                 const int first = (int)(item - row * chunks) * CHUNK;
                 float scores[CHUNK], own[CHUNK] = {}, mean = 0;
                 load_chunk(scores, tensor_floats(routing.scores, row) + first, routing.experts - first);
                 for (size_t pair = row * routing.top_k; pair < (row + 1) * routing.top_k; pair++) {
                     const int permuted_row = routing.permuted_rows[pair], pick = routing.top_experts[pair];
                     const float dweight = permuted_row >= 0 ? dweights[permuted_row] : 0;
                     mean = permuted_row >= 0 ? fmaf(routing.weights[permuted_row], dweight, mean) : mean;
                     UNROLLED
                     for (int i = 0; i < CHUNK; i++)
                         own[i] = pick == first + i ? dweight : own[i];
                 }
                 UNROLLED
                 for (int i = 0; i < CHUNK; i++)
                     scores[i] *= own[i] - mean;
                 store_chunk(bf16_row(dlogits, row) + first, routing.experts - first, scores);
             });
}

/* Adds a chunk from each of `count` places, which may be -1. */
INLINE void add_places(float (&sum)[CHUNK], const int *permuted_rows, int count, const bf16 *from, size_t stride)
{
    int rows[AHEAD];
    uint4 bits[AHEAD];
    UNROLLED
    for (int j = 0; j < AHEAD; j++)
        rows[j] = j < count ? permuted_rows[j] : -1;
    MAIN_LOOP
    UNROLLED
    for (int j = 0; j < AHEAD; j++) {
        bits[j] = uint4{};
        if (rows[j] >= 0)
            bits[j] = *(const uint4 *)(from + rows[j] * stride);
    }
    UNROLLED
    for (int j = 0; j < AHEAD; j++) {
        UNROLLED
        for (int i = 0; i < CHUNK; i++)
            sum[i] += item_of(bits[j], i);
    }
}

void launch_combine(struct device *device, const struct routing *routing, struct tensor grouped, bool accumulates,
                    struct tensor out)
{
    const int *permuted_rows = routing->permuted_rows;
    const int chosen = routing->top_k;
    const size_t rows = routing->batch->rows, chunks = CEIL_DIV(out.width, CHUNK);
    size_t bytes = placed_bytes(grouped, routing) + (1 + accumulates) * tensor_bytes(out) + rows * chosen * sizeof(int);
    for_each(device, rows * chunks, bytes, [=] __device__(size_t item) {
        const size_t row = item / chunks;
        const int first = (int)(item - row * chunks) * CHUNK;
        float sum[CHUNK] = {};
        if (accumulates)
            load_chunk(sum, bf16_row(out, row) + first, out.width - first);
        for (int pick = 0; pick < chosen; pick += AHEAD)
            add_places(sum, permuted_rows + row * chosen + pick, chosen - pick, (const bf16 *)grouped.data + first,
                       grouped.stride);
        store_chunk(bf16_row(out, row) + first, out.width - first, sum);
    });
}

void install_routing(struct device *device)
{
    device->linear.route = route;
    device->linear.route_backward = route_backward;
}
