/* What the stand-in counts when STAND_IN_COUNTS is set. stand_in.h describes the report. */
#pragma once

#include <cstddef>

namespace stand_in
{

/* Whether STAND_IN_COUNTS is set. The functions below are called only if it is. */
extern const bool counting;

enum access_kind { LOAD, STORE };

/* `site` is the address of the code that makes the access. Accesses outside shared and global memory are ignored. */
void count_access(const void *site, access_kind kind, const void *address, size_t size);
void count_mma();
void count_barrier(const char *file, int line);
void enter_main_loop();
void leave_main_loop();

/* Called whenever all lanes of the running warp have stopped. Groups their accesses since the last call into warp
 * instructions, and counts the cost of those. */
void count_round();

void start_counts(const char *device_memory, size_t size);
void count_launch(const void *kernel, size_t declared_bytes);
void write_counts();

/* The scope guard that MAIN_LOOP declares. */
struct main_loop {
    __attribute__((always_inline)) main_loop()
    {
        if (counting)
            enter_main_loop();
    }
    __attribute__((always_inline)) ~main_loop()
    {
        if (counting)
            leave_main_loop();
    }
};

} // namespace stand_in
