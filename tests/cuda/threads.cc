/* The stand-in's scheduler of blocks, warps and barriers. Each CUDA thread is a fiber.
 *
 * A warp runs in rounds. In a round each lane runs, in a shuffled order, until it has to wait or exits. A warp runs up
 * to its next block barrier before another warp starts, which is as far ahead as a GPU could let it get. */
#include "tests/cuda/threads.h"

#include <cstdlib>
#include <cstring>
#include <sanitizer/asan_interface.h>

using namespace stand_in;

constexpr size_t MAX_SHARED = 99 << 10;
constexpr size_t STACK_SIZE = (128 << 10) + 7 * 64; /* not a power of two, or all stacks would share cache sets */

stand_in_index threadIdx, blockIdx, blockDim, gridDim;
alignas(128) char shared_memory[MAX_SHARED];
char *const stand_in::shared_start = shared_memory;
size_t stand_in::shared_size;

/* Switches fibers: saves the callee-saved registers on this stack, restores them from the other stack, and returns
 * *result there. The function returns by a jump, which the processor predicts far better than a return to another
 * caller. AddressSanitizer is not told of the switch: that would cost more than the switch itself, and matters only
 * where frames are left without returning. */
extern "C" words switch_stack(void **from, void *const *to, const words *result);
asm(".text\n.type switch_stack, @function\nswitch_stack:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov (%rsi), %rsp; movaps (%rdx), %xmm0\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; pop %rcx; jmp *%rcx\n");

namespace
{

/* A warp's scheduling state. `present`, `ready` and `arrived` have a bit for each lane. */
struct warp {
    unsigned present, ready;
    unsigned cursor, shuffle_mask; /* lane cursor ^ shuffle_mask is the next to be tried */
    unsigned arrived;              /* the lanes that wait to run `instruction` */
    warp_instruction *instruction;
    int line;
    operands lanes[LANES];
    words results[LANES];
};

alignas(64) char stacks[MAX_THREADS][STACK_SIZE];
void *fibers[MAX_THREADS], *scheduler;
warp warps[MAX_THREADS / LANES];
int block_line; /* the source line of the barrier at which threads wait, or 0 */
const std::function<void()> *body;
uint64_t seed = 1;

NO_SANITIZE unsigned random_below(unsigned count)
{
    seed = seed * 6364136223846793005 + 1442695040888963407;
    return (unsigned)((seed >> 32) * count >> 32);
}

NO_SANITIZE void start_round(warp &state)
{
    state.ready = state.present;
    state.arrived = 0;
    state.cursor = 0;
    state.shuffle_mask = random_below(LANES);
}

NO_SANITIZE inline words switch_to_ready_lane(warp &state, unsigned first_thread, void **from)
{
    while (!(state.ready >> (state.cursor ^ state.shuffle_mask) & 1))
        state.cursor++;
    unsigned lane = state.cursor ^ state.shuffle_mask;
    state.cursor++;
    state.ready &= ~(1U << lane);
    threadIdx.x = first_thread + lane;
    return switch_stack(from, &fibers[first_thread + lane], &state.results[lane]);
}

NO_SANITIZE __attribute__((noinline)) words end_round(warp &state, unsigned thread)
{
    if (counting)
        count_round();
    if (!state.arrived)
        return switch_stack(&fibers[thread], &scheduler, state.results);
    if (state.arrived != state.present)
        refuse("some lanes wait for their warp, while others wait for the block");
    state.instruction(state.lanes, state.present, state.results);
    start_round(state);
    return switch_to_ready_lane(state, thread - thread % LANES, &fibers[thread]);
}

NO_SANITIZE inline words yield()
{
    unsigned thread = threadIdx.x;
    warp &state = warps[thread / LANES];
    return state.ready ? switch_to_ready_lane(state, thread - thread % LANES, &fibers[thread])
                       : end_round(state, thread);
}

/* A fiber is reused: it runs its thread of every block. */
NO_SANITIZE void fiber_main()
{
    for (;; yield()) {
        reset_copies(threadIdx.x);
        (*body)();
        warps[threadIdx.x / LANES].present &= ~(1U << threadIdx.x % LANES);
    }
}

NO_SANITIZE void create_fiber(unsigned thread)
{
    void **top = (void **)(stacks[thread] + STACK_SIZE);
    top[-2] = (void *)fiber_main;
    fibers[thread] = top - 8;
}

/* Threads that have exited count as having reached every barrier. */
NO_SANITIZE void run_block(unsigned warp_count)
{
    unsigned order[MAX_THREADS / LANES];
    for (unsigned i = 0; i < warp_count; i++) {
        warps[i].present = ~0U;
        order[i] = i;
    }
    do {
        block_line = 0;
        for (unsigned left = warp_count; left > 0; left--) {
            unsigned index = random_below(left), chosen = order[index];
            order[index] = order[left - 1];
            order[left - 1] = chosen;
            if (!warps[chosen].present)
                continue;
            start_round(warps[chosen]);
            switch_to_ready_lane(warps[chosen], chosen * LANES, &scheduler);
        }
    } while (block_line != 0);
}

NO_SANITIZE void do_nothing(const operands *, unsigned, words *)
{
}

const char *const skipped = getenv("STAND_IN_SKIP");
const char *const skipped_colon = skipped ? strchr(skipped, ':') : nullptr;
const int skipped_line = skipped_colon ? atoi(skipped_colon + 1) : 0;

} // namespace

void stand_in::run_grid(unsigned blocks, unsigned threads, size_t shared_bytes, const std::function<void()> &thread)
{
    body = &thread;
    gridDim.x = blocks;
    blockDim.x = threads;
    ASAN_POISON_MEMORY_REGION(shared_memory, MAX_SHARED);
    ASAN_UNPOISON_MEMORY_REGION(shared_memory, shared_bytes);
    shared_size = shared_bytes;
    for (unsigned i = 0; i < threads; i++)
        if (!fibers[i])
            create_fiber(i);
    for (unsigned i = 0, first = random_below(blocks); i < blocks; i++) {
        blockIdx.x = (first + blocks - i) % blocks;
        memset(shared_memory, 0xff, shared_size);
        run_block(threads / LANES);
    }
}

NO_SANITIZE words stand_in::warp_execute(words a, words b, words c, warp_instruction *instruction, int line)
{
    warp &state = warps[threadIdx.x / LANES];
    unsigned lane = threadIdx.x % LANES;
    if (!state.arrived) {
        state.instruction = instruction;
        state.line = line;
    } else if (state.instruction != instruction || state.line != line) {
        refuse("the lanes of a warp wait at different instructions");
    }
    state.arrived |= 1U << lane;
    state.lanes[lane].a = a;
    state.lanes[lane].b = b;
    state.lanes[lane].c = c;
    return yield();
}

NO_SANITIZE bool stand_in::is_line_skipped(const char *file, int line)
{
    if (counting)
        count_barrier(file, line);
    if (line != skipped_line)
        return false;
    const char *name = basename(file);
    size_t length = (size_t)(skipped_colon - skipped);
    return strlen(name) == length && memcmp(name, skipped, length) == 0;
}

NO_SANITIZE void stand_in::block_barrier(const char *file, int line)
{
    if (is_line_skipped(file, line))
        return;
    if (block_line != 0 && block_line != line)
        refuse("threads wait at different barriers");
    block_line = line;
    yield();
}

NO_SANITIZE void stand_in::warp_barrier(const char *file, int line)
{
    if (!is_line_skipped(file, line))
        warp_execute(0, 0, 0, do_nothing, line);
}
