#include "model/pass/description.h"

#include "model/pass/chunk_segments.h"
#include "model/pass/ngram_embeddings.h"
#include "model/pass/scan_ranges.h"

/* For a graph, a batch's rows are padded to a power of two up to ROW_MULTIPLE, and to a multiple of it beyond. Its
 * longest context is rounded up to a power of two that is at least MIN_PADDED_CONTEXT. */
#define ROW_MULTIPLE 16
#define MIN_PADDED_CONTEXT 256

#define MIN_PENALTY_LISTS (64 << 10) /* bytes that a batch with penalties reserves for their lists */

static int next_power_of_two(int minimum)
{
    int power = 1;
    while (power < minimum)
        power *= 2;
    return power;
}

/* Finds the spans of consecutive rows with the same adapter among the `count` rows listed in `rows`, or among the
 * batch's first `count` rows if that is NULL. Returns their number and LoRA rank, and writes them to `out` unless it is
 * NULL. */
static struct lora_spans find_spans(const struct batch *batch, const int32_t *rows, int count, struct lora_span *out)
{
    struct lora_spans spans = {0};
    for (int first = 0, end; first < count; first = end) {
        const struct adapter *adapter = batch->adapters[rows ? rows[first] : first];
        for (end = first + 1; end < count && batch->adapters[rows ? rows[end] : end] == adapter;)
            end++;
        if (!adapter)
            continue;
        if (out)
            out[spans.count] = adapter_span(adapter, first, end - first);
        spans.count++;
        spans.rank = MAX(spans.rank, ROUND_UP(adapter->config.rank, ROW_ALIGNMENT));
    }
    return spans;
}

void description_set_counts(struct pass *pass)
{
    const struct batch *batch = pass->batch;
    struct batch_description *description = &pass->chunk.description;
    struct unembedding *unembedding = &pass->unembedding;
    *description = (struct batch_description){batch->rows, batch->segment_count, .paged = batch->paged};
    for (int i = 0; i < batch->segment_count; i++)
        batch_description_include(description, &batch->segments[i]);
    pass->chunk.spans = find_spans(batch, NULL, batch->rows, NULL);
    unembedding->output_count = batch->output_count;
    unembedding->cell_count = batch->first_cells[batch->output_count];
    pass->chunk_rows = batch->chunk_rows > 0 ? batch->chunk_rows : batch->rows;
    pass->chunk_count = CEIL_DIV(batch->rows, pass->chunk_rows);
    if (!batch->padded_for_graph)
        return;
    pass->chunk_rows = description->rows =
        batch->rows <= ROW_MULTIPLE ? next_power_of_two(batch->rows) : ROUND_UP(batch->rows, ROW_MULTIPLE);
    description->segment_count = unembedding->output_count = description->rows;
    description->max_context = next_power_of_two(MAX(description->max_context, MIN_PADDED_CONTEXT));
    description->attended_positions =
        (size_t)description->rows * (size_t)description->max_context; /* the maximum in any launch of the graph */
    pass->chunk.spans.count = pass->chunk.spans.count > 0 ? next_power_of_two(pass->chunk.spans.count) : 0;
    unembedding->cell_count =
        description->rows * next_power_of_two(CEIL_DIV(unembedding->cell_count, description->rows));
}

/* Adds a list of `capacity` elements: a copy of the `count` that are given, followed by zeros. */
static struct list add_copy(struct list_writer *lists, const void *elements, int count, int capacity, size_t size)
{
    struct list list = list_add(lists, (size_t)capacity, size);
    if (list.host && count > 0)
        memcpy(list.host, elements, (size_t)count * size);
    if (list.host)
        memset((char *)list.host + (size_t)count * size, 0, (size_t)(capacity - count) * size);
    return list;
}

/* Adds the list of LoRA spans that find_spans finds. Padding spans have no rows, and repeat the last span's adapter. */
static struct lora_spans add_spans(const struct pass *pass, const int32_t *rows, int count, struct list_writer *lists)
{
    struct lora_spans spans = pass->chunk.spans;
    if (rows && !pass->batch->padded_for_graph)
        spans.count = find_spans(pass->batch, rows, count, NULL).count;
    struct list list = list_add(lists, (size_t)spans.count, sizeof *spans.each);
    struct lora_span *each = list.host;
    for (int i = each ? find_spans(pass->batch, rows, count, each).count : spans.count; i < spans.count; i++) {
        each[i] = i > 0 ? each[i - 1] : (struct lora_span){0};
        each[i].first_row = count;
        each[i].rows = 0;
    }
    spans.each = list.device;
    return spans;
}

