#include "model/pass/ngram_embeddings.h"

#include "base/progress.h"
#include "model/files/ngram_table.h"

/* Returns the token that is `back` positions before a segment's first, or -1. */
static int32_t token_before(const struct batch *batch, int index, int back)
{
    const struct segment *segment = &batch->segments[index];
    int position = segment->position - back;
    if (position < 0)
        return -1;
    if (batch->paged)
        return batch->preceding_tokens[index].back[back - 1];
    while (position < segment->position)
        segment = &batch->segments[segment->parent];
    return batch->tokens[segment->first_row + position - segment->position];
}

static void look_up(const struct ngram_tables *tables, int table, const struct batch *batch, struct tensor out)
{
    for (int index = 0; index < batch->segment_count; index++) {
        const struct segment *segment = &batch->segments[index];
        int32_t tokens[MAX_NGRAM_SIZE]; /* the latest first */
        for (int back = 1; back < MAX_NGRAM_SIZE; back++)
            tokens[back - 1] = token_before(batch, index, back);
        for (int row = segment->first_row; row < segment->first_row + segment->rows; row++) {
            memmove(tokens + 1, tokens, sizeof tokens - sizeof *tokens);
            tokens[0] = batch->tokens[row];
            ngram_tables_look_up(tables, table, tokens, out.dtype, tensor_rows(out, row, 1).data);
            progress_advance(); /* the table's rows may have to come from a disk */
        }
    }
}

struct tensor ngram_embeddings_describe(const struct pass *pass, struct list_writer *lists)
{
    const struct model *model = pass->model;
    int block = shard_ngram_block(&model->config, &model->shard), rows = pass->chunk.description.rows;
    if (block < 0)
        return (struct tensor){0};
    int tables = shard_count_layers(&model->config, &model->shard, block, model->config.layers);
    int first = layer_set_count(&model->config.blocks[block].layers, model->shard.layers.first);
    struct tensor all =
        bump_tensor_shape(model->device->activations, tables * rows, model->shard.blocks[block].ngrams.width);
    struct list list = list_add(lists, tensor_extent(all), 1);
    all.data = list.host;
    for (int i = 0; list.host && i < tables; i++)
        look_up(model->weights.ngram_tables, first + i, pass->batch, tensor_rows(all, i * rows, rows));
    all.data = list.device;
    return all;
}
