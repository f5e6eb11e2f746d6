#include "model/transformer/layer.h"

#include "base/progress.h"

int layer_block_count(const struct model_config *config, int index)
{
    return __builtin_popcount(config_blocks_of(config, index));
}

/* A join's scratch memory lasts through its sublayer. The other blocks run one at a time, and share what follows it. */
size_t layer_allocate(struct block *blocks, struct pass *pass, int index, struct bump_allocator *kept, char *scratch)
{
    const struct model_config *config = &pass->model->config;
    struct block unused;
    size_t scratch_size = 0, join_scratch = 0;
    for (int i = 0, count = 0, in_sublayer = 0; i < config->block_count; i++) {
        if (!config_has(config, index, i))
            continue;
        struct block *block = blocks ? &blocks[count] : &unused;
        bool is_join = block_kind_of(config, i)->join;
        struct bump_allocator block_scratch = {scratch, is_join ? 0 : join_scratch};
        block_allocate(block, pass, index, i, pass->chunk.description.rows, kept, &block_scratch);
        if (is_join) {
            /* Without a backward pass there is one residual stream, which every sublayer updates in place. */
            block->stream =
                count > 0 && block->trains ? pass_alloc_stream(pass, kept) : pass_chunk_of(pass, pass->stream);
            join_scratch = block_scratch.used;
            in_sublayer = 0;
        } else {
            block->accumulates = in_sublayer++ > 0;
        }
        scratch_size = MAX(scratch_size, block_scratch.used);
        count++;
    }
    return scratch_size;
}

/* Returns the block after the last of a join's sublayer. */
static const struct block *sublayer_end(const struct layer *layer, const struct block *join)
{
    const struct block *end = join + 1;
    while (end < layer->blocks + layer->count && !end->kind->join)
        end++;
    return end;
}

/* Returns the join of the sublayer that ends just before `end`. */
static const struct block *join_before(const struct block *end)
{
    const struct block *join = end - 1;
    while (!join->kind->join)
        join--;
    return join;
}

void layer_start(const struct layer *layer, struct residual input)
{
    const struct block *join = layer->blocks;
    join->kind->join->read(join, input, join->pass->normed);
}

void layer_forward(const struct layer *layer, bool needs_output)
{
    const struct pass *pass = layer->blocks->pass;
    const struct block *last = layer->blocks + layer->count;
    for (const struct block *join = layer->blocks, *end; join < last; join = end) {
        end = sublayer_end(layer, join);
        bool needs_branch = needs_output || end < last || join->branch.data != pass->branch.data;
        for (const struct block *block = join + 1; block < end; block++)
            block->kind->forward(block, needs_branch ? join->branch : (struct tensor){0});
        if (needs_branch && end > join + 1)
            pass_sum_over_stage(pass, join->branch);
        if (end < last)
            end->kind->join->read(end, join->kind->join->write(join, end->stream), pass->normed);
    }
    progress_advance(); /* a GPU's queue is short, so the host gets this far only if the GPU gets on too */
}

struct residual layer_output(const struct layer *layer, struct tensor next_stream)
{
    const struct block *join = join_before(layer->blocks + layer->count);
    return join->kind->join->write(join, next_stream);
}

/* The sublayer's input is recomputed from the stream, which is cheaper than keeping it. */
static void sublayer_backward(const struct block *join, const struct block *end, bool needs_input_gradient)
{
    const struct pass *pass = join->pass;
    const struct join_ops *ops = join->kind->join;
    if (ops->reread)
        ops->reread(join, pass->normed);
    else
        ops->read(join, (struct residual){0}, pass->normed);
    struct tensor dy = ops->write_backward(join), dnormed = needs_input_gradient ? pass->branch : (struct tensor){0};
    for (const struct block *block = join + 1; block < end; block++)
        block->kind->backward(block, dy, dnormed);
    if (!needs_input_gradient)
        return;
    if (end > join + 1)
        pass_sum_over_stage(pass, dnormed);
    ops->read_backward(join, dnormed);
}

void layer_backward(const struct layer *layer)
{
    for (const struct block *end = layer->blocks + layer->count, *join; end > layer->blocks; end = join) {
        join = join_before(end);
        sublayer_backward(join, end, join->layer > 0 || join > layer->blocks); /* the embedding is not trained */
    }
    progress_advance();
}
