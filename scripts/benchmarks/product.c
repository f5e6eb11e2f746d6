/* Prints the GFLOP/s of y = x W', ours or a library's.
 * As in a model, each call meets weights that are not in the cache.
 *
 * usage: bench-product LIBRARY THREADS ROWS INPUTS OUTPUTS, where an empty LIBRARY stands for ours */
#include "base/clock.h"
#include "base/memory.h"
#include "kernels/cpu/cpu.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#define WEIGHTS (64 * MIB) /* items, in all the matrices together */
#define SECONDS 0.3

typedef int dnnl_sgemm(char, char, int64_t, int64_t, int64_t, float, const float *, int64_t, const float *, int64_t,
                       float, float *, int64_t);
typedef void cblas_sgemm(int, int, int, int, int, int, float, const float *, int, const float *, int, float, float *,
                         int);
enum { CBLAS_ROW_MAJOR = 101, CBLAS_AS_IT_IS = 111, CBLAS_TRANSPOSED };

struct contender {
    struct device *device;
    dnnl_sgemm *dnnl;
    cblas_sgemm *cblas;
};

static void multiply(const struct contender *contender, const struct matrix *w, int rows, float *x, float *y)
{
    struct linear op = {
        .parts = {{*w, NULL, -1}},
        .part_count = 1,
        .x = {x, DTYPE_F32, rows, w->inputs, (size_t)w->inputs},
        .y = {y, DTYPE_F32, rows, w->outputs, (size_t)w->outputs},
    };
    if (contender->device)
        contender->device->linear.forward(contender->device, &op);
    else if (contender->dnnl)
        contender->dnnl('N', 'T', rows, w->outputs, w->inputs, 1, x, w->inputs, w->data, w->inputs, 0, y, w->outputs);
    else
        contender->cblas(CBLAS_ROW_MAJOR, CBLAS_AS_IT_IS, CBLAS_TRANSPOSED, rows, w->outputs, w->inputs, 1, x,
                         w->inputs, w->data, w->inputs, 0, y, w->outputs);
}

static void *ordinary_numbers(size_t size)
{
    void *memory = aligned_alloc(KIB, ROUND_UP(size, KIB));
    if (!memory)
        abort();
    return memset(memory, 0x3c, size);
}

int main(int argc, char **argv)
{
    int numbers[4] = {0};
    for (int i = 0; argc == 6 && i < 4; i++)
        numbers[i] = (int)strtol(argv[2 + i], NULL, 10);
    struct contender contender = {0};
    struct error err;
    void *library = argc == 6 && *argv[1] ? dlopen(argv[1], RTLD_NOW) : NULL;
    if (library)
        contender = (struct contender){NULL, dlsym(library, "dnnl_sgemm"), dlsym(library, "cblas_sgemm")};
    else if (argc == 6 && !*argv[1])
        contender.device = cpu_create(&(struct cpu_options){.threads = numbers[0]}, &err);
    int rows = numbers[1];
    struct matrix w = {NULL, contender.device ? DTYPE_BF16 : DTYPE_F32, numbers[3], numbers[2]};
    size_t items = (size_t)w.outputs * (size_t)w.inputs;
    if (items == 0 || !(contender.device || contender.dnnl || contender.cblas))
        return fputs("bench-product: bad arguments, or the library is missing\n", stderr), 2;

    size_t copies = CEIL_DIV(WEIGHTS, items), calls = 0;
    char *weights = ordinary_numbers(copies * items * dtype_size(w.dtype));
    float *x = ordinary_numbers((size_t)rows * (size_t)w.inputs * sizeof *x);
    float *y = ordinary_numbers((size_t)rows * (size_t)w.outputs * sizeof *y);
    w.data = weights;
    multiply(&contender, &w, rows, x, y);
    double start = clock_now();
    while (clock_now() - start < SECONDS) {
        w.data = weights + ++calls % copies * items * dtype_size(w.dtype);
        multiply(&contender, &w, rows, x, y);
    }
    printf("%f\n", 2e-9 * (double)(calls * items) * rows / (clock_now() - start));
    free(weights), free(x), free(y);
    return 0;
}
