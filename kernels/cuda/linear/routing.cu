/* Mixture-of-experts routing, all on the device: the host never learns which experts were chosen.
 *
 *     top-k and scores     a warp per row
 *     permutation          a block per expert, which assigns that expert's permuted rows and tiles
 *     combine              a thread per vector, which adds up a row's permuted rows
 *     backward             a thread per vector of the router's logits
 *     bias's backward      a warp per pair
 *
 * A pair is a row together with one of its top-k picks. */
#include "kernels/cuda/linear/warp_tile.cuh"

namespace
{

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int BATCHED_LOADS = 8; /* loads that a lane has in flight at a time */

/* In the functions that choose a row's experts, a lane reads and writes only the scores of experts lane, lane + WARP
 * and so on, so no barrier is needed. */

/* Picks the top-k experts by their sort keys, and returns the last pick's key. Each pick is the best expert that ranks
 * below the previous pick. */
template <class Key> INLINE sort_key pick_top_k(const struct routing &routing, size_t row, int lane, Key key_of)
{
    sort_key last = ~(sort_key)0;
    for (int i = 0; i < routing.top_k; i++) {
        sort_key best = 0;
        for (int expert = lane; expert < routing.experts; expert += WARP) {
            MAIN_LOOP
            const sort_key key = key_of(expert);
            best = key < last && key > best ? key : best;
        }
        last = warp_reduce_max(best);
        if (lane == 0)
            routing.top_experts[row * routing.top_k + i] = sort_key_column(last);
    }
    return last;
}

/* Picks a row's experts, and replaces its logits with their softmax. */
INLINE void choose_by_softmax(const struct routing &routing, size_t row, int lane)
{
    float *scores = tensor_floats(routing.scores, row), maximum = -INFINITY, sum = 0;
    const sort_key last = pick_top_k(routing, row, lane, [&](int expert) {
        maximum = fmaxf(maximum, scores[expert]);
        return sort_key_of(scores[expert], expert);
    });
    maximum = warp_reduce_max(maximum);
    for (int expert = lane; expert < routing.experts; expert += WARP) {
        const float score = scores[expert];
        sum += scores[expert] = !routing.normalizes || sort_key_of(score, expert) >= last ? expf(score - maximum) : 0;
    }
    const float inverse = __fdividef(1, warp_reduce_sum(sum));
    for (int expert = lane; expert < routing.experts; expert += WARP)
        scores[expert] *= inverse;
}

/* Returns a mask with a bit for each of a row's best groups. Lane g ranks group g. */
INLINE unsigned best_groups(const struct sigmoid_router &router, const float *scores, int size, int lane)
{
    static_assert(MAX_EXPERT_GROUPS <= WARP);
    sort_key own = 0;
    for (int group = 0, start = 0; group < router.groups; group++, start += size) {
        float first = -INFINITY, second = -INFINITY;
        auto merge = [&](float other_first, float other_second) {
            second = fmaxf(fminf(first, other_first), fmaxf(second, other_second));
            first = fmaxf(first, other_first);
        };
        for (int expert = start + ((lane - start) & (WARP - 1)); expert < start + size; expert += WARP)
            merge(scores[expert] + router.choice_bias[expert], -INFINITY);
        UNROLLED
        for (int distance = WARP / 2; distance > 0; distance /= 2) {
            const float other_first = __shfl_xor_sync(ALL_LANES, first, distance);
            merge(other_first, __shfl_xor_sync(ALL_LANES, second, distance));
        }
        own = group == lane ? sort_key_of(first + second, group) : own;
    }
    int better = 0;
    for (int group = 0; group < router.groups; group++)
        better += __shfl_sync(ALL_LANES, own, group) > own;
    return __ballot_sync(ALL_LANES, better < router.top_groups);
}

/* Replaces a row's logits with their sigmoids, picks its experts, and sets its entry of `row_scales`. */
INLINE void choose_by_sigmoid(const struct routing &routing, size_t row, int lane)
{
    const struct sigmoid_router &router = routing.sigmoid;
    float *scores = tensor_floats(routing.scores, row), sum = 0;
    for (int expert = lane; expert < routing.experts; expert += WARP)
        scores[expert] = sigmoid(scores[expert]);
    const int size = routing.experts / MAX(router.groups, 1);
    const unsigned groups = best_groups(router, scores, size, lane);
    auto key_of = [&](int expert) {
        const sort_key key = sort_key_of(scores[expert] + router.choice_bias[expert], expert);
        return router.groups == 0 || groups >> expert / size & 1 ? key : 0;
    };
    const sort_key last = pick_top_k(routing, row, lane, key_of);
    for (int expert = lane; expert < routing.experts; expert += WARP)
        sum += key_of(expert) >= last ? scores[expert] : 0;
    sum = warp_reduce_sum(sum);
    if (lane == 0)
        router.row_scales[row] = routing.normalizes ? __fdividef(router.scale, sum + 1e-20F) : router.scale;
}

/* A warp chooses a row's experts. A padding row gets none. */
INLINE void choose_experts(const struct routing &routing, size_t row, bool is_padding, int lane)
{
    for (int i = lane; i < routing.top_k; i += WARP) {
        routing.permuted_rows[row * routing.top_k + i] = -1;
        if (is_padding)
            routing.top_experts[row * routing.top_k + i] = -1;
    }
    if (is_padding)
        return;
    if (routing_is_sigmoid(&routing))
        choose_by_sigmoid(routing, row, lane);
    else
        choose_by_softmax(routing, row, lane);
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
        routing.weights[permuted_row] = routing_weight(&routing, routing.sources[permuted_row], routing.first + expert);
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
                   [=] __device__(size_t row, int lane) { choose_experts(routing, row, row_segments[row] < 0, lane); });
    launch(device, permute_kernel, {(size_t)routing.count, THREADS, sizeof(pair_counts)},
           ((size_t)pairs + 5 * (size_t)expected_permuted_rows(host_op)) * sizeof(int), routing, pairs,
           routing_max_tiles(host_op, height), height);
}

