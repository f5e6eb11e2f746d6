/* Checks of transfers: to and from a device, and between ranks. */
#include "launcher/selftest/trial.h"

/* More than a device is likely to stage at once. */
static void check_transfers(struct trial *trial)
{
    size_t count = 5 * MIB;
    float *host = trial_host(trial, count, sizeof *host), *first = trial_zeros(trial, count),
          *second = trial_zeros(trial, count);
    for (size_t i = 0; i < count; i++)
        host[i] = (float)i;
    while (trial_repeats(trial, (double)(count * sizeof *host)))
        trial->device->upload(trial->device, first, host, count * sizeof *host);
    trial->device->copy(trial->device, second + 1, first, (count - 1) * sizeof *host);
    trial->device->zero(trial->device, second + 7, 3 * sizeof *host);
    trial_keep(trial, second, count, EXACT);
}

/* The terms differ so much in size that any other order of adding them would show. */
static float *make_terms(struct trial *trial, size_t count, int first_rank, int end_rank)
{
    float *host = trial_host(trial, count, sizeof *host);
    for (int rank = first_rank; rank < end_rank; rank++) {
        trial->draws = (uint64_t)rank * count;
        for (size_t i = 0; i < count; i++)
            host[i] += ldexpf(trial_number(trial), (int)((i + 5 * (size_t)rank) % 3) * 11);
    }
    return trial_copy(trial, host, count);
}

static void check_collectives(struct trial *trial)
{
    int own = trial->ranks ? communicator_rank(trial->ranks) : 0;
    const size_t counts[] = {trial->large ? (size_t)trial->large * (size_t)trial->large : 4 * MIB + 1001, 1};
    for (size_t i = 0; i < COUNT_OF(counts) && trial->rank_count > 1; i++) {
        float *terms = make_terms(trial, counts[i], own, trial->ranks ? own + 1 : trial->rank_count),
              *news = make_terms(trial, 1001, own, own + 1);
        while (trial->ranks && trial_repeats(trial, (double)(counts[i] * sizeof(float))))
            tensors_sum(trial->ranks, terms, counts[i]);
        if (trial->ranks)
            tensors_broadcast(trial->ranks, news, 1001);
        trial_keep(trial, terms, counts[i], EXACT);
        trial_keep(trial, news, 1001, EXACT);
    }
}

const struct check transfer_checks[] = {
    {"transfers", "B", check_transfers},
    {"collectives", "B", check_collectives},
    {0},
};
