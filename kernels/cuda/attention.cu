/* Attention's forward pass, and the pages of the KV cache.
 *
 * One kernel serves training, prefill and decoding. Keys come in tiles that are aligned to absolute position, in order,
 * rounded to bf16 whether they lie in the batch or in pages. A tile that is hidden from a query multiplies its sums by
 * 1 and adds 0. So its bits do not depend on its neighbours. */
#include "kernels/cuda/attention.cuh"

static_assert(sizeof(site) <= ENTRY_SIZE / 2);

/* The cache is [page][layer][keys or values][head][KV_PAGE][size]. */
static size_t kv_page_size(const struct kv_cache *cache)
{
    return 2 * (size_t)cache->layers * cache->heads * KV_PAGE * cache->head_size * sizeof(bf16);
}

static void kv_copy_page(struct device *device, const struct kv_cache *cache, int to, int from)
{
    size_t size = kv_page_size(cache);
    device->copy(device, (char *)cache->data + to * size, (char *)cache->data + from * size, size);
}

static size_t attention_workspace(struct device *, const struct head_shape *heads, int rows, int, bool backward)
{
    return backward ? (size_t)rows * heads->queries * sizeof(float) : 0;
}

scene scene_make(struct device *device, const struct attention *op)
{
    scene s = {.op = *op, .scale = 1 / sqrtf((float)op->heads.size)};
    site *sites = (site *)cuda_of(device)->notes;
    int *pages = (int *)(sites + op->segment_count), page_count = 0;
    int queries = op->heads.size <= 128 ? tiling<128>::QUERIES : tiling<LARGEST_HEAD>::QUERIES;
    for (int i = 0; i < op->segment_count; i++) {
        const struct segment &segment = op->segments[i];
        sites[i] = {segment.first_row,
                    segment.rows,
                    segment.position,
                    segment.parent,
                    segment.pages ? page_count : -1,
                    s.tiles,
                    s.key_tiles,
                    i};
        s.tiles += (int)CEIL_DIV((int64_t)segment.rows * op->heads.group, queries);
        s.key_tiles += CEIL_DIV(segment.rows, KEYS);
        for (int page = 0; segment.pages && page < CEIL_DIV(segment.position + segment.rows, KV_PAGE); page++)
            pages[page_count++] = segment.pages[page];
    }
    for (int i = op->segment_count - 1; i >= 0; i--)
        if (sites[i].parent >= 0)
            sites[sites[i].parent].last_descendant =
                MAX(sites[sites[i].parent].last_descendant, sites[i].last_descendant);
    s.sites = (const site *)cuda_describe(device, sites, (char *)(pages + page_count) - (char *)sites);
    s.pages = (const int *)(s.sites + op->segment_count);
    if (op->cache) {
        s.page_stride = kv_page_size(op->cache) / sizeof(bf16);
        s.cache = (bf16 *)op->cache->data + s.page_stride / op->cache->layers * op->layer;
    }
    return s;
}

static void store_in_pages(struct device *device, const scene &s)
{
    for_each<WARP>(device, (size_t)s.op.rows * s.op.heads.keys, [=] __device__(size_t item, int lane) {
        int row = (int)(item / s.op.heads.keys), head = (int)(item % s.op.heads.keys), size = s.op.heads.size;
        const site segment = s.sites[find_site(s, &site::first_row, row)];
        int position = segment.position + row - segment.first_row;
        for (int k = lane; segment.first_page >= 0 && k < size; k += WARP) {
            in_cache(s, segment, position, head, false)[k] = bf16(s.op.k[item * size + k]);
            in_cache(s, segment, position, head, true)[k] = bf16(s.op.v[item * size + k]);
        }
    });
}

template <int SIZE> struct forward_tiles {
    static constexpr int QUERIES = tiling<SIZE>::QUERIES, PITCH = tiling<SIZE>::PITCH;
    bf16 q[QUERIES][PITCH], k[KEYS][PITCH], v[KEYS][PITCH], weights[QUERIES][WEIGHT_PITCH];
    float scores[QUERIES][SCORE_PITCH];
    float factors[QUERIES][FRAGMENT]; /* each row's, all across it: as a fragment, they lie where that row's sums do */
    float totals[QUERIES];
};

