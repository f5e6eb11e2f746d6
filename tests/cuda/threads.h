/* How the stand-in runs device code: the scheduler of threads.cc and the instructions of instructions.cc. */
#pragma once

#include "tests/cuda/counts.h"
#include "tests/cuda/stand_in.h"

/* Turns off instrumentation in the stand-in's own hot code, which checks a kernel's addresses itself. */
#define NO_SANITIZE __attribute__((no_sanitize("address", "undefined", "coverage")))

struct stand_in_index {
    unsigned x;
};
extern stand_in_index threadIdx, blockIdx, blockDim, gridDim;

namespace stand_in
{

constexpr unsigned LANES = 32, MAX_THREADS = 1024;

/* Four of a thread's registers. */
typedef unsigned words __attribute__((ext_vector_type(4)));

struct operands {
    words a, b, c;
};

/* A warp-wide instruction, which computes each lane's result from all lanes' operands. `present` has a bit for each
 * lane that has not exited. */
typedef void warp_instruction(const operands *lanes, unsigned present, words *results);

/* Waits until the whole warp has reached this line, runs the instruction, and returns the calling lane's result. */
words warp_execute(words a, words b, words c, warp_instruction *instruction, int line);

void block_barrier(const char *file, int line);
void warp_barrier(const char *file, int line);
/* Records that a barrier or wait was reached, and returns whether STAND_IN_SKIP names its line. */
bool is_line_skipped(const char *file, int line);

void run_grid(unsigned blocks, unsigned threads, size_t shared_size, const std::function<void()> &thread);

/* The running block's shared memory. */
extern char *const shared_start;
extern size_t shared_size;

/* The emulated shuffle, ballot, mma, ldmatrix and cp.async, which instructions.cc implements. */
words shuffle(unsigned mask, words value, unsigned source_lane, int line);
unsigned ballot(unsigned mask, bool vote, int line);
words multiply_matrices(words a, words b, words sums, int line);
words load_matrices(const void *row, bool transposed, int line);
void start_copy(void *to, const void *from, int size);
void commit_copies();
void finish_copies(unsigned pending_groups);
void reset_copies(unsigned thread);

} // namespace stand_in
