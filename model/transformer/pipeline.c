#include "model/transformer/pipeline.h"

/* Returns the bytes of a tensor that go to or come from a stage. */
static size_t size_for(const struct shard *shard, int stage, struct tensor tensor)
{
    return tensor.data && stage >= 0 && stage < shard->stages ? tensor_extent(tensor) : 0;
}

void pipeline_exchange(const struct model *model, enum neighbour to, struct tensor sent, enum neighbour from,
                       struct tensor received)
{
    const struct shard *shard = &model->shard;
    int receiver = shard->stage + to, sender = shard->stage + from;
    size_t received_size = size_for(shard, sender, received);
    struct byte_range out = tensors_part(sent.data, size_for(shard, receiver, sent), shard->rank, shard->ranks);
    struct byte_range in = tensors_part(received.data, received_size, shard->rank, shard->ranks);
    tensors_send_receive(model->pipeline, receiver, out, sender, in);
    if (received_size > 0)
        tensors_all_gather(model->stage, received.data, received_size);
}
