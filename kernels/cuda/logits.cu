/* Operations on rows of logits: logprobs from an online softmax over a vocabulary that may be sharded, the loss
 * gradient, and sampling with temperature, top-k and top-p.
 *
 * A block takes a row, and its threads stride through the columns. Only `logprobs`, which merges the shards' partial
 * sums, has a warp for each row. Top-k and top-p find their thresholds by radix select, so nothing is sorted. */
#include "kernels/cuda/kernel.cuh"

#include <float.h>

constexpr int THREADS = 512, WARPS = THREADS / WARP;
constexpr int RADIX_BITS = 4, RADIX = 1 << RADIX_BITS;
static_assert(RADIX == WARPS, "each warp adds up one digit's bin");

/* Shared scratch for a block-wide reduction, with one value from each warp. */
union warp_values {
    double sums[WARPS];
    sort_key keys[WARPS];
    float maxima[WARPS];
};

struct sampling_shared {
    warp_values warps;
    float histogram[RADIX][THREADS];
};

/* Publishes each warp's value, which all its lanes must hold. Every thread then calls visit(warp, value) for each warp
 * in order. */
template <class Value, class Visit> INLINE void visit_warps(Value *scratch, Value value, Visit visit)
{
    if (threadIdx.x % WARP == 0)
        scratch[threadIdx.x / WARP] = value;
    __syncthreads();
    ROLLED
    for (int warp = 0; warp < WARPS; warp++)
        visit(warp, scratch[warp]);
    __syncthreads();
}

INLINE double block_reduce_sum(double value)
{
    double sum = 0;
    visit_warps(shared<warp_values>().sums, warp_reduce_sum(value), [&](int, double warp_value) { sum += warp_value; });
    return sum;
}

template <class Value> INLINE Value block_reduce_max(Value *scratch, Value value)
{
    visit_warps(scratch, warp_reduce_max(value),
                [&](int, Value warp_value) { value = warp_value > value ? warp_value : value; });
    return value;
}

/* When several threads read a row together, each loads two half vectors at a time, `threads` half vectors apart, which
 * keeps both loads coalesced. Returns the column of element k of the load that starts at column i. */
INLINE int column_at(int i, int k, int threads)
{
    return i + k / HALF_VEC * threads * HALF_VEC + k % HALF_VEC;
}

INLINE void load_logits(float (&values)[VEC], const float *x, int i, int end, int threads)
{
    MAIN_LOOP
    UNROLLED
    for (int k = 0; k < VEC; k += HALF_VEC)
        load_half_vector(values + k, x + column_at(i, k, threads), end - column_at(i, k, threads));
}

/* Calls visit(column, logit) for this thread's share of the columns [first, end), which `threads` threads divide. */
template <class Visit> INLINE void visit_columns(const float *x, int first, int end, int threads, Visit visit)
{
    for (int i = first + (int)threadIdx.x % threads * HALF_VEC; i < end; i += threads * VEC) {
        float values[VEC];
        load_logits(values, x, i, end, threads);
        UNROLLED
        for (int k = 0; k < VEC; k++)
            if (column_at(i, k, threads) < end)
                visit(column_at(i, k, threads), values[k]);
    }
}

INLINE float fast_exp(float x)
{
    return fast_exp2(x * LOG2_E);
}

/* The block computes the maximum of `width` logits and the sum of exp(x - maximum), reading each logit once. */
INLINE float2 max_and_sum_exp(const float *x, int width)
{
    float thread_maximum = -FLT_MAX, thread_sum = 0;
    for (int i = threadIdx.x * HALF_VEC; i < width; i += THREADS * VEC) {
        float values[VEC], maximum = thread_maximum, sum = 0;
        load_logits(values, x, i, width, THREADS);
        UNROLLED
        for (int k = 0; k < VEC; k++) {
            values[k] = column_at(i, k, THREADS) < width ? values[k] : -INFINITY;
            maximum = fmaxf(maximum, values[k]);
        }
        UNROLLED
        for (int k = 0; k < VEC; k++)
            sum += fast_exp(values[k] - maximum);
        thread_sum = fmaf(thread_sum, fast_exp(thread_maximum - maximum), sum);
        thread_maximum = maximum;
    }
    float maximum = block_reduce_max(shared<warp_values>().maxima, thread_maximum);
    return {maximum, (float)block_reduce_sum(thread_sum * fast_exp(thread_maximum - maximum))};
}

