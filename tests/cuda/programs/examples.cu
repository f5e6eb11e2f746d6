/* Tests of the stand-in itself: kernels whose counts are known, and mistakes that it must refuse. Given the name of a
 * mistake, the program makes that mistake. Without an argument, it runs the kernels. */
#include "kernels/cuda/kernel.cuh"

#include <stdio.h>

constexpr int ITERATIONS = 3;

struct tile {
    alignas(16) char bytes[8192];
};

struct triple {
    int a, b, c;
};

/* Lane i writes an element at byte i * STRIDE of shared memory, and reads it back. */
template <class Element, int STRIDE> __global__ void shared_access(Element *out)
{
    Element *own = (Element *)(shared<tile>().bytes + threadIdx.x * STRIDE), value = out[threadIdx.x];
    for (int iteration = 0; iteration < ITERATIONS; iteration++) {
        MAIN_LOOP
        *own = value;
        __syncwarp();
        value = *own;
        __syncwarp();
    }
    out[threadIdx.x] = value;
}

/* Fills 32 rows that are PITCH bytes apart, and loads them as four matrices. */
template <int PITCH> __global__ void matrix_rows(const uint4 *in)
{
    MAIN_LOOP
    unsigned fragment[4];
    cp_async(shared<tile>().bytes + threadIdx.x * PITCH, in + threadIdx.x, 16);
    cp_async_commit();
    cp_async_wait<0>();
    ldmatrix(fragment, shared<tile>().bytes + threadIdx.x * PITCH);
}

template <int STRIDE, int FIRST> __global__ void global_load(const float *in, float *out)
{
    float sum = 0;
    for (int iteration = 0; iteration < ITERATIONS; iteration++) {
        MAIN_LOOP
        sum += in[FIRST + iteration * 1024 + threadIdx.x * STRIDE];
    }
    out[threadIdx.x] = sum;
}

/* Uses only two members of a float4, which must still count as one load. Half of the lanes skip each iteration. */
__global__ void vector_load(const float4 *in, float *out, int iterations)
{
    float sum = 0;
    for (int iteration = 0; iteration < iterations; iteration++) {
        MAIN_LOOP
        if ((int)threadIdx.x / 16 == iteration % 2) {
            float4 loaded = in[iteration * 33 * 2 + threadIdx.x];
            sum += loaded.x * loaded.w;
        }
    }
    out[threadIdx.x] = sum;
}

__global__ void outside_main_loop(const triple *in, triple *out)
{
    out[threadIdx.x] = in[threadIdx.x * 8];
}

__global__ void early_exits(int *out)
{
    if (threadIdx.x >= WARP)
        return;
    __syncthreads();
    int lane = (int)threadIdx.x;
    out[lane] = __shfl_up_sync(ALL_LANES, lane, 1, 8) + 100 * __shfl_down_sync(ALL_LANES, lane, 2, 8) +
                10000 * __shfl_sync(ALL_LANES, lane, 3, 16);
}

/* Reads two groups of copies while the newer one is still in flight. */
__global__ void late_copies(const uint4 *in, uint4 *out)
{
    uint4 *own = (uint4 *)shared<tile>().bytes + 2 * threadIdx.x;
    own[0] = own[1] = {};
    for (int i = 0; i < 2; i++) {
        cp_async(own + i, in, 4);
        cp_async_commit();
    }
    cp_async_wait<1>();
    if (threadIdx.x == 0)
        out[0] = own[0], out[1] = own[1];
}

__global__ void split_warp()
{
    if (threadIdx.x < 16)
        __syncthreads();
    else
        __syncwarp();
}

__global__ void copy_vector(int to, const char *from)
{
    cp_async(shared<tile>().bytes + to, from, 16);
}

static struct cuda cuda;
static struct device gpu = {.state = &cuda};
static char *memory;
constexpr size_t MEMORY = 16384;
constexpr launch_config ONE_WARP = {1, WARP, sizeof(tile)};

void cuda_check(const struct cuda *, cudaError_t status, const char *call)
{
    if (status != cudaSuccess)
        stand_in::refuse(call);
}

static void print_words(const char *title, const void *from, int count)
{
    int words[WARP];
    CHECK(&cuda, cudaMemcpyAsync(words, from, count * sizeof *words, cudaMemcpyDeviceToHost, cuda.stream));
    CHECK(&cuda, cudaStreamSynchronize(cuda.stream));
    printf("%s:", title);
    for (int i = 0; i < count; i++)
        printf(" %d", words[i]);
    printf("\n");
}

