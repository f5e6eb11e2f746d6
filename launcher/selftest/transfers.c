#include "launcher/selftest/transfers.h"

/* The array is larger than a device is likely to stage at once. */
static void check_transfers(struct harness *h)
{
    size_t count = 5 * MIB;
    float *host = harness_host(h, count, sizeof *host), *first = harness_zeros(h, count),
          *second = harness_zeros(h, count);
    for (size_t i = 0; i < count; i++)
        host[i] = (float)i;
    while (harness_repeat(h, (double)(count * sizeof *host)))
        h->device->upload(h->device, first, host, count * sizeof *host);
    h->device->copy(h->device, second + 1, first, (count - 1) * sizeof *host);
    h->device->zero(h->device, second + 7, 3 * sizeof *host);
    harness_record(h, tensor_of_floats(second, (int)count), EXACT);
}

/* An offloaded adapter takes these paths into and out of mapped memory. The CPU's own memory stands in for it. */
static void check_mapped_memory(struct harness *h)
{
    const size_t count = 1001, size = count * sizeof(float);
    struct device *device = h->device;
    struct error err;
    float *mapped =
        device->allocate_mapped ? device->allocate_mapped(device, 3 * size, &err) : harness_zeros(h, 3 * count);
    if (!mapped)
        h->fatal("%s", err.message);
    float *host = harness_host(h, count, sizeof *host), *result = harness_zeros(h, 3 * count);
    device->rows.copy(device, tensor_of_floats(mapped, (int)count),
                      tensor_of_floats(harness_floats(h, count), (int)count));
    device->download(device, host, mapped, size);
    device->upload(device, mapped + 5, host, size);
    device->copy(device, mapped + count + 9, mapped, size);
    device->zero(device, mapped + 7, 3 * sizeof *host);
    device->rows.copy(device, tensor_of_floats(result, 3 * (int)count), tensor_of_floats(mapped, 3 * (int)count));
    harness_record(h, tensor_of_floats(result, 3 * (int)count), EXACT);
    if (device->release_mapped)
        device->release_mapped(device, mapped);
}

#define PERIOD 1009 /* elements after which terms repeat: a prime, so that a part in the wrong place shows */

static int own_rank(const struct harness *h)
{
    return h->ranks ? communicator_rank(h->ranks) : 0;
}

/* Returns the sum of some ranks' terms. The terms differ so much in size that any other order of adding them would
 * show, and so would rounding on the way. Each term alone is exact in bf16. */
static struct tensor make_sum(struct harness *h, enum dtype dtype, int count, int first_rank, int end_rank)
{
    float sums[PERIOD] = {0};
    for (int rank = first_rank; rank < end_rank; rank++) {
        h->draws = (uint64_t)rank * PERIOD;
        for (int i = 0; i < PERIOD; i++)
            sums[i] += ldexpf(harness_random(h), (i + 5 * rank) % 3 * (dtype == DTYPE_F32 ? 11 : 2));
    }
    void *host = harness_host(h, (size_t)count, dtype_size(dtype));
    for (int i = 0; i < count; i++) {
        if (dtype == DTYPE_F32)
            ((float *)host)[i] = sums[i % PERIOD];
        else
            ((uint16_t *)host)[i] = bf16_from_float(sums[i % PERIOD]);
    }
    return (struct tensor){harness_upload(h, host, (size_t)count, dtype_size(dtype)), dtype, 1, count, (size_t)count};
}

static struct tensor make_term(struct harness *h, enum dtype dtype, int count, int rank)
{
    return make_sum(h, dtype, count, rank, rank + 1);
}

static void check_sum_of_floats(struct harness *h, int count, bool as_chain)
{
    struct tensor sum =
        h->ranks ? make_term(h, DTYPE_F32, count, own_rank(h)) : make_sum(h, DTYPE_F32, count, 0, h->rank_count);
    if (h->ranks && as_chain)
        tensors_chain_sum(h->ranks, sum.data, (size_t)count);
    else if (h->ranks)
        tensors_sum(h->ranks, sum.data, sum.dtype, (size_t)count);
    harness_record(h, sum, EXACT);
}

/* The reference may have another type of activations, so the device is compared with sums that the host makes. */
static void check_sum_of_activations(struct harness *h, int count, bool in_graph)
{
    struct device *device = h->device;
    struct tensor sum = make_term(h, device->activations, count, own_rank(h));
    if (in_graph)
        device->graphs.begin(device);
    tensors_sum(h->ranks, sum.data, sum.dtype, (size_t)count);
    if (in_graph) {
        struct graph *graph = device->graphs.end(device);
        if (!graph)
            world_abort("there is no memory for a graph");
        device->graphs.launch(device, graph);
        device->wait(device);
        device->graphs.destroy(device, graph);
    }
    harness_same_bits(h, sum, make_sum(h, sum.dtype, count, 0, h->rank_count));
}

/* Only rank 0 gets what is gathered, so it then broadcasts it. */
static void check_gather_and_broadcast(struct harness *h)
{
    size_t size = PERIOD * sizeof(float), count = (size_t)h->rank_count * PERIOD;
    float *all = harness_zeros(h, count);
    for (int rank = 0; rank < h->rank_count; rank++)
        if (!h->ranks || rank == own_rank(h))
            h->device->copy(h->device, all + (size_t)rank * PERIOD, make_term(h, DTYPE_F32, PERIOD, rank).data, size);
    if (h->ranks) {
        tensors_gather(h->ranks, all, size);
        tensors_broadcast(h->ranks, all, count);
    }
    harness_record(h, tensor_of_floats(all, (int)count), EXACT);
}

/* On a GPU transport, the counts make sums of one exchange, of two, and of more than one chunk. */
static void check_collectives(struct harness *h)
{
    if (h->large) {
        struct tensor sum = make_term(h, h->device->activations, h->large * h->large, own_rank(h));
        while (harness_repeat(h, (double)tensor_bytes(sum)))
            tensors_sum(h->ranks, sum.data, sum.dtype, (size_t)sum.width);
        return;
    }
    check_sum_of_floats(h, 1, false);
    check_sum_of_floats(h, 8 * MIB + 1001, false);
    check_sum_of_floats(h, 1, true);
    check_sum_of_floats(h, MIB / 2 + 1001, true);
    check_gather_and_broadcast(h);
    for (int in_graph = 0; h->ranks && in_graph <= (h->device->graphs.begin != NULL); in_graph++) {
        check_sum_of_activations(h, 1001, in_graph);
        check_sum_of_activations(h, MIB + 1001, in_graph);
    }
}

const struct check transfer_checks[] = {
    {"transfers", check_transfers, ALL_SHAPES, "B"},
    {"mapped-memory", check_mapped_memory},
    {"collectives", check_collectives, ALL_SHAPES, "B"},
    {0},
};