/* Accumulates a row's logsumexp from each shard's maximum and sum. */
struct logsumexp {
    double maximum = -INFINITY, sum = 0;

    INLINE void add(float2 shard)
    {
        double new_maximum = fmax(maximum, (double)shard.x);
        sum = sum * exp(maximum - new_maximum) + shard.y * exp(shard.x - new_maximum);
        maximum = new_maximum;
    }

    INLINE double value() const
    {
        return maximum + log(sum);
    }
};

/* Returns the column of a cell's token in this shard, or a negative number if the token belongs to another shard. */
INLINE int column_of_cell(const struct logits &logits, int cell)
{
    int column = logits.cells[cell].token - logits.first_token;
    return column < logits.values.width ? column : -1;
}

/* These two functions index `partial_sums`, whose layout `struct logits` describes. */
INLINE float *shard_max_and_sum(const struct logits &logits, size_t shard, size_t row)
{
    return logits.partial_sums + 2 * (shard * logits.values.rows + row);
}

INLINE float &cell_logit(const struct logits &logits, int cell)
{
    return shard_max_and_sum(logits, logits.shards, 0)[cell - logits.first_cells[0]];
}

/* Writes this shard's entries of `partial_sums`, and zeros in the entries of the other shards. */
__global__ void LAUNCH_BOUNDS(THREADS) softmax_partial_sums_kernel(struct logits logits)
{
    int row = blockIdx.x;
    const float *x = tensor_floats(logits.values, row);
    float2 max_and_sum = max_and_sum_exp(x, logits.values.width);
    for (int shard = threadIdx.x; shard < logits.shards; shard += THREADS) {
        shard_max_and_sum(logits, shard, row)[0] = shard == logits.shard ? max_and_sum.x : 0;
        shard_max_and_sum(logits, shard, row)[1] = shard == logits.shard ? max_and_sum.y : 0;
    }
    for (int cell = logits.first_cells[row] + threadIdx.x; cell < logits.first_cells[row + 1]; cell += THREADS)
        cell_logit(logits, cell) = column_of_cell(logits, cell) >= 0 ? x[column_of_cell(logits, cell)] : 0;
}

static void partial_sums(struct device *device, const struct logits *logits)
{
    launch(device, softmax_partial_sums_kernel, {(size_t)logits->values.rows, THREADS, sizeof(warp_values)},
           tensor_bytes(logits->values), *logits);
}

static void logprobs(struct device *device, const struct logits *host_logits)
{
    const struct logits logits = *host_logits;
    size_t bytes = (logits_partial_sum_count(host_logits) + logits.values.rows + logits.cell_count) * sizeof(float);
    for_each<WARP>(device, logits.values.rows, bytes, [=] __device__(size_t row, int lane) {
        logsumexp merged;
        for (int shard = 0; shard < logits.shards; shard++)
            merged.add({shard_max_and_sum(logits, shard, row)[0], shard_max_and_sum(logits, shard, row)[1]});
        double log_sum = merged.value();
        if (lane == 0)
            logits.logsumexps[row] = (float)log_sum;
        for (int cell = logits.first_cells[row] + lane; cell < logits.first_cells[row + 1]; cell += WARP)
            logits.cells[cell].logprob = (float)(cell_logit(logits, cell) - log_sum);
    });
}

/* Returns whether this thread of the block loads the column, which may be negative. */
INLINE bool is_own_column(int column)
{
    return column >= 0 && column / HALF_VEC % THREADS == (int)threadIdx.x;
}

/* Computes dlogits = -(the sum of the row's loss gradients) * softmax, plus each cell's loss gradient in its token's
 * column. The two terms nearly cancel when the token is likely, so they are added before rounding to bf16. */
