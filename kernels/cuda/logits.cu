/* Rows of logits: their softmax, a loss's gradient, and draws. A block takes a row. */
#include "kernels/cuda/kernel.cuh"

#include <float.h>

constexpr int THREADS = 512, WARPS = THREADS / WARP;
constexpr int DIGIT_BITS = 4, DIGITS = 1 << DIGIT_BITS;
static_assert(DIGITS == WARPS, "each warp adds up one digit's bin");

/* What each warp has found. */
union warp_values {
    double sums[WARPS];
    sort_key keys[WARPS];
    float maxima[WARPS];
};

struct sampling_memory {
    warp_values warps;
    float bins[DIGITS][THREADS];
};

/* Shows every thread the values of all the warps, by calling visit(warp, value) for each in order. */
template <class Value, class Visit> INLINE void visit_warps(Value *each, Value value, Visit visit)
{
    if (threadIdx.x % WARP == 0)
        each[threadIdx.x / WARP] = value;
    __syncthreads();
    ROLLED
    for (int warp = 0; warp < WARPS; warp++)
        visit(warp, each[warp]);
    __syncthreads();
}

INLINE double block_sum(double value)
{
    double sum = 0;
    visit_warps(shared<warp_values>().sums, team_sum(value), [&](int, double each) { sum += each; });
    return sum;
}

template <class Value> INLINE Value block_max(Value *room, Value value)
{
    visit_warps(room, team_max(value), [&](int, Value each) { value = each > value ? each : value; });
    return value;
}

/* When `team` threads read a row together, each takes two half chunks at a time, a team's worth apart. This is the
 * column of item k of those that begin at column i. */
INLINE int column_at(int i, int k, int team)
{
    return i + k / HALF_CHUNK * team * HALF_CHUNK + k % HALF_CHUNK;
}

INLINE void load_logits(float (&values)[CHUNK], const float *x, int i, int end, int team)
{
    MAIN_LOOP
    UNROLLED
    for (int k = 0; k < CHUNK; k += HALF_CHUNK)
        load_half_chunk(values + k, x + column_at(i, k, team), end - column_at(i, k, team));
}

/* Calls visit(column, logit) for this thread's share of the columns [first, end). */
template <class Visit> INLINE void visit_columns(const float *x, int first, int end, int team, Visit visit)
{
    for (int i = first + (int)threadIdx.x % team * HALF_CHUNK; i < end; i += team * CHUNK) {
        float values[CHUNK];
        load_logits(values, x, i, end, team);
        UNROLLED
        for (int k = 0; k < CHUNK; k++)
            if (column_at(i, k, team) < end)
                visit(column_at(i, k, team), values[k]);
    }
}

INLINE float exponential(float x)
{
    return fast_exp2(x * LOG2_E);
}

/* The maximum of some logits and the sum of exp(x - maximum), in one reading of them. */
INLINE float2 sum_part(const float *x, int width)
{
    float own_maximum = -FLT_MAX, own_sum = 0;
    for (int i = threadIdx.x * HALF_CHUNK; i < width; i += THREADS * CHUNK) {
        float values[CHUNK], maximum = own_maximum, sum = 0;
        load_logits(values, x, i, width, THREADS);
        UNROLLED
        for (int k = 0; k < CHUNK; k++) {
            values[k] = column_at(i, k, THREADS) < width ? values[k] : -INFINITY;
            maximum = fmaxf(maximum, values[k]);
        }
        UNROLLED
        for (int k = 0; k < CHUNK; k++)
            sum += exponential(values[k] - maximum);
        own_sum = fmaf(own_sum, exponential(own_maximum - maximum), sum);
        own_maximum = maximum;
    }
    float maximum = block_max(shared<warp_values>().maxima, own_maximum);
    return {maximum, (float)block_sum(own_sum * exponential(own_maximum - maximum))};
}

/* The logarithm of a sum of exponentials, gathered part by part. */
struct logsumexp {
    double maximum = -INFINITY, sum = 0;

    INLINE void add(float2 shard)
    {
        double higher = fmax(maximum, (double)shard.x);
        sum = sum * exp(maximum - higher) + shard.y * exp(shard.x - higher);
        maximum = higher;
    }

    INLINE double value() const
    {
        return maximum + log(sum);
    }
};

/* Negative if the cell's token belongs to another part. */
INLINE int column_of_cell(const struct logits &logits, int cell)
{
    int column = logits.cells[cell].token - logits.first_token;
    return column < logits.values.width ? column : -1;
}

INLINE float *pair_of(const struct logits &logits, size_t shard, size_t row)
{
    return logits.partial_sums + 2 * (shard * logits.values.rows + row);
}

INLINE float &total_of_cell(const struct logits &logits, int cell)
{
    return pair_of(logits, logits.shards, 0)[cell - logits.first_cells[0]];
}

