/* A CUDA runtime and a cuBLASLt that only record the calls made to them. They pose as an H100 with 78 GiB free.
 *
 * Device memory is unmapped address space, and every download gives zeros. */
#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

struct recorded {
    size_t kernels;  /* includes fills, device-to-device copies, cuBLAS calls, and a graph's nodes at each launch */
    size_t launches; /* like `kernels`, except that a graph counts as one */
    size_t uploads;
    size_t waits; /* times that the host waited for the stream or an event */
    size_t bytes; /* what the kernels must read and write, as their launches declare */
};

struct recorded_kernel {
    const char *name;
    size_t count, bytes;
};

/* `recorder_stop` returns the counts since `recorder_start`. */
void recorder_start(void);
struct recorded recorder_stop(void);

/* Returns the counts of one kernel name, in order of decreasing bytes. Past the last one, the name is NULL. */
struct recorded_kernel recorder_kernel(size_t index);

/* Returns the peak of allocated memory since the device was opened or the peak was reset, with each allocation rounded
 * up to 2 MiB. */
size_t recorder_peak_memory(void);
void recorder_reset_peak(void);

/* Returns how much of the host's memory is mapped for the device at present. */
size_t recorder_mapped_memory(void);

/* These two functions are for cublas.cc. The second aborts unless the range lies within one allocation. */
void recorder_add_kernel(const char *name, size_t bytes);
void recorder_require_memory(const void *start, size_t size);

#ifdef __cplusplus
}
#endif
