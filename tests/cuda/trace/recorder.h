/* A CUDA runtime and a cuBLASLt that only record what they are asked to do, as an H100 with 78 GiB free.
 *
 * Device memory is address space without pages, and every download gives zeros. */
#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

struct recorded {
    size_t kernels;  /* with fills, copies within the device and cuBLAS's products; a graph's count at each launch */
    size_t launches; /* the same, but a graph is one */
    size_t uploads;
    size_t waits; /* of the host, for the stream or an event */
    size_t bytes; /* that the kernels must read and write, as their launches declare */
};

struct recorded_kernel {
    const char *name;
    size_t count, bytes;
};

/* Counts what happens between the two. */
void recorder_start(void);
struct recorded recorder_stop(void);

/* The kernels that were counted, by name, those with the most bytes first. After the last, the name is NULL. */
struct recorded_kernel recorder_kernel(size_t index);

/* The most that was allocated at once since the device was opened, in whole granules of 2 MiB. */
size_t recorder_peak_memory(void);

/* For the libraries. The second ends the process unless the range is within one allocation. */
void recorder_add_kernel(const char *name, size_t bytes);
void recorder_require_memory(const void *start, size_t size);

#ifdef __cplusplus
}
#endif