__global__ void THREADS_IN_BLOCK(THREADS) total_rows(struct logits logits)
{
    int row = blockIdx.x;
    const float *x = tensor_floats(logits.values, row);
    float2 own = sum_part(x, logits.values.width);
    for (int shard = threadIdx.x; shard < logits.shards; shard += THREADS) {
        pair_of(logits, shard, row)[0] = shard == logits.shard ? own.x : 0;
        pair_of(logits, shard, row)[1] = shard == logits.shard ? own.y : 0;
    }
    for (int cell = logits.first_cells[row] + threadIdx.x; cell < logits.first_cells[row + 1]; cell += THREADS)
        total_of_cell(logits, cell) = column_of_cell(logits, cell) >= 0 ? x[column_of_cell(logits, cell)] : 0;
}

static void partial_sums(struct device *device, const struct logits *logits)
{
    launch(device, total_rows, {(size_t)logits->values.rows, THREADS, sizeof(warp_values)},
           tensor_bytes(logits->values), *logits);
}

static void logprobs(struct device *device, const struct logits *given)
{
    const struct logits logits = *given;
    size_t bytes = (logits_partial_sum_count(given) + logits.values.rows + logits.cell_count) * sizeof(float);
    for_each<WARP>(device, logits.values.rows, bytes, [=] __device__(size_t row, int lane) {
        logsumexp whole;
        for (int shard = 0; shard < logits.shards; shard++)
            whole.add({pair_of(logits, shard, row)[0], pair_of(logits, shard, row)[1]});
        double value = whole.value();
        if (lane == 0)
            logits.logsumexps[row] = (float)value;
        for (int cell = logits.first_cells[row] + lane; cell < logits.first_cells[row + 1]; cell += WARP)
            logits.cells[cell].logprob = (float)(total_of_cell(logits, cell) - value);
    });
}

/* A target's two terms nearly cancel when it is likely, so they are added before anything is rounded. */
__global__ void THREADS_IN_BLOCK(THREADS)
    differentiate_rows(struct logits logits, const struct loss_gradient *loss_gradients, struct tensor dlogits)
{
    int row = blockIdx.x, first = logits.first_cells[row], end = logits.first_cells[row + 1], width = dlogits.width;
    const float *x = tensor_floats(logits.values, row);
    float total = 0, logsumexp = logits.logsumexps[row];
    for (int cell = first; cell < end; cell++)
        total += loss_gradient_at(&loss_gradients[cell], logits.cells[cell].logprob);
    for (int i = threadIdx.x * HALF_CHUNK; i < width; i += THREADS * CHUNK) {
        float values[CHUNK];
        load_logits(values, x, i, width, THREADS);
        UNROLLED
        for (int k = 0; k < CHUNK; k++)
            values[k] = -total * exponential(values[k] - logsumexp);
        UNROLLED
        for (int k = 0; k < CHUNK; k += HALF_CHUNK)
            store_half_chunk(bf16_row(dlogits, row) + column_at(i, k, THREADS), width - column_at(i, k, THREADS),
                             values + k);
    }
    /* A column's cells go to the thread that has just written it. */
    for (int cell = first; cell < end; cell++) {
        int column = column_of_cell(logits, cell);
        if (column < 0 || column / HALF_CHUNK % THREADS != (int)threadIdx.x)
            continue;
        int other = cell - 1;
        while (other >= first && column_of_cell(logits, other) != column)
            other--;
        if (other >= first)
            continue; /* it was counted with the first cell of its column */
        float value = -total * expf(logits.cells[cell].logprob);
        for (other = cell; other < end; other++)
            value += column_of_cell(logits, other) == column
                         ? loss_gradient_at(&loss_gradients[other], logits.cells[other].logprob)
                         : 0;
        bf16_row(dlogits, row)[column] = (bf16)pack_bf16(value, 0);
    }
}

static void differentiate(struct device *device, const struct logits *logits,
                          const struct loss_gradient *loss_gradients, struct tensor dlogits)
{
    launch(device, differentiate_rows, {(size_t)dlogits.rows, THREADS},
           tensor_bytes(logits->values) + tensor_bytes(dlogits), *logits, loss_gradients, dlogits);
}

/* The best of the columns that come after `limit`. */
INLINE sort_key best_below(const float *x, int width, sort_key limit)
{
    sort_key best = 0;
    visit_columns(x, 0, width, THREADS, [&](int column, float value) {
        sort_key key = sort_key_of(value, column);
        best = key < limit && key > best ? key : best;
    });
    return block_max(shared<warp_values>().keys, best);
}

/* A number that orders floats. */
INLINE unsigned order_of(float value)
{
    return (unsigned)(sort_key_of(value, 0) >> 32);
}

/* The logits that a draw may take: those whose order is at least `limit`. */
struct candidates {
    const float *x;
    int width;
    float maximum, scale; /* the scale is log2(e) / temperature, or 0 to give them all the weight 1 */
    unsigned limit;

    INLINE float weight_of(float value) const
    {
        return order_of(value) < limit ? 0 : scale == 0 ? 1 : fast_exp2((value - maximum) * scale);
    }

