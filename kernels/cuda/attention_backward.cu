/* Attention's backward pass. Probabilities are recomputed tile by tile from the saved log-sums, twice: once by blocks
 * that own some queries, and once by blocks that own some keys. So no two blocks add to one gradient. */
#include "kernels/cuda/attention.cuh"

struct gradients {
    const float *out;
    const float *expected; /* [rows][heads]: dout . out, the mean of the probabilities' gradients */
    float *q, *k, *v;
};

template <int SIZE> struct backward_tiles {
    static constexpr int QUERIES = tiling<SIZE>::QUERIES, PITCH = tiling<SIZE>::PITCH;
    bf16 q[QUERIES][PITCH], dout[QUERIES][PITCH], k[KEYS][PITCH], v[KEYS][PITCH];
    bf16 weights[QUERIES][WEIGHT_PITCH], dscores[QUERIES][WEIGHT_PITCH];
    float scores[QUERIES][SCORE_PITCH], dweights[QUERIES][SCORE_PITCH];
};

/* From tiles that have just been loaded, to the weights and the scores' gradients. `own` is the thread's query, and
 * the keys are those at [first, end). */
template <int SIZE>
INLINE void differentiate(backward_tiles<SIZE> &tiles, const scene &s, const gradients &d, const query &own, int first,
                          int end)
{
    __syncthreads();
    meet<SIZE>(tiles.q, tiles.k, tiles.scores);
    meet<SIZE>(tiles.dout, tiles.v, tiles.dweights);
    __syncthreads();
    int row = threadIdx.x / ROW_TEAM, visible = own.exists ? MIN(own.position + 1, end) - first : 0;
    float log_sum = own.exists ? s.op.log_sums[own.index] : 0, expected = own.exists ? d.expected[own.index] : 0;
    for (int i = threadIdx.x % ROW_TEAM; i < KEYS; i += ROW_TEAM) {
        float weight = i < visible ? expf(s.scale * tiles.scores[row][i] - log_sum) : 0;
        tiles.weights[row][i] = bf16(weight);
        tiles.dscores[row][i] = bf16(weight * (tiles.dweights[row][i] - expected));
    }
    __syncthreads();
}

template <int SIZE> __global__ void THREADS_IN_BLOCK(tiling<SIZE>::THREADS) query_gradients(scene s, gradients d)
{
    backward_tiles<SIZE> &tiles = shared<backward_tiles<SIZE>>();
    int tile = s.tiles - 1 - blockIdx.x / s.op.heads.keys, head = blockIdx.x % s.op.heads.keys, size = s.op.heads.size;
    const site segment = s.sites[find_site(s, &site::first_tile, tile)];
    int first_place = (tile - segment.first_tile) * tiles.QUERIES,
        end = horizon_of(s, segment, first_place, tiles.QUERIES);
    sum_fragment sums[tiling<SIZE>::HALF];
    clear(sums);
    load_queries<SIZE>(tiles.q, s, s.op.q, segment, head, first_place);
    load_queries<SIZE>(tiles.dout, s, d.out, segment, head, first_place);
    for (int first = 0; first < end; first += KEYS) {
        load_keys<SIZE>(tiles.k, tiles.v, s, segment, head, first, end);
        differentiate(tiles, s, d, query_at(s, segment, head, first_place + threadIdx.x / ROW_TEAM), first, end);
        mix<SIZE>(sums, tiles.dscores, tiles.k);
        __syncthreads();
    }
    query written = query_at(s, segment, head, first_place + warp_top() + threadIdx.x % WARP / 2);
    write_out(sums, tiles.scores, written.exists ? d.q + written.index * size : NULL, warp_side() * SIZE / 2, size,
              s.scale);
}

