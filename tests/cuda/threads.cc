/* Blocks, warps and their barriers. Each thread is a fiber.
 *
 * A warp runs in rounds, in which each of its lanes goes on, in a shuffled order, until it has to wait or exits. The
 * warp goes as far as it can before another one starts, which is as far ahead as a GPU could let it get. */
#include "tests/cuda/threads.h"

#include <cstdlib>
#include <cstring>
#include <sanitizer/asan_interface.h>

using namespace stand_in;

constexpr size_t MOST_SHARED = 99 << 10;
constexpr size_t STACK_SIZE = (128 << 10) + 7 * 64; /* not a power of two, or all stacks would share cache sets */

stand_in_index threadIdx, blockIdx, blockDim, gridDim;
alignas(128) char shared_memory[MOST_SHARED];
char *const stand_in::shared_start = shared_memory;
size_t stand_in::shared_size;

/* Saves the registers that a call preserves on this stack, takes them from the other, and returns *result there. It
 * returns by a jump, which the processor predicts far better than a return to another caller. AddressSanitizer is not
 * told, since that would cost more than the switch, and it only needs to know where frames are left without returning.
 */
extern "C" words switch_stack(void **from, void *const *to, const words *result);
asm(".text\n.type switch_stack, @function\nswitch_stack:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov (%rsi), %rsp; movaps (%rdx), %xmm0\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; pop %rcx; jmp *%rcx\n");

namespace
{

/* The masks have a bit for each lane. */
struct warp {
    unsigned present, ready;
    unsigned turn, order; /* lane turn ^ order is running */
    unsigned gathered;    /* those that wait for `instruction` */
    warp_instruction *instruction;
    int line;
    operands lanes[LANES];
    words results[LANES];
};

alignas(64) char stacks[MOST_THREADS][STACK_SIZE];
void *fibers[MOST_THREADS], *scheduler;
warp warps[MOST_THREADS / LANES];
int block_line; /* of the barrier at which threads wait, or 0 */
const std::function<void()> *body;
uint64_t seed = 1;

UNCHECKED unsigned random_below(unsigned count)
{
    seed = seed * 6364136223846793005 + 1442695040888963407;
    return (unsigned)((seed >> 32) * count >> 32);
}

UNCHECKED void start_round(warp &own)
{
    own.ready = own.present;
    own.gathered = 0;
    own.turn = 0;
    own.order = random_below(LANES);
}

UNCHECKED inline words switch_to_ready_lane(warp &own, unsigned first_thread, void **from)
{
    while (!(own.ready >> (own.turn ^ own.order) & 1))
        own.turn++;
    unsigned lane = own.turn ^ own.order;
    own.turn++;
    own.ready &= ~(1U << lane);
    threadIdx.x = first_thread + lane;
    return switch_stack(from, &fibers[first_thread + lane], &own.results[lane]);
}

UNCHECKED __attribute__((noinline)) words end_round(warp &own, unsigned thread)
{
    if (counting)
        count_round();
    if (!own.gathered)
        return switch_stack(&fibers[thread], &scheduler, own.results);
    if (own.gathered != own.present)
        refuse("some lanes wait for their warp, while others wait for the block");
    own.instruction(own.lanes, own.present, own.results);
    start_round(own);
    return switch_to_ready_lane(own, thread - thread % LANES, &fibers[thread]);
}

UNCHECKED inline words yield()
{
    unsigned thread = threadIdx.x;
    warp &own = warps[thread / LANES];
    return own.ready ? switch_to_ready_lane(own, thread - thread % LANES, &fibers[thread]) : end_round(own, thread);
}

UNCHECKED void live()
{
    for (;; yield()) {
        forget_copies(threadIdx.x);
        (*body)();
        warps[threadIdx.x / LANES].present &= ~(1U << threadIdx.x % LANES);
    }
}

UNCHECKED void create_fiber(unsigned thread)
{
    void **top = (void **)(stacks[thread] + STACK_SIZE);
    top[-2] = (void *)live;
    fibers[thread] = top - 8;
}

/* Threads that have exited count as having come to every barrier. */
UNCHECKED void run_block(unsigned warp_count)
{
    unsigned order[MOST_THREADS / LANES];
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

UNCHECKED void do_nothing(const operands *, unsigned, words *)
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
    ASAN_POISON_MEMORY_REGION(shared_memory, MOST_SHARED);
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

UNCHECKED words stand_in::warp_execute(words a, words b, words c, warp_instruction *instruction, int line)
{
    warp &own = warps[threadIdx.x / LANES];
    unsigned lane = threadIdx.x % LANES;
    if (!own.gathered) {
        own.instruction = instruction;
        own.line = line;
    } else if (own.instruction != instruction || own.line != line) {
        refuse("the lanes of a warp wait at different instructions");
    }
    own.gathered |= 1U << lane;
    own.lanes[lane].a = a;
    own.lanes[lane].b = b;
    own.lanes[lane].c = c;
    return yield();
}

UNCHECKED bool stand_in::skips_line(const char *file, int line)
{
    if (counting)
        count_barrier(file, line);
    if (line != skipped_line)
        return false;
    const char *name = basename(file);
    size_t length = (size_t)(skipped_colon - skipped);
    return strlen(name) == length && memcmp(name, skipped, length) == 0;
}

UNCHECKED void stand_in::block_barrier(const char *file, int line)
{
    if (skips_line(file, line))
        return;
    if (block_line != 0 && block_line != line)
        refuse("threads wait at different barriers");
    block_line = line;
    yield();
}

UNCHECKED void stand_in::warp_barrier(const char *file, int line)
{
    if (!skips_line(file, line))
        warp_execute(0, 0, 0, do_nothing, line);
}