    INLINE double mass(int first, int end, int team) const
    {
        float sum = 0;
        visit_columns(x, first, end, team, [&](int, float value) { sum += weight_of(value); });
        return sum;
    }
};

/* The highest limit that leaves `wanted` mass at or above it. It is found digit by digit, which needs no sorting. */
INLINE unsigned limit_for(const candidates &from, double wanted)
{
    sampling_memory &memory = shared<sampling_memory>();
    unsigned limit = 0;
    ROLLED
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        for (int digit = 0; digit < DIGITS; digit++)
            memory.bins[digit][threadIdx.x] = 0;
        visit_columns(from.x, 0, from.width, THREADS, [&](int, float value) {
            unsigned digit = (order_of(value) ^ limit) >> shift;
            if (digit < DIGITS)
                memory.bins[digit][threadIdx.x] += from.weight_of(value);
        });
        __syncthreads();
        double mass = 0;
        for (int i = threadIdx.x % WARP; i < THREADS; i += WARP)
            mass += memory.bins[DIGITS - 1 - threadIdx.x / WARP][i];
        int chosen = -1;
        visit_warps(memory.warps.sums, team_sum(mass), [&](int warp, double each) {
            if (chosen < 0 && each >= wanted)
                chosen = DIGITS - 1 - warp;
            wanted -= chosen < 0 ? each : 0;
        });
        limit |= (unsigned)MAX(chosen, 0) << shift;
    }
    return MAX(limit, from.limit);
}

/* The column in which the cumulative weight passes a share `uniform` of the whole. Each round, the warps weigh a piece
 * each of the columns that are left. Should rounding leave a little over, the last piece with any weight takes it. */
INLINE int pick(const candidates &from, double uniform, int fallback)
{
    double left = uniform * block_sum(from.mass(0, from.width, THREADS));
    int first = 0, end = from.width;
    ROLLED
    while (end - first > 1) {
        int length = CEIL_DIV(end - first, WARPS), chosen = -1;
        length = length > CHUNK ? ROUND_UP(length, CHUNK) : length;
        int start = MIN(first + (int)threadIdx.x / WARP * length, end);
        double before = 0, passed = 0, mass = team_sum(from.mass(start, MIN(start + length, end), WARP));
        visit_warps(shared<warp_values>().sums, mass, [&](int warp, double each) {
            if (each > 0 && passed <= left) {
                chosen = warp;
                before = passed;
            }
            passed += each;
        });
        if (chosen < 0)
            return fallback;
        left -= before;
        first += chosen * length;
        end = MIN(first + length, end);
    }
    return first;
}

INLINE int draw(const float *x, int width, const struct choice &how)
{
    int best = column_of(best_below(x, width, ~0ULL));
    if (how.temperature < FLT_MIN || how.top_k == 1)
        return best;
    candidates from = {x, width, x[best], 0, 0};
    if (how.top_k > 0 && how.top_k < width)
        from.limit = limit_for(from, how.top_k);
    from.scale = LOG2_E / how.temperature;
    if (how.top_p < 1)
        from.limit = limit_for(from, how.top_p * block_sum(from.mass(0, width, THREADS)));
    return pick(from, how.uniform, best);
}

__global__ void THREADS_IN_BLOCK(THREADS) sample_rows(struct logits logits, const struct choice *choices)
{
    int row = blockIdx.x, width = logits.values.width, first = logits.first_cells[row],
        end = logits.first_cells[row + 1];
    const float *x = tensor_floats(logits.values, row);
    if (first == end)
        return;
    logsumexp whole;
    ROLLED
    for (int shard = 0; shard < logits.shards; shard++) {
        int start = part_start(width, shard, logits.shards);
        whole.add(sum_part(x + start, part_start(width, shard + 1, logits.shards) - start));
    }
    double value = whole.value();
    sort_key ranked = 0;
    ROLLED
    for (int cell = first; cell < end; cell++) {
        enum choice_kind kind = choices[cell].kind;
        if (kind == CHOICE_BEST || kind == CHOICE_NEXT_BEST)
            ranked = best_below(x, width, kind == CHOICE_BEST ? ~0ULL : ranked);
        int token = kind == CHOICE_GIVEN  ? logits.cells[cell].token
                    : kind == CHOICE_DRAW ? draw(x, width, choices[cell])
                                          : column_of(ranked);
        if (threadIdx.x == 0 && kind != CHOICE_GIVEN)
            logits.cells[cell].token = token;
        if (threadIdx.x == 0 && token >= 0)
            logits.cells[cell].logprob = (float)(x[token] - value);
    }
}

static size_t sample_workspace(const struct device *, int)
{
    return 0;
}

static void sample(struct device *device, const struct logits *logits, const struct choice *choices, void *)
{
    launch(device, sample_rows, {(size_t)logits->values.rows, THREADS, sizeof(sampling_memory)},
           tensor_bytes(logits->values), *logits, choices);
}

void cuda_install_logits(struct device *device)
{
    device->logits = {partial_sums, logprobs, differentiate, sample_workspace, sample};
}