__global__ void LAUNCH_BOUNDS(THREADS)
    logits_backward_kernel(struct logits logits, const struct loss_gradient *loss_gradients, struct tensor dlogits)
{
    int row = blockIdx.x, first = logits.first_cells[row], end = logits.first_cells[row + 1], width = dlogits.width;
    float *x = tensor_floats(logits.values, row);
    float gradient_sum = 0, logsumexp = logits.logsumexps[row];
    for (int cell = first; cell < end; cell++)
        gradient_sum += loss_gradient_at(&loss_gradients[cell], logits.cells[cell].logprob);
    for (int i = threadIdx.x * HALF_VEC; i < width; i += THREADS * VEC) {
        float values[VEC];
        load_logits(values, x, i, width, THREADS);
        UNROLLED
        for (int k = 0; k < VEC; k++)
            values[k] = -gradient_sum * fast_exp(values[k] - logsumexp);
        UNROLLED
        for (int k = 0; k < VEC; k += HALF_VEC)
            store_half_vector(bf16_row(dlogits, row) + column_at(i, k, THREADS), width - column_at(i, k, THREADS),
                              values + k);
    }
    /* A row may have millions of cells, and several of them in one column. Their sum is kept in place of the column's
     * logit. The thread that read and wrote a column above also handles that column's cells, so no barrier is needed.
     */
    for (int cell = first; cell < end; cell++)
        if (int column = column_of_cell(logits, cell); is_own_column(column))
            x[column] = -gradient_sum * expf(logits.cells[cell].logprob);
    for (int cell = first; cell < end; cell++) {
        if (int column = column_of_cell(logits, cell); is_own_column(column)) {
            x[column] += loss_gradient_at(&loss_gradients[cell], logits.cells[cell].logprob);
            bf16_row(dlogits, row)[column] = (bf16)pack_bf16(x[column], 0);
        }
    }
}

static void logits_backward(struct device *device, const struct logits *logits,
                            const struct loss_gradient *loss_gradients, struct tensor dlogits)
{
    launch(device, logits_backward_kernel, {(size_t)dlogits.rows, THREADS},
           tensor_bytes(logits->values) + tensor_bytes(dlogits), *logits, loss_gradients, dlogits);
}

/* Returns the row's highest sort key that is below `bound`. The whole block must call this function. */
INLINE sort_key max_key_below(const float *x, int width, sort_key bound)
{
    sort_key best = 0;
    visit_columns(x, 0, width, THREADS, [&](int column, float value) {
        sort_key key = sort_key_of(value, column);
        best = key < bound && key > best ? key : best;
    });
    return block_reduce_max(shared<warp_values>().keys, best);
}

/* Maps a float to an unsigned integer that sorts in the same order. */
INLINE unsigned radix_key(float value)
{
    return (unsigned)(sort_key_of(value, 0) >> 32);
}

/* The logits that sampling may choose from, which are those whose radix key is at least `threshold`. A logit's weight
 * is its unnormalized probability, and mass is a sum of weights. */
struct candidates {
    const float *x;
    int width;
    float maximum, scale; /* scale is log2(e) / temperature, or 0 to give every candidate the weight 1 */
    unsigned threshold;

    INLINE float weight_of(float value) const
    {
        return radix_key(value) < threshold ? 0 : scale == 0 ? 1 : fast_exp2((value - maximum) * scale);
    }

    /* Returns this thread's share of the mass in the columns [first, end). */
    INLINE double mass(int first, int end, int threads) const
    {
        float sum = 0;
        visit_columns(x, first, end, threads, [&](int, float value) { sum += weight_of(value); });
        return sum;
    }
};

/* Returns the highest threshold at or above which the candidates have at least `target_mass`. Each round builds a
 * histogram of the next RADIX_BITS bits of the keys, and fixes those bits of the threshold. */
INLINE unsigned radix_select(const candidates &eligible, double target_mass)
{
    sampling_shared &smem = shared<sampling_shared>();
    unsigned threshold = 0;
    ROLLED
    for (int shift = 32 - RADIX_BITS; shift >= 0; shift -= RADIX_BITS) {
        for (int digit = 0; digit < RADIX; digit++)
            smem.histogram[digit][threadIdx.x] = 0;
        visit_columns(eligible.x, 0, eligible.width, THREADS, [&](int, float value) {
            unsigned digit = (radix_key(value) ^ threshold) >> shift;
            if (digit < RADIX)
                smem.histogram[digit][threadIdx.x] += eligible.weight_of(value);
        });
        __syncthreads();
        double mass = 0;
        for (int i = threadIdx.x % WARP; i < THREADS; i += WARP)
            mass += smem.histogram[RADIX - 1 - threadIdx.x / WARP][i];
        int chosen = -1;
        visit_warps(smem.warps.sums, warp_reduce_sum(mass), [&](int warp, double bin_mass) {
            if (chosen < 0 && bin_mass >= target_mass)
                chosen = RADIX - 1 - warp;
            target_mass -= chosen < 0 ? bin_mass : 0;
        });
        threshold |= (unsigned)MAX(chosen, 0) << shift;
    }
    return MAX(threshold, eligible.threshold);
}

