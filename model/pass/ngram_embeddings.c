#include "model/pass/ngram_embeddings.h"

#include "base/progress.h"
#include "model/files/ngram_table.h"

/* Returns the token at a position of a segment's sequence, which may be before the segment, or -1 before the start. */
static int32_t token_at(const struct batch *batch, int index, int position)
{
    const struct segment *segment = &batch->segments[index];
    if (position < 0)
        return -1;
    if (batch->paged && position < segment->position)
        return batch->preceding_tokens[index].back[segment->position - position - 1];
    while (position < segment->position)
        segment = &batch->segments[segment->parent];
    return batch->tokens[segment->first_row + position - segment->position];
}

/* Fills `out` with the embeddings of the batch's rows from `first_row` on. Padding rows are left alone. */
static void look_up(const struct ngram_tables *tables, int table, const struct batch *batch, int first_row,
                    struct tensor out)
{
    int end = MIN(first_row + out.rows, batch->rows);
    for (int row = first_row, index = batch_segment_from(batch, row); row < end; index++) {
        const struct segment *segment = &batch->segments[index];
        int32_t tokens[MAX_NGRAM_SIZE]; /* the latest first */
        for (int back = 1; back < MAX_NGRAM_SIZE; back++)
            tokens[back - 1] = token_at(batch, index, segment->position + row - segment->first_row - back);
        for (; row < MIN(segment->first_row + segment->rows, end); row++) {
            memmove(tokens + 1, tokens, sizeof tokens - sizeof *tokens);
            tokens[0] = batch->tokens[row];
            ngram_tables_look_up(tables, table, tokens, out.dtype, tensor_rows(out, row - first_row, 1).data);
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
        look_up(model->weights.ngram_tables, first + i, pass->batch, pass->chunk.first_row,
                tensor_rows(all, i * rows, rows));
    all.data = list.device;
    return all;
}