/* One more tile of keys for a query's softmax. Its earlier weights, and what they have mixed, shrink by a factor. */
template <int SIZE>
INLINE void weigh(forward_tiles<SIZE> &tiles, float scale, int visible, float &maximum, float &total)
{
    int row = threadIdx.x / ROW_TEAM, member = threadIdx.x % ROW_TEAM;
    float scores[KEYS / ROW_TEAM], highest = maximum, sum = 0;
    UNROLLED
    for (int i = 0; i < KEYS / ROW_TEAM; i++) {
        scores[i] = member + i * ROW_TEAM < visible ? scale * tiles.scores[row][member + i * ROW_TEAM] : -INFINITY;
        highest = fmaxf(highest, scores[i]);
    }
    highest = team_max<ROW_TEAM>(highest);
    UNROLLED
    for (int i = 0; i < KEYS / ROW_TEAM; i++) {
        float weight = expf(scores[i] - highest);
        tiles.weights[row][member + i * ROW_TEAM] = bf16(weight);
        sum += weight;
    }
    float factor = highest == maximum ? 1 : expf(maximum - highest);
    for (int i = member; i < FRAGMENT; i += ROW_TEAM)
        tiles.factors[row][i] = factor;
    total = fmaf(total, factor, team_sum<ROW_TEAM>(sum));
    maximum = highest;
    if (member == 0)
        tiles.totals[row] = total;
}

/* The grid is [tile][key head], with the late tiles first, since they cost the most. */
template <int SIZE> __global__ void THREADS_IN_BLOCK(tiling<SIZE>::THREADS) attend(scene s)
{
    forward_tiles<SIZE> &tiles = shared<forward_tiles<SIZE>>();
    int tile = s.tiles - 1 - blockIdx.x / s.op.heads.keys, head = blockIdx.x % s.op.heads.keys;
    const site segment = s.sites[find_site(s, &site::first_tile, tile)];
    int first_place = (tile - segment.first_tile) * tiles.QUERIES,
        end = horizon_of(s, segment, first_place, tiles.QUERIES);
    query own = query_at(s, segment, head, first_place + threadIdx.x / ROW_TEAM);
    float maximum = -INFINITY, total = 0;
    sum_fragment sums[tiling<SIZE>::HALF], factors;
    clear(sums);
    load_queries<SIZE>(tiles.q, s, s.op.q, segment, head, first_place);
    for (int first = 0; first < end; first += KEYS) {
        load_keys<SIZE>(tiles.k, tiles.v, s, segment, head, first, end);
        __syncthreads();
        meet<SIZE>(tiles.q, tiles.k, tiles.scores);
        __syncthreads();
        weigh(tiles, s.scale, own.position + 1 - first, maximum, total);
        __syncthreads();
        wmma::load_matrix_sync(factors, tiles.factors[warp_top()], FRAGMENT, wmma::mem_row_major);
        UNROLLED
        for (int i = 0; i < tiling<SIZE>::HALF * factors.num_elements; i++)
            sums[i / factors.num_elements].x[i % factors.num_elements] *= factors.x[i % factors.num_elements];
        mix<SIZE>(sums, tiles.weights, tiles.v);
        __syncthreads();
    }
    if (own.exists && threadIdx.x % ROW_TEAM == 0)
        s.op.log_sums[own.index] = maximum + logf(total);
    int row = warp_top() + threadIdx.x % WARP / 2, size = s.op.heads.size;
    query written = query_at(s, segment, head, first_place + row);
    write_out(sums, tiles.scores, written.exists ? s.op.out + written.index * size : NULL, warp_side() * SIZE / 2, size,
              1 / tiles.totals[row]);
}

template <int SIZE> static void run_forward(struct device *device, const scene &s)
{
    launch(device, attend<SIZE>, (size_t)s.tiles * s.op.heads.keys, tiling<SIZE>::THREADS, sizeof(forward_tiles<SIZE>),
           s);
}

static void attention_forward(struct device *device, const struct attention *op)
{
    scene s = scene_make(device, op);
    if (op->cache)
        store_in_pages(device, s);
    WITH_SIZE(op->heads.size, run_forward, device, s);
}

void cuda_install_attention(struct device *device)
{
    device->kv_page_size = kv_page_size;
    device->kv_copy_page = kv_copy_page;
    device->attention_workspace = attention_workspace;
    device->attention = attention_forward;
    device->attention_backward = attention_backward;
}
