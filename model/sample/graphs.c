#include "model/sample/graphs.h"

#include "base/log.h"
#include "model/transformer/transformer.h"
#include "model/transformer/unembed.h"

bool graphs_can_run(const struct model *model, const struct batch *batch)
{
    return model->uses_graphs && batch->rows == batch->segment_count && batch->choices && batch->image_count == 0 &&
           2 * batch->rows <= unembed_chunk_rows(model, true); /* one chunk holds all rows, even after padding */
}

static void run_operations(struct pass *pass)
{
    transformer_forward(pass);
    for (int chunk = 0; shard_is_last_stage(&pass->model->shard) && chunk < pass->batch->output_chunk_count; chunk++)
        unembed_forward(pass, chunk);
}

static void clear_entry(struct graph_entry *entry, struct device *device)
{
    if (entry->graph)
        device->graphs.destroy(device, entry->graph);
    *entry = (struct graph_entry){0};
}

void graphs_clear(struct graphs *graphs, struct device *device)
{
    for (int i = 0; i < MAX_GRAPHS; i++)
        clear_entry(&graphs->entries[i], device);
}

/* Returns the entry for the pass's sizes. If there is none, a new entry replaces the least recently used. */
static struct graph_entry *find_entry(struct graphs *graphs, const struct pass *pass)
{
    struct graph_key key = {pass->chunk.description.rows,
                            pass->chunk.description.max_context,
                            pass->chunk.spans.count,
                            pass->chunk.spans.rank,
                            pass->unembedding.cell_count,
                            pass->batch->penalties != NULL,
                            pass->batch->rotary_positions != NULL};
    struct graph_entry *oldest = graphs->entries;
    for (struct graph_entry *entry = graphs->entries; entry < graphs->entries + MAX_GRAPHS; entry++) {
        if (memcmp(&entry->key, &key, sizeof key) == 0)
            return entry;
        oldest = entry->last_used < oldest->last_used ? entry : oldest;
    }
    clear_entry(oldest, pass->model->device);
    oldest->key = key;
    return oldest;
}

/* Records the pass without running it. Returns NULL on every rank if any has no memory for the graph. */
static struct graph *record(struct pass *pass)
{
    struct device *device = pass->model->device;
    device->graphs.begin(device);
    run_operations(pass);
    struct graph *graph = device->graphs.end(device);
    bool everywhere = collective_minimum(pass->model->stage, graph != NULL);
    log_debug("%s a graph for steps of %d rows and %d positions", everywhere ? "recorded" : "there is no memory for",
              pass->chunk.description.rows, pass->chunk.description.max_context);
    if (everywhere)
        return graph;
    if (graph)
        device->graphs.destroy(device, graph);
    return NULL;
}

void graphs_run(struct graphs *graphs, struct pass *pass)
{
    struct device *device = pass->model->device;
    if (!pass->batch->padded_for_graph) {
        run_operations(pass);
        return;
    }
    if (graphs->pass_buffer_serial != pass->model->pool.pass_buffer_serial)
        graphs_clear(graphs, device);
    graphs->pass_buffer_serial = pass->model->pool.pass_buffer_serial;
    struct graph_entry *entry = find_entry(graphs, pass);
    entry->last_used = ++graphs->clock;
    if (entry->steps == 1)
        entry->graph = record(pass);
    entry->steps = MIN(entry->steps + 1, 2);
    if (entry->graph)
        device->graphs.launch(device, entry->graph);
    else
        run_operations(pass);
}
