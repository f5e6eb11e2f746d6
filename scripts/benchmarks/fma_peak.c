/* Prints the fp32 GFLOP/s that a thread on each allowed processor reaches with nothing but multiply-adds. */
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <time.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define CHAINS 12 /* enough to hide the latency of two units */
#define STEPS 200000000L

typedef float vector __attribute__((vector_size(LANES * sizeof(float))));

static void *spin(void *unused)
{
    volatile float start = 0.5F;
    vector sums[CHAINS], factor = (vector){0} + start;
    for (int chain = 0; chain < CHAINS; chain++)
        sums[chain] = factor + (float)chain;
    for (long step = 0; step < STEPS; step++)
        for (int chain = 0; chain < CHAINS; chain++)
            sums[chain] = sums[chain] * factor + factor;
    for (int chain = 0; chain < CHAINS; chain++)
        for (int lane = 0; lane < LANES; lane++)
            start = sums[chain][lane];
    return unused;
}

int main(void)
{
    cpu_set_t allowed;
    pthread_t threads[CPU_SETSIZE];
    struct timespec begin, end;
    int count = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
    clock_gettime(CLOCK_MONOTONIC, &begin);
    for (int i = 0; i < count; i++)
        if (pthread_create(&threads[i], NULL, spin, NULL) != 0)
            return 1;
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    clock_gettime(CLOCK_MONOTONIC, &end);
    double nanoseconds = (double)(end.tv_sec - begin.tv_sec) * 1e9 + (double)(end.tv_nsec - begin.tv_nsec);
    printf("%f\n", 2.0 * LANES * CHAINS * STEPS * count / nanoseconds);
    return 0;
}