/* Returns the column at which the cumulative weight passes the fraction `uniform` of the total. Each round cuts the
 * remaining columns into one range per warp, and continues in the range that holds that point. If rounding puts the
 * point past the end, the last range with any weight is chosen. If no range has weight, the result is `fallback`. */
INLINE int sample_inverse_cdf(const candidates &eligible, double uniform, int fallback)
{
    double remaining = uniform * block_reduce_sum(eligible.mass(0, eligible.width, THREADS));
    int first = 0, end = eligible.width;
    ROLLED
    while (end - first > 1) {
        int length = CEIL_DIV(end - first, WARPS), chosen = -1;
        length = length > VEC ? ROUND_UP(length, VEC) : length;
        int start = MIN(first + (int)threadIdx.x / WARP * length, end);
        double mass_before = 0, cumulative = 0,
               mass = warp_reduce_sum(eligible.mass(start, MIN(start + length, end), WARP));
        visit_warps(shared<warp_values>().sums, mass, [&](int warp, double range_mass) {
            if (range_mass > 0 && cumulative <= remaining) {
                chosen = warp;
                mass_before = cumulative;
            }
            cumulative += range_mass;
        });
        if (chosen < 0)
            return fallback;
        remaining -= mass_before;
        first += chosen * length;
        end = MIN(first + length, end);
    }
    return first;
}

/* Samples a token. Top-k is a radix select in which every weight is 1, and top-p is another with the real weights. */
INLINE int draw(const float *x, int width, const struct choice &choice)
{
    int best = sort_key_column(max_key_below(x, width, ~0ULL));
    if (choice.temperature < FLT_MIN || choice.top_k == 1)
        return best;
    candidates eligible = {x, width, x[best], 0, 0};
    if (choice.top_k > 0 && choice.top_k < width)
        eligible.threshold = radix_select(eligible, choice.top_k);
    eligible.scale = LOG2_E / choice.temperature;
    if (choice.top_p < 1)
        eligible.threshold = radix_select(eligible, choice.top_p * block_reduce_sum(eligible.mass(0, width, THREADS)));
    return sample_inverse_cdf(eligible, choice.uniform, best);
}

/* Chooses the token of each of the row's cells, and sets its logprob. The logsumexp is computed shard by shard, so that
 * it has the same bits as in training. */
__global__ void LAUNCH_BOUNDS(THREADS) sample_kernel(struct logits logits, const struct choice *choices)
{
    int row = blockIdx.x, width = logits.values.width, first = logits.first_cells[row],
        end = logits.first_cells[row + 1];
    const float *x = tensor_floats(logits.values, row);
    if (first == end)
        return;
    logsumexp merged;
    ROLLED
    for (int shard = 0; shard < logits.shards; shard++) {
        int start = shard_start(width, shard, logits.shards);
        merged.add(max_and_sum_exp(x + start, shard_start(width, shard + 1, logits.shards) - start));
    }
    double log_sum = merged.value();
    sort_key last_key = 0;
    ROLLED
    for (int cell = first; cell < end; cell++) {
        enum choice_kind kind = choices[cell].kind;
        if (kind == CHOICE_BEST || kind == CHOICE_NEXT_BEST)
            last_key = max_key_below(x, width, kind == CHOICE_BEST ? ~0ULL : last_key);
        int token = kind == CHOICE_GIVEN  ? logits.cells[cell].token
                    : kind == CHOICE_DRAW ? draw(x, width, choices[cell])
                                          : sort_key_column(last_key);
        if (threadIdx.x == 0 && kind != CHOICE_GIVEN)
            logits.cells[cell].token = token;
        if (threadIdx.x == 0 && token >= 0)
            logits.cells[cell].logprob = (float)(x[token] - log_sum);
    }
}

static void sample(struct device *device, const struct logits *logits, const struct choice *choices, void *)
{
    launch(device, sample_kernel, {(size_t)logits->values.rows, THREADS, sizeof(sampling_shared)},
           tensor_bytes(logits->values), *logits, choices);
}

void cuda_install_logits(struct device *device)
{
    device->logits = {partial_sums, logprobs, logits_backward, device->logits.sample_workspace, sample};
}
