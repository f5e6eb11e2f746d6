#include "model/pass/unembed.h"

static struct range vocabulary_of(const struct pass *pass)
{
    return pass->model->slice.projections[PROJECTION_UNEMBED].outputs;
}

static struct norm norm_of(const struct pass *pass)
{
    const struct model *model = pass->model;
    return pass_norm(pass, pass->chunk.hidden, model->weights.layers[model->config.layers].norms[0],
                     (size_t)pass->chunk.rows, model->config.hidden_size);
}

static struct linear linear_of(struct pass *pass)
{
    const struct chunk *chunk = &pass->chunk;
    return pass_linear(pass, pass->model->config.layers, PROJECTION_UNEMBED, chunk->index, chunk->rows, chunk->normed,
                       chunk->low);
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

void unembed_score(struct pass *pass, int count, int first)
{
    const struct model *model = pass->model;
    struct chunk *chunk = &pass->chunk;
    for (int i = 0; i < count; i++)
        chunk->asked[i].column -= vocabulary_of(pass).first;
    chunk->scored = (struct logits){
        .values = chunk->logits,
        .rows = chunk->rows,
        .width = vocabulary_of(pass).count,
        .cells = chunk->asked,
        .cell_count = count,
        .part = model->slice.rank,
        .parts = communicator_size(model->replica),
        .totals = chunk->totals,
        .log_sums = chunk->log_sums,
        .logprobs = chunk->logprobs + first,
    };
    model->device->softmax(model->device, &chunk->scored);
    tensors_sum(model->replica, chunk->totals, logits_total_count(&chunk->scored));
    model->device->logprobs(model->device, &chunk->scored);
}

const float *unembed_fetch(struct pass *pass, int first, int count)
{
    struct device *device = pass->model->device;
    device->download(device, pass->chunk.fetched, pass->chunk.logprobs + first, (size_t)count * sizeof(float));
    return pass->chunk.fetched;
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
    model->device->copy_rows(model->device, chunk->all_logits + first, width, chunk->logits, count, rows, (int)count);
    tensors_sum(model->replica, chunk->all_logits, rows * width);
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

void unembed_backward(struct pass *pass)
{
    const struct model *model = pass->model;
    struct device *device = model->device;
    const struct chunk *chunk = &pass->chunk;
    device->softmax_backward(device, &chunk->scored, chunk->slopes);

    float *dhidden = pass->batch->deep_backward ? pass->branch : NULL;
    struct linear linear = linear_of(pass);
    device->linear_backward(device, &linear, chunk->logits, pass->dlow, dhidden, false);
    if (!dhidden)
        return;
    struct norm norm = norm_of(pass);
    tensors_sum(model->replica, dhidden, (size_t)chunk->rows * (size_t)model->config.hidden_size);
    device->norm_backward(device, &norm, dhidden, dhidden);
    device->scatter(device, dhidden, chunk->index, chunk->rows, model->config.hidden_size, pass->dstream);
}
