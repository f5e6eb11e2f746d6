/* Generates random weights (kernels/random_matrix.h) directly in the CPU's packed layout. */
#include "base/memory.h"
#include "kernels/cpu/state.h"

struct job {
    const struct matrix *packed;
    const struct random_matrix *random;
};

static void fill_panels(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct job *job = argument;
    size_t outputs = (size_t)job->packed->outputs, inputs = (size_t)job->packed->inputs;
    uint16_t *to = (uint16_t *)job->packed->data + begin * inputs * LANES;
    for (size_t first = begin * LANES; first < end * LANES; first += LANES)
        for (uint32_t column = 0; column < inputs; column++)
            for (size_t row = first; row < first + LANES; row++)
                *to++ = row < outputs ? random_matrix_element(job->random, (uint32_t)row, column) : 0;
}

void cpu_randomize(struct device *device, const struct matrix *packed, const struct random_matrix *random)
{
    size_t panels = CEIL_DIV((size_t)packed->outputs, LANES);
    thread_pool_run(cpu_of(device)->pool, panels, 1, fill_panels, &(struct job){packed, random});
}