/* One past the last position of segment `owner` that segment `viewer` sees, or 0 if it does not descend from it. */
INLINE int reach_of(const scene &s, int owner, int viewer)
{
    int reach = s.sites[viewer].position + s.sites[viewer].rows;
    for (; viewer > owner; viewer = s.sites[viewer].parent)
        reach = s.sites[viewer].position;
    return viewer == owner ? reach : 0;
}

/* A warp has half of the keys, for either dk or dv, and with eight warps only half of the head. */
template <int SIZE> __global__ void THREADS_IN_BLOCK(tiling<SIZE>::THREADS) key_gradients(scene s, gradients d)
{
    constexpr int QUERIES = tiling<SIZE>::QUERIES, COUNT = SIZE / FRAGMENT / (tiling<SIZE>::THREADS / WARP / 4);
    backward_tiles<SIZE> &tiles = shared<backward_tiles<SIZE>>();
    int tile = blockIdx.x / s.op.heads.keys, head = blockIdx.x % s.op.heads.keys,
        owner = find_site(s, &site::first_key_tile, tile);
    const site segment = s.sites[owner];
    int first = segment.position + (tile - segment.first_key_tile) * KEYS, end = segment.position + segment.rows;
    int warp = threadIdx.x / WARP, top = warp % 2 * FRAGMENT, left = warp / 4 * COUNT * FRAGMENT;
    bool of_values = warp / 2 % 2;
    sum_fragment sums[COUNT];
    clear(sums);
    load_keys<SIZE>(tiles.k, tiles.v, s, segment, head, first, end);
    for (int index = owner; index <= segment.last_descendant; index++) {
        const site viewer = s.sites[index];
        int reach = reach_of(s, owner, index), group = s.op.heads.group;
        for (int place = MAX(first - viewer.position, 0) * group; reach > first && place < viewer.rows * group;
             place += QUERIES) {
            load_queries<SIZE>(tiles.q, s, s.op.q, viewer, head, place);
            load_queries<SIZE>(tiles.dout, s, d.out, viewer, head, place);
            differentiate(tiles, s, d, query_at(s, viewer, head, place + threadIdx.x / ROW_TEAM), first, reach);
            ROLLED
            for (int k = 0; k < QUERIES; k += FRAGMENT) {
                left_fragment<wmma::col_major> a;
                wmma::load_matrix_sync(a, &(of_values ? tiles.weights : tiles.dscores)[k][top], WEIGHT_PITCH);
                add_rows<SIZE>(sums, a, (of_values ? tiles.dout : tiles.q) + k, left);
            }
            __syncthreads();
        }
    }
    int position = first + top + threadIdx.x % WARP / 2, size = s.op.heads.size;
    size_t key = ((size_t)(segment.first_row + position - segment.position) * s.op.heads.keys + head) * size;
    write_out(sums, tiles.scores, position < end ? (of_values ? d.v : d.k) + key : NULL, left, size,
              of_values ? 1 : s.scale);
}

template <int SIZE> static void run_backward(struct device *device, const scene &s, const gradients &d)
{
    size_t heads = s.op.heads.keys;
    launch(device, query_gradients<SIZE>, s.tiles * heads, tiling<SIZE>::THREADS, sizeof(backward_tiles<SIZE>), s, d);
    launch(device, key_gradients<SIZE>, s.key_tiles * heads, tiling<SIZE>::THREADS, sizeof(backward_tiles<SIZE>), s, d);
}

void attention_backward(struct device *device, const struct attention *op, const float *dout, float *dq, float *dk,
                        float *dv)
{
    float *expected = (float *)op->workspace;
    const float *out = op->out;
    int size = op->heads.size;
    for_each<WARP>(device, (size_t)op->rows * op->heads.queries, [=] __device__(size_t item, int lane) {
        float sum = warp_dot(dout + item * size, out + item * size, size, lane);
        if (lane == 0)
            expected[item] = sum;
    });
    WITH_SIZE(size, run_backward, device, scene_make(device, op), gradients{dout, expected, dq, dk, dv});
}
