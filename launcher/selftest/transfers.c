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
    trial_keep(trial, tensor_of_floats(second, (int)count), EXACT);
}

#define PERIOD 1009 /* items after which terms repeat: a prime, so that a part in the wrong place shows */

static int own_rank(const struct trial *trial)
{
    return trial->ranks ? communicator_rank(trial->ranks) : 0;
}

/* The sum of the terms of some ranks. They differ so much in size that any other order of adding them would show, and
 * so would rounding on the way. Each term alone is exact in bf16. */
static struct tensor make_sum(struct trial *trial, enum dtype dtype, int count, int first_rank, int end_rank)
{
    float sums[PERIOD] = {0};
    for (int rank = first_rank; rank < end_rank; rank++) {
        trial->draws = (uint64_t)rank * PERIOD;
        for (int i = 0; i < PERIOD; i++)
            sums[i] += ldexpf(trial_number(trial), (i + 5 * rank) % 3 * (dtype == DTYPE_F32 ? 11 : 2));
    }
    void *host = trial_host(trial, (size_t)count, dtype_size(dtype));
    for (int i = 0; i < count; i++) {
        if (dtype == DTYPE_F32)
            ((float *)host)[i] = sums[i % PERIOD];
        else
            ((uint16_t *)host)[i] = bf16_from_float(sums[i % PERIOD]);
    }
    return (struct tensor){trial_list(trial, host, (size_t)count, dtype_size(dtype)), dtype, 1, count, (size_t)count};
}

static struct tensor make_term(struct trial *trial, enum dtype dtype, int count, int rank)
{
    return make_sum(trial, dtype, count, rank, rank + 1);
}

static void check_sum_of_floats(struct trial *trial, int count)
{
    struct tensor sum = trial->ranks ? make_term(trial, DTYPE_F32, count, own_rank(trial))
                                     : make_sum(trial, DTYPE_F32, count, 0, trial->rank_count);
    if (trial->ranks)
        tensors_sum(trial->ranks, sum.data, sum.dtype, (size_t)count);
    trial_keep(trial, sum, EXACT);
}

/* The reference has other activations, so the device is held to sums that the host makes. */
static void check_sum_of_activations(struct trial *trial, int count, bool in_graph)
{
    struct device *device = trial->device;
    struct tensor sum = make_term(trial, device->activations, count, own_rank(trial));
    if (in_graph)
        device->graphs.begin(device);
    tensors_sum(trial->ranks, sum.data, sum.dtype, (size_t)count);
    if (in_graph) {
        struct graph *graph = device->graphs.end(device);
        if (!graph)
            world_abort("there is no memory for a graph");
        device->graphs.launch(device, graph);
        device->wait(device);
        device->graphs.destroy(device, graph);
    }
    trial_same_bits(trial, sum, make_sum(trial, sum.dtype, count, 0, trial->rank_count));
}

/* Only rank 0 gets what is gathered, so it then broadcasts it. */
static void check_gather_and_broadcast(struct trial *trial)
{
    size_t size = PERIOD * sizeof(float), count = (size_t)trial->rank_count * PERIOD;
    float *all = trial_zeros(trial, count);
    for (int rank = 0; rank < trial->rank_count; rank++)
        if (!trial->ranks || rank == own_rank(trial))
            trial->device->copy(trial->device, all + (size_t)rank * PERIOD,
                                make_term(trial, DTYPE_F32, PERIOD, rank).data, size);
    if (trial->ranks) {
        tensors_gather(trial->ranks, all, size);
        tensors_broadcast(trial->ranks, all, count);
    }
    trial_keep(trial, tensor_of_floats(all, (int)count), EXACT);
}

/* On a fabric, the counts make sums of one exchange, of two, and of more than one chunk. */
static void check_collectives(struct trial *trial)
{
    if (trial->large) {
        struct tensor sum = make_term(trial, trial->device->activations, trial->large * trial->large, own_rank(trial));
        while (trial_repeats(trial, (double)tensor_bytes(sum)))
            tensors_sum(trial->ranks, sum.data, sum.dtype, (size_t)sum.width);
        return;
    }
    check_sum_of_floats(trial, 1);
    check_sum_of_floats(trial, 8 * MIB + 1001);
    check_gather_and_broadcast(trial);
    for (int in_graph = 0; trial->ranks && in_graph <= (trial->device->graphs.begin != NULL); in_graph++) {
        check_sum_of_activations(trial, 1001, in_graph);
        check_sum_of_activations(trial, MIB + 1001, in_graph);
    }
}

const struct check transfer_checks[] = {
    {"transfers", "B", check_transfers},
    {"collectives", "B", check_collectives},
    {0},
};