/* Adds the lists of the unembedding, and describes its chunks. */
static void add_outputs(struct pass *pass, struct list_writer *lists)
{
    const struct batch *batch = pass->batch;
    struct unembedding *out = &pass->unembedding;
    int cells = lists->host.base ? batch->first_cells[batch->output_count] : 0;
    struct list firsts =
        add_copy(lists, batch->first_cells, batch->output_count, out->output_count + 1, sizeof(int32_t));
    for (int i = batch->output_count; firsts.host && i <= out->output_count; i++)
        ((int32_t *)firsts.host)[i] = cells;
    out->first_cells = firsts.device;
    struct list outputs = add_copy(lists, batch->outputs, batch->output_count, out->output_count, sizeof(int32_t));
    for (int i = 0; outputs.host && i < batch->output_count; i++)
        ((int32_t *)outputs.host)[i] %= pass->chunk_rows;
    out->outputs = outputs.device;
    out->cells = add_copy(lists, batch->cells, cells, out->cell_count, sizeof *out->cells).device;
    if (batch->choices)
        out->choices = add_copy(lists, batch->choices, cells, out->cell_count, sizeof *out->choices).device;
    if (batch->loss_gradients)
        out->loss_gradients =
            add_copy(lists, batch->loss_gradients, cells, out->cell_count, sizeof *out->loss_gradients).device;
    for (int i = 0; i < batch->output_chunk_count; i++) {
        struct output_chunk chunk = batch->output_chunks[i];
        struct chunk_description described = {chunk.first, batch->padded_for_graph ? out->output_count : chunk.count,
                                              batch->outputs[chunk.first] / pass->chunk_rows,
                                              batch->padded_for_graph ? out->cell_count
                                                                      : batch->first_cells[chunk.first + chunk.count] -
                                                                            batch->first_cells[chunk.first],
                                              add_spans(pass, batch->outputs + chunk.first, chunk.count, lists)};
        if (out->chunks)
            out->chunks[i] = described;
    }
}

/* Adds the page table of segment `index`, and points the segment's copy in `segments` at it. */
static void add_page_table(const struct batch *batch, int index, void *const *pages, struct segment *segments,
                           struct list_writer *lists)
{
    int count = CEIL_DIV(batch->segments[index].position + batch->segments[index].rows, KV_PAGE);
    struct list table = add_copy(lists, pages, count, count, sizeof(void *));
    if (segments)
        segments[index].pages = table.device;
}

/* Adds the segments and the map from rows to segments, and returns the segments' host address for `add_pages`. */
static struct segment *add_segments(struct pass *pass, struct list_writer *lists)
{
    const struct batch *batch = pass->batch;
    struct batch_description *description = &pass->chunk.description;
    if (pass_is_chunked(pass)) {
        chunk_segments_describe(batch, pass->chunk.first_row, description, lists);
        return NULL;
    }
    struct list row_segments = list_add(lists, (size_t)description->rows, sizeof(int32_t));
    struct list list =
        add_copy(lists, batch->segments, batch->segment_count, description->segment_count, sizeof(struct segment));
    struct segment *segments = list.host;
    description->row_segments = row_segments.device;
    description->segments = list.device;
    if (!segments)
        return NULL;
    segments_index(segments, batch->segment_count, row_segments.host);
    for (int i = batch->segment_count; i < description->segment_count; i++)
        segments[i] = (struct segment){batch->rows, .parent = -1};
    for (int row = batch->rows; row < description->rows; row++)
        ((int32_t *)row_segments.host)[row] = -1;
    return segments;
}

/* Adds the page tables, after a second copy of the segments for layers with a sliding window. The tables come after
 * all lists that a graph points at, since their sizes vary between batches with the same counts. */
static void add_pages(struct pass *pass, struct segment *segments, struct list_writer *lists)
{
    const struct batch *batch = pass->batch;
    int count = batch->window_pages ? pass->chunk.description.segment_count : 0;
    struct list windowed = add_copy(lists, segments, count, count, sizeof *segments);
    pass->chunk.window_description = pass->chunk.description;
    if (batch->window_pages)
        pass->chunk.window_description.segments = windowed.device;
    for (int i = 0; batch->paged && i < batch->segment_count; i++) {
        add_page_table(batch, i, batch->segments[i].pages, segments, lists);
        if (batch->window_pages)
            add_page_table(batch, i, batch->window_pages[i], windowed.host, lists);
    }
}

/* Adds the outputs' penalties, and returns their host address for `add_penalty_lists`. */
static struct row_penalties *add_penalties(struct pass *pass, struct list_writer *lists)
{
    const struct batch *batch = pass->batch;
    struct unembedding *out = &pass->unembedding;
    struct list list =
        add_copy(lists, batch->penalties, batch->output_count, out->output_count, sizeof *out->penalties);
    out->penalties = list.device;
    return list.host;
}