template <class Element, int... STRIDES> static void access_shared()
{
    (launch(&gpu, shared_access<Element, STRIDES>, ONE_WARP, 2 * WARP * sizeof(Element), (Element *)memory), ...);
}

/* A graph must run only when it is launched, once per launch, and with the arguments that it was captured with. */
static void run_graph(int *counter)
{
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    int step = 5;
    CHECK(&cuda, cudaMemsetAsync(counter, 0, sizeof *counter, cuda.stream));
    CHECK(&cuda, cudaStreamBeginCapture(cuda.stream, cudaStreamCaptureModeThreadLocal));
    for_each(&gpu, 1, 2 * sizeof *counter, [=](size_t) { *counter += step; });
    CHECK(&cuda, cudaStreamEndCapture(cuda.stream, &graph));
    CHECK(&cuda, cudaGraphInstantiateWithFlags(&executable, graph, 0));
    CHECK(&cuda, cudaGraphDestroy(graph));
    for (step = 0; step < 2; step++)
        CHECK(&cuda, cudaGraphLaunch(executable, cuda.stream));
    CHECK(&cuda, cudaGraphExecDestroy(executable));
    print_words("graph", counter, 1);
}

static void run_kernels()
{
    char *out = memory + MEMORY - 1024;
    access_shared<bf16, 2, 128>();
    access_shared<float, 0, 4, 8, 128, 132>();
    access_shared<float2, 8, 16>();
    access_shared<uint4, 16, 32, 144>();
    launch(&gpu, matrix_rows<128>, ONE_WARP, 512, (uint4 *)memory);
    launch(&gpu, matrix_rows<144>, ONE_WARP, 512, (uint4 *)memory);
    for (auto kernel : {global_load<0, 0>, global_load<1, 0>, global_load<1, 1>, global_load<2, 0>, global_load<8, 0>})
        launch(&gpu, kernel, ONE_WARP, 512, (float *)memory, (float *)out);
    launch(&gpu, vector_load, ONE_WARP, 896, (float4 *)memory, (float *)out, ITERATIONS);
    launch(&gpu, outside_main_loop, ONE_WARP, 768, (triple *)memory, (triple *)out);
    launch(&gpu, early_exits, {1, 2 * WARP}, 128, (int *)out);
    print_words("shuffles", out, WARP);
    CHECK(&cuda, cudaMemsetAsync(memory, 1, 16, cuda.stream));
    launch(&gpu, late_copies, ONE_WARP, 36, (uint4 *)memory, (uint4 *)out);
    print_words("copies", out, 8);
    run_graph((int *)out);
}

static const struct {
    const char *name;
    bool in_capture;
    void (*make)();
} mistakes[] = {
    {"split-warp", false, [] { launch(&gpu, split_warp, ONE_WARP, 0); }},
    {"misaligned-vector", false,
     [] { launch(&gpu, vector_load, ONE_WARP, 0, (float4 *)(memory + 8), (float *)memory, 1); }},
    {"misaligned-source", false, [] { launch(&gpu, copy_vector, ONE_WARP, 0, 0, memory + 8); }},
    {"misaligned-destination", false, [] { launch(&gpu, copy_vector, ONE_WARP, 0, 8, memory); }},
    {"past-global-memory", false, [] { launch(&gpu, copy_vector, ONE_WARP, 0, 0, memory + MEMORY); }},
    {"past-shared-memory", false, [] { launch(&gpu, copy_vector, ONE_WARP, 0, (int)sizeof(tile), memory); }},
    {"captured-allocation", true, [] { cudaMalloc((void **)&memory, 1); }},
    {"captured-wait", true, [] { cudaStreamSynchronize(cuda.stream); }},
    {"captured-upload", true, [] { cudaMemcpyAsync(memory, "", 1, cudaMemcpyHostToDevice, cuda.stream); }},
};

int main(int argc, char **argv)
{
    gpu.threads = 1;
    CHECK(&cuda, cudaSetDevice(0));
    CHECK(&cuda, cudaStreamCreateWithFlags(&cuda.stream, cudaStreamNonBlocking));
    CHECK(&cuda, cudaMalloc((void **)&memory, MEMORY));
    if (argc == 1)
        run_kernels();
    for (const auto &mistake : mistakes) {
        if (argc == 1 || strcmp(argv[1], mistake.name) != 0)
            continue;
        if (mistake.in_capture)
            CHECK(&cuda, cudaStreamBeginCapture(cuda.stream, cudaStreamCaptureModeThreadLocal));
        mistake.make();
    }
    CHECK(&cuda, cudaStreamDestroy(cuda.stream));
}