/* Returns the gradients of a row's logits from `first` on, in place of their `scores`. With sum = weights . dweights,
 *
 *     softmax:  dlogits = scores * (dweights - sum)
 *     sigmoid:  dlogits = weights * (1 - scores) * (dweights - sum / scale), and zero for experts not chosen
 *
 * The sigmoid has the term with the sum only if it normalizes. */
INLINE void logit_gradients(const struct routing &routing, const float *dweights, size_t row, int first,
                            float (&scores)[VEC])
{
    float dscores[VEC] = {}, sum = 0;
    unsigned chosen = 0;
    for (size_t pair = row * routing.top_k; pair < (row + 1) * routing.top_k; pair++) {
        const int permuted_row = routing.permuted_rows[pair], pick = routing.top_experts[pair] - first;
        const float dweight = permuted_row >= 0 ? dweights[permuted_row] : 0;
        sum = permuted_row >= 0 ? fmaf(routing.weights[permuted_row], dweight, sum) : sum;
        chosen |= (unsigned)pick < VEC ? 1U << pick : 0;
        UNROLLED
        for (int i = 0; i < VEC; i++)
            dscores[i] = pick == i ? dweight : dscores[i];
    }
    if (!routing_is_sigmoid(&routing)) {
        UNROLLED
        for (int i = 0; i < VEC; i++)
            scores[i] *= dscores[i] - sum;
        return;
    }
    const float row_scale = routing.sigmoid.row_scales[row];
    const float mean = routing.normalizes ? __fdividef(sum, routing.sigmoid.scale) : 0;
    UNROLLED
    for (int i = 0; i < VEC; i++)
        scores[i] = chosen >> i & 1 ? scores[i] * row_scale * (1 - scores[i]) * (dscores[i] - mean) : 0;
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
                 float scores[VEC];
                 load_vector(scores, tensor_floats(routing.scores, row) + first, routing.experts - first);
                 logit_gradients(routing, dweights, row, first, scores);
                 store_vector(bf16_row(dlogits, row) + first, routing.experts - first, scores);
             });
}

static void expert_bias_backward(struct device *device, const struct linear *op, struct tensor dy, float *dweights)
{
    const struct routing routing = *op->routing;
    const float *biases = op->parts[0].bias;
    const size_t pairs = (size_t)routing.batch->rows * routing.top_k;
    size_t lists = 2 * (pairs + expected_permuted_rows(op->routing)) * sizeof(int);
    size_t bytes = tensor_bytes(dy) + expected_experts(op->routing) * dy.width * sizeof(float) + lists;
    for_each<WARP>(device, pairs, bytes, [=] __device__(size_t pair, int lane) {
        const int permuted_row = routing.permuted_rows[pair];
        if (permuted_row < 0)
            return;
        const float *bias = biases + (size_t)(routing.top_experts[pair] - routing.first) * dy.width;
        const bf16 *gradient = bf16_row(dy, pair / routing.top_k);
        float sum = 0;
        for (int first = lane * HALF_VEC; first < dy.width; first += WARP * HALF_VEC) {
            MAIN_LOOP
            float a[HALF_VEC], b[HALF_VEC];
            load_half_vector(a, gradient + first, dy.width - first);
            load_half_vector(b, bias + first, dy.width - first);
            UNROLLED
            for (int i = 0; i < HALF_VEC; i++)
                sum = fmaf(a[i], b[i], sum);
        }
        sum = warp_reduce_sum(sum);
        if (lane == 0)
            dweights[permuted_row] += sum;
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
    device->linear.expert_bias_backward = expert_bias_backward;
    device->linear.route = route;
    device->linear.route_backward = route_backward;
}