/* Adds the lists of the outputs' penalties, and points their copies in `rows` at them. Like the page tables, they come
 * last. The completions of one prompt are neighbours, and share two of the three lists. */
static void add_penalty_lists(const struct batch *batch, struct row_penalties *rows, struct list_writer *lists)
{
    size_t start = lists->host.used;
    struct row_penalties last = {0}, copy = {0};
    for (int i = 0; i < batch->output_count; i++) {
        struct row_penalties row = batch->penalties[i];
        if (!row_has_penalties(&row))
            continue;
        if (row.biases != last.biases)
            copy.biases = add_copy(lists, row.biases, row.bias_count, row.bias_count, sizeof *row.biases).device;
        if (row.prompt_tokens != last.prompt_tokens)
            copy.prompt_tokens =
                add_copy(lists, row.prompt_tokens, row.prompt_count, row.prompt_count, sizeof(int32_t)).device;
        last = row;
        row.biases = copy.biases;
        row.prompt_tokens = copy.prompt_tokens;
        row.completion_tokens = add_copy(lists, row.completion_tokens, row.completion_count, row.completion_count,
                                         sizeof *row.completion_tokens)
                                    .device;
        if (rows)
            rows[i] = row;
    }
    /* The lists grow with nearly every step, and a pass buffer that grows loses its graphs. So they are measured as a
     * power of two, of which only the part in use is uploaded. */
    int size = (int)(lists->host.used - start);
    if (!rows)
        (void)list_add(lists, (size_t)(next_power_of_two(MAX(size, MIN_PENALTY_LISTS)) - size), 1);
}

/* The frequencies follow time, row and column in turn, until the row's and the column's sections are used up. */
static const int32_t *add_rope_axes(const struct vision_config *vision, struct list_writer *lists)
{
    struct list axes = list_add(lists, MAX_HEAD_SIZE / 2, sizeof(int32_t));
    for (int i = 0; axes.host && i < MAX_HEAD_SIZE / 2; i++)
        ((int32_t *)axes.host)[i] = i / ROPE_AXES < vision->rope_sections[i % ROPE_AXES] ? i % ROPE_AXES : 0;
    return axes.device;
}

void description_write_batch(struct pass *pass, struct list_writer *lists)
{
    const struct model *model = pass->model;
    for (int block = 0; block < model->config.block_count; block++) {
        int count = model->shard.blocks[block].rope.size / 2;
        pass->rope_frequencies[block] =
            add_copy(lists, model->rope_frequencies[block], count, count, sizeof(float)).device;
    }
    if (pass->batch->rotary_positions)
        pass->rope_axes = add_rope_axes(&model->config.vision, lists);
    pass->scan_cuts = scan_ranges_find_cuts(pass->batch, lists);
    if (shard_is_last_stage(&model->shard))
        add_outputs(pass, lists);
}

/* Adds the current row chunk's part of a list that has `width` entries for each of the batch's rows. */
static const int32_t *add_rows(const struct pass *pass, const int32_t *all, size_t width, struct list_writer *lists)
{
    int first = pass->chunk.first_row, rows = pass->chunk.description.rows;
    return add_copy(lists, lists->host.base ? all + (size_t)first * width : NULL, MIN(rows, pass->batch->rows - first),
                    rows, width * sizeof *all)
        .device;
}

void description_write_chunk(struct pass *pass, int index, struct list_writer *lists)
{
    const struct model *model = pass->model;
    const struct batch *batch = pass->batch;
    struct row_chunk *chunk = &pass->chunk;
    chunk->index = index;
    chunk->first_row = index * pass->chunk_rows;
    int rows = MIN(pass->chunk_rows, batch->rows - chunk->first_row); /* without padding */
    if (pass_is_chunked(pass))
        chunk->description.rows = rows;
    chunk->description.tokens = add_rows(pass, batch->tokens, 1, lists);
    chunk->description.positions = add_rows(pass, batch->positions, 1, lists);
    chunk->rotary_positions = batch->rotary_positions ? add_rows(pass, batch->rotary_positions, ROPE_AXES, lists)
                                                      : chunk->description.positions;
    chunk->ngram_embeddings = ngram_embeddings_describe(pass, lists);
    chunk->spans = add_spans(pass, NULL, rows, lists); /* a chunked batch has one adapter, so its chunks are alike */
    if (shard_cache(&model->config, &model->shard).state_floats > 0)
        chunk->recurrence =
            scan_ranges_describe(batch, pass->scan_cuts, chunk->first_row, chunk->description.rows - rows, lists);
    bool penalizes = batch->penalties && shard_is_last_stage(&model->shard);
    struct row_penalties *penalties = penalizes ? add_penalties(pass, lists) : NULL;
    add_pages(pass, add_segments(pass, lists), lists);
    if (penalizes)
        add_penalty_lists(batch, penalties, lists);
}
