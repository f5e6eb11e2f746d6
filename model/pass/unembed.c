#include "model/pass/unembed.h"

#include <math.h>

static struct range vocabulary_of(const struct pass *pass)
{
    return pass->model->slice.projections[PROJECTION_UNEMBED].outputs;
}

static struct logits logits_of(const struct pass *pass)
{
    const struct chunk *chunk = &pass->chunk;
    return (struct logits){chunk->logits, chunk->rows, vocabulary_of(pass).count, chunk->cells, chunk->cell_count};
}

static struct norm norm_of(const struct pass *pass)
{
    const struct model *model = pass->model;
    return pass_norm(pass, pass->chunk.hidden, model->weights.final_norm, (size_t)pass->chunk.rows,
                     model->config.hidden_size);
}

static struct linear linear_of(struct pass *pass)
{
    const struct chunk *chunk = &pass->chunk;
    return pass_linear(pass, 0, PROJECTION_UNEMBED, chunk->index, chunk->rows, chunk->normed, chunk->low);
}

void unembed_forward(struct pass *pass, const int *rows, int count)
{
    const struct model *model = pass->model;
    struct device *device = model->device;
    struct chunk *chunk = &pass->chunk;
    chunk->index = rows;
    chunk->rows = count;
    struct norm norm = norm_of(pass);
    struct linear linear = linear_of(pass);
    device->gather(device, pass->stream[model->config.layers], rows, count, model->config.hidden_size, chunk->hidden);
    device->norm(device, &norm, chunk->normed);
    device->linear(device, &linear, chunk->logits);
}

/* The log of a row's sum of exponentials, from each rank's part of it. */
static double log_sum_of(const struct chunk *chunk, int row, int ranks)
{
    const struct softmax_sum *parts = chunk->all_sums + row;
    size_t stride = (size_t)chunk->rows;
    double maximum = -INFINITY, sum = 0;
    for (size_t rank = 0; rank < (size_t)ranks; rank++)
        maximum = fmax(maximum, parts[rank * stride].maximum);
    for (size_t rank = 0; rank < (size_t)ranks; rank++)
        sum += parts[rank * stride].sum * exp(parts[rank * stride].maximum - maximum);
    return maximum + log(sum);
}

void unembed_logprobs(struct pass *pass, const struct cell *cells, int count, float *logprobs)
{
    struct communicator *replica = pass->model->replica;
    struct chunk *chunk = &pass->chunk;
    chunk->cell_count = count;
    for (int i = 0; i < count; i++)
        chunk->cells[i] = (struct cell){cells[i].row, cells[i].column - vocabulary_of(pass).first};
    struct logits logits = logits_of(pass);
    pass->model->device->softmax(pass->model->device, &logits, chunk->sums, logprobs);

    /* One rank has each cell's logit, and the others have zero. */
    collective_sum(replica, logprobs, (size_t)count);
    collective_gather(replica, chunk->sums, (size_t)chunk->rows * sizeof *chunk->sums, chunk->all_sums);
    for (int row = 0; row < chunk->rows; row++)
        chunk->log_sums[row] = log_sum_of(chunk, row, communicator_size(replica));
    for (int i = 0; i < count; i++)
        logprobs[i] = (float)(logprobs[i] - chunk->log_sums[cells[i].row]);
}

static struct logits all_logits_of(const struct pass *pass)
{
    return (struct logits){
        .values = pass->chunk.all_logits, .rows = pass->chunk.rows, .width = pass->model->config.vocab_size};
}

void unembed_gather(struct pass *pass)
{
    const struct model *model = pass->model;
    const struct chunk *chunk = &pass->chunk;
    if (communicator_size(model->replica) == 1)
        return;
    size_t rows = (size_t)chunk->rows, width = (size_t)model->config.vocab_size;
    size_t first = (size_t)vocabulary_of(pass).first, count = (size_t)vocabulary_of(pass).count;
    model->device->zero(model->device, chunk->all_logits, rows * width * sizeof(float));
    for (size_t row = 0; row < rows; row++)
        model->device->copy(model->device, chunk->all_logits + row * width + first, chunk->logits + row * count,
                            count * sizeof(float));
    collective_sum(model->replica, chunk->all_logits, rows * width);
}

void unembed_draw(struct pass *pass, const struct draw *draws, int32_t *tokens)
{
    const struct model *model = pass->model;
    struct logits logits = all_logits_of(pass);
    if (model->slice.rank == 0)
        model->device->draw(model->device, &logits, draws, pass->chunk.draw_scratch, tokens);
    collective_broadcast(model->replica, tokens, (size_t)logits.rows * sizeof *tokens);
}

void unembed_rank(struct pass *pass, int count, int32_t *tokens)
{
    struct logits logits = all_logits_of(pass);
    pass->model->device->rank(pass->model->device, &logits, count, tokens);
}

void unembed_backward(struct pass *pass, const float *gradients)
{
    const struct model *model = pass->model;
    struct device *device = model->device;
    const struct chunk *chunk = &pass->chunk;
    for (int row = 0; row < chunk->rows; row++)
        chunk->slopes[row] = (struct softmax_slope){.log_sum = (float)chunk->log_sums[row]};
    for (int i = 0; i < chunk->cell_count; i++)
        chunk->slopes[chunk->cells[i].row].scale -= gradients[i];
    struct logits logits = logits_of(pass);
    device->softmax_backward(device, &logits, chunk->slopes, gradients);

    float *dhidden = pass->batch->deep_backward ? pass->branch : NULL;
    struct linear linear = linear_of(pass);
    device->linear_backward(device, &linear, chunk->logits, pass->dlow, dhidden, false);
    if (!dhidden)
        return;
    struct norm norm = norm_of(pass);
    collective_sum(model->replica, dhidden, (size_t)chunk->rows * (size_t)model->config.hidden_size);
    device->norm_backward(device, &norm, dhidden, dhidden);
    device->scatter(device, dhidden, chunk->index, chunk->rows, model->config.hidden_size, pass->dstream);
}
