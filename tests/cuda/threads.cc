/* Blocks, warps and their barriers. Each thread is a fiber. */
#include "kernels/dtype.h"

#include <algorithm>
#include <cstdio>
#include <cuda_runtime.h>
#include <sanitizer/asan_interface.h>

#define UNCHECKED __attribute__((no_sanitize("address", "undefined")))

constexpr size_t MOST_THREADS = 1024, STACK_SIZE = 64 << 10, SHARED_SIZE = 99 << 10;

stand_in_index threadIdx, blockIdx, gridDim;
alignas(128) char shared_memory[SHARED_SIZE];

/* Saves the registers that a call preserves on this stack, and takes them from the other. */
extern "C" void switch_stack(void **from, void *to);
asm(".text\n.type switch_stack, @function\nswitch_stack:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");

namespace
{

struct gathering {
    unsigned expected, count, waiting[MOST_THREADS];
    int line;
};

struct warp {
    gathering barrier;
    unsigned long long values[2][32]; /* a lane may be one exchange ahead of another */
};

struct {
    void *stack;
    unsigned exchanges;
} fibers[MOST_THREADS];

alignas(16) char stacks[MOST_THREADS][STACK_SIZE];
unsigned runnable[MOST_THREADS], runnable_count, unfinished;
gathering block;
warp warps[MOST_THREADS / 32];
const std::function<void()> *body;
void *scheduler;
const void *scheduler_bottom;
size_t scheduler_size;
uint64_t seed = 1;

UNCHECKED void yield()
{
    void *fake_stack;
    __sanitizer_start_switch_fiber(&fake_stack, scheduler_bottom, scheduler_size);
    switch_stack(&fibers[threadIdx.x].stack, scheduler);
    __sanitizer_finish_switch_fiber(fake_stack, &scheduler_bottom, &scheduler_size);
}

UNCHECKED void release_if_complete(gathering &barrier)
{
    for (bool complete = barrier.count == barrier.expected; complete && barrier.count > 0;)
        runnable[runnable_count++] = barrier.waiting[--barrier.count];
}

UNCHECKED void wait_at(gathering &barrier, int line)
{
    if (barrier.count > 0 && barrier.line != line)
        stand_in::refuse("threads wait at different barriers");
    barrier.line = line;
    barrier.waiting[barrier.count++] = threadIdx.x;
    release_if_complete(barrier);
    yield();
}

UNCHECKED void live()
{
    __sanitizer_finish_switch_fiber(nullptr, &scheduler_bottom, &scheduler_size);
    for (;; yield()) {
        (*body)();
        unfinished--;
    }
}

UNCHECKED void resume(unsigned thread)
{
    if (!fibers[thread].stack) {
        void **top = (void **)(stacks[thread] + STACK_SIZE);
        top[-2] = (void *)live;
        fibers[thread].stack = top - 8;
    }
    void *fake_stack;
    threadIdx.x = thread;
    __sanitizer_start_switch_fiber(&fake_stack, stacks[thread], STACK_SIZE);
    switch_stack(&scheduler, fibers[thread].stack);
    __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

UNCHECKED unsigned random_below(unsigned count)
{
    seed = seed * 6364136223846793005 + 1442695040888963407;
    return (unsigned)((seed >> 32) * count >> 32);
}

/* In half of the blocks, whichever threads were let go last go first, so that one warp gets far ahead. */
UNCHECKED void run_block(unsigned threads)
{
    unsigned choice = random_below(2) ? 32 : threads, shift = 32 * random_below(threads / 32);
    block.expected = unfinished = threads;
    for (runnable_count = 0; runnable_count < threads; runnable_count++) {
        runnable[runnable_count] = (runnable_count + shift) % threads;
        fibers[runnable_count].exchanges = 0;
        warps[runnable_count / 32].barrier.expected = 32;
    }
    while (runnable_count > 0) {
        unsigned index = runnable_count - 1 - random_below(std::min(runnable_count, choice)), thread = runnable[index];
        runnable[index] = runnable[--runnable_count];
        resume(thread);
    }
    if (unfinished > 0)
        stand_in::refuse("some threads wait at a barrier that others never reach");
}

bool skips_barrier(const char *file, int line)
{
    static const bool skips_any = getenv("STAND_IN_SKIP");
    char name[256];
    return skips_any && snprintf(name, sizeof name, "%s:%d", basename(file), line) > 0 && stand_in::skips(name);
}

} // namespace

void stand_in::run_grid(unsigned blocks, unsigned threads, size_t shared_size, const std::function<void()> &thread)
{
    body = &thread;
    gridDim.x = blocks;
    ASAN_POISON_MEMORY_REGION(shared_memory, SHARED_SIZE);
    ASAN_UNPOISON_MEMORY_REGION(shared_memory, shared_size);
    for (unsigned i = 0, first = random_below(blocks); i < blocks; i++) {
        blockIdx.x = (first + blocks - i) % blocks;
        memset(shared_memory, 0xff, shared_size);
        run_block(threads);
    }
}

void stand_in::block_barrier(const char *file, int line)
{
    if (!skips_barrier(file, line))
        wait_at(block, line);
}

void stand_in::warp_barrier(const char *file, int line)
{
    if (!skips_barrier(file, line))
        wait_at(warps[threadIdx.x / 32].barrier, line);
}

UNCHECKED const unsigned long long *stand_in::warp_exchange(unsigned mask, unsigned long long value)
{
    if (mask != 0xffffffff)
        refuse("only whole warps are supported");
    warp &own = warps[threadIdx.x / 32];
    unsigned long long *values = own.values[fibers[threadIdx.x].exchanges++ % 2];
    values[threadIdx.x % 32] = value;
    wait_at(own.barrier, 0);
    return values;
}

UNCHECKED void stand_in::check_matrix(const void *matrix, size_t pitch_bytes)
{
    if ((uintptr_t)matrix % 32 != 0 || pitch_bytes % 16 != 0)
        refuse("a fragment's matrix must be aligned to 32 bytes, and its rows to 16");
}

UNCHECKED void stand_in::load_lines(float *to, const void *matrix, unsigned pitch, int first, int lines,
                                    bool along_memory)
{
    const uint16_t *items = (const uint16_t *)matrix;
    check_matrix(matrix, pitch * sizeof *items);
    if (__asan_address_is_poisoned(items) || __asan_address_is_poisoned(items + 15 * pitch + 15))
        refuse("a fragment is loaded from outside its memory");
    for (int line = first; line < first + lines; line++)
        for (int k = 0; k < 16; k++)
            *to++ =
                __builtin_bit_cast(float, (uint32_t)items[along_memory ? line * pitch + k : k * pitch + line] << 16);
}

UNCHECKED void stand_in::multiply_lines(float *out, const float *rows, const float *columns, const float *sums)
{
    for (int i = 0; i < 8; i++) {
        float sum = sums[i];
        for (int k = 0; k < 16; k++)
            sum += rows[i % 2 * 16 + k] * columns[i / 2 * 16 + k];
        out[i] = sum;
    }
}
