/* Generates random weights (kernels/random_matrix.h) directly in the CPU's packed layout. */
#include "base/memory.h"
#include "kernels/cpu/state.h"

struct randomize_args {
    const struct matrix *packed;
    const struct random_matrix *random;
};

static void fill_panels(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct randomize_args *args = argument;
    size_t outputs = (size_t)args->packed->outputs, inputs = (size_t)args->packed->inputs;
    uint16_t *to = (uint16_t *)args->packed->data + begin * inputs * LANES;
    for (size_t first = begin * LANES; first < end * LANES; first += LANES)
        for (uint32_t column = 0; column < inputs; column++)
            for (size_t row = first; row < first + LANES; row++)
                *to++ = row < outputs ? random_matrix_element(args->random, (uint32_t)row, column) : 0;
}

void cpu_randomize(struct device *device, const struct matrix *packed, const struct random_matrix *random)
{
    size_t panels = CEIL_DIV((size_t)packed->outputs, LANES);
    thread_pool_run(cpu_of(device)->thread_pool, panels, 1, fill_panels, &(struct randomize_args){packed, random});
}
