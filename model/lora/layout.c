#include "model/lora/layout.h"

#include <string.h>

bool lora_check(const struct lora_config *config, struct error *err)
{
    if (config->rank < 1 || config->rank > LORA_MAX_RANK)
        return fail(err, ERROR_USER, "the LoRA rank must be from 1 to %d, not %d", LORA_MAX_RANK, config->rank);
    return config->train_attention || config->train_mlp || config->train_unembed ||
           fail(err, ERROR_USER, "at least one of train_attn, train_mlp and train_unembed must be true");
}

bool lora_trains(const struct lora_config *config, const struct tensor_spec *tensor)
{
    return (tensor->lora == LORA_ATTENTION && config->train_attention) ||
           (tensor->lora == LORA_MLP && config->train_mlp) || (tensor->lora == LORA_UNEMBED && config->train_unembed);
}

bool lora_next_projection(const struct model_config *model, const struct shard *shard, const struct lora_config *config,
                          struct tensor_cursor *cursor)
{
    while (shard_next_tensor(model, shard, cursor))
        if (lora_trains(config, cursor->spec))
            return true;
    return false;
}

struct factor_shape lora_shape(const struct tensor_spec *projection, bool is_b)
{
    bool per_expert = projection->experts > 0 && is_b != projection->row_parallel;
    return (struct factor_shape){per_expert ? (size_t)projection->experts : 1,
                                 (size_t)(is_b ? projection->outputs : projection->inputs)};
}

static size_t factor_floats(const struct lora_config *config, struct factor_shape shape)
{
    return shape.copies * (size_t)config->rank * shape.width;
}

static size_t projection_floats(const struct lora_config *config, const struct tensor_spec *projection)
{
    return factor_floats(config, lora_shape(projection, false)) + factor_floats(config, lora_shape(projection, true));
}

/* Returns the number of parameters in the layers before `end`. */
static size_t count_before(const struct model_config *model, const struct lora_config *config, int end)
{
    struct shard whole = config_unsharded(model);
    size_t count = 0;
    for (struct tensor_cursor at = {0}; lora_next_projection(model, &whole, config, &at) && at.layer < end;)
        count += projection_floats(config, at.spec);
    return count;
}

size_t lora_parameter_count(const struct model_config *model, const struct lora_config *config)
{
    return count_before(model, config, model->layers + 1);
}

/* Returns a factor with the slice that a rank computes with. Only its shape and its slice are set. */
static struct lora_matrix used_slice(const struct tensor_spec *projection, bool is_b)
{
    struct factor_shape whole = lora_shape(projection, is_b);
    return (struct lora_matrix){.whole = whole,
                                .copies = whole.copies > 1 ? projection->local_experts : range_whole(1),
                                .columns = is_b ? projection->shard.outputs : projection->shard.inputs};
}

static struct factor_shape slice_shape(const struct lora_matrix *matrix)
{
    return (struct factor_shape){(size_t)matrix->copies.count, (size_t)matrix->columns.count};
}

/* The floats of each factor that the ranks of a stage compute with, added up. That is more than a factor has if, and
 * only if, it is shared. */
struct usage {
    size_t floats[MAX_BLOCKS][MAX_BLOCK_TENSORS][2];
};

static void measure_usage(const struct model_config *model, const struct lora_config *config, int stage_size,
                          struct usage *out)
{
    *out = (struct usage){0};
    for (int rank = 0; rank < stage_size; rank++) {
        struct shard shard = config_shard(model, rank, stage_size, 1);
        for (int block = 0; block < model->block_count; block++) {
            for (int i = 0; i < 2 * shard.blocks[block].tensor_count; i++) {
                struct lora_matrix used = used_slice(&shard.blocks[block].tensors[i / 2], i % 2);
                out->floats[block][i / 2][i % 2] += factor_floats(config, slice_shape(&used));
            }
        }
    }
}

/* Returns a factor with the slice that a rank holds. Where it begins, in the file and in the array, is not set. */
static struct lora_matrix held_slice(const struct lora_config *config, const struct usage *usage,
                                     const struct tensor_cursor *at, bool is_b)
{
    struct lora_matrix used = used_slice(at->spec, is_b);
    struct lora_matrix matrix = {at->layer,    at->block,  at->index,   is_b,
                                 MATRIX_SPLIT, used.whole, used.copies, used.columns};
    matrix.in_file.count = factor_floats(config, matrix.whole);
    if (usage->floats[at->block][at->index][is_b] > matrix.in_file.count) {
        matrix.kind = MATRIX_SHARED;
        matrix.copies = range_whole((int)matrix.whole.copies);
        matrix.columns = range_whole((int)matrix.whole.width);
    }
    matrix.held.count = factor_floats(config, slice_shape(&matrix));
    return matrix;
}

size_t lora_largest_share(const struct model_config *model, const struct lora_config *config, int ranks, int stages)
{
    struct usage usage;
    measure_usage(model, config, ranks / stages, &usage);
    size_t largest = 0;
    for (int rank = 0; rank < ranks; rank++) {
        struct shard shard = config_shard(model, rank, ranks, stages);
        size_t count = 0;
        for (struct tensor_cursor at = {0}; lora_next_projection(model, &shard, config, &at);)
            for (int is_b = 0; is_b <= 1; is_b++)
                count += held_slice(config, &usage, &at, is_b).held.count;
        largest = MAX(largest, count);
    }
    return largest;
}

void lora_visit_slices(const struct model_config *model, const struct lora_config *config, int stage_size,
                       void (*visit)(void *context, const struct lora_matrix *matrix), void *context)
{
    struct usage usage;
    measure_usage(model, config, stage_size, &usage);
    for (int rank = 0; rank < stage_size; rank++) {
        struct shard shard = config_shard(model, rank, stage_size, 1);
        for (int block = 0; block < model->block_count; block++) {
            for (int i = 0; i < 2 * shard.blocks[block].tensor_count; i++) {
                struct tensor_cursor at = {.block = block, .index = i / 2, .spec = &shard.blocks[block].tensors[i / 2]};
                if (!at.spec->name || !lora_trains(config, at.spec))
                    continue;
                struct lora_matrix matrix = held_slice(config, &usage, &at, i % 2);
                visit(context, &matrix);
            }
        }
    }
}

/* Appends the slices of one kind to the rank's array. */
static void place_matrices(struct lora_layout *layout, enum matrix_kind kind)
{
    for (struct lora_matrix *matrix = layout->matrices; matrix < layout->matrices + layout->matrix_count; matrix++) {
        if (matrix->kind != kind)
            continue;
        matrix->held.first = layout->count;
        layout->count += matrix->held.count;
    }
}

bool lora_layout_make(const struct model_config *model, const struct lora_config *config, const struct shard *shard,
                      struct arena *arena, struct lora_layout *out, struct error *err)
{
    *out = (struct lora_layout){config->rank, .file_count = lora_parameter_count(model, config)};
    for (struct tensor_cursor at = {0}; lora_next_projection(model, shard, config, &at);)
        out->matrix_count += 2;
    struct lora_matrix *matrix = out->matrices = arena_new(arena, (size_t)out->matrix_count, sizeof *matrix, err);
    if (!matrix)
        return false;

    struct usage usage;
    measure_usage(model, config, shard->ranks, &usage);
    size_t in_file = count_before(model, config, shard->layers.first);
    for (struct tensor_cursor at = {0}; lora_next_projection(model, shard, config, &at);) {
        for (int is_b = 0; is_b <= 1; is_b++, matrix++) {
            *matrix = held_slice(config, &usage, &at, is_b);
            matrix->in_file.first = in_file;
            in_file += matrix->in_file.count;
        }
    }
    place_matrices(out, MATRIX_SPLIT);
    out->split_count = out->count;
    place_matrices(out, MATRIX_SHARED);
    out->owned_count = shard->rank == 0 ? out->count : out->split_count;
    return true;
}

/* Below, a factor's rows are numbered through all its copies. */
static size_t first_row(const struct lora_layout *layout, const struct lora_matrix *matrix)
{
    return (size_t)matrix->copies.first * (size_t)layout->lora_rank;
}

size_t lora_layout_whole_index(const struct lora_layout *layout, const struct lora_matrix *matrix, size_t element)
{
    size_t columns = (size_t)matrix->columns.count, row = first_row(layout, matrix) + element / columns;
    return row * matrix->whole.width + (size_t)matrix->columns.first + element % columns;
}

/* Returns how many elements of the slice lie before a position in the file. */
static size_t held_before(const struct lora_layout *layout, const struct lora_matrix *matrix, size_t position)
{
    size_t slice_start = matrix->in_file.first + first_row(layout, matrix) * matrix->whole.width;
    size_t offset = position - MIN(slice_start + (size_t)matrix->columns.first, position);
    size_t columns = (size_t)matrix->columns.count, width = matrix->whole.width;
    return MIN(offset / width * columns + MIN(offset % width, columns), matrix->held.count);
}

/* A part of a piece that lies within one row of a slice. It is also the iterator of next_part, and is zeroed to start.
 */
struct row_part {
    const struct lora_matrix *matrix;
    size_t first, count; /* elements of the slice */
    size_t end;          /* of all the elements that the slice has in the window */
    size_t in_window;    /* the index of the first element there */
};

/* Returns the first matrix that ends after a position in the file, or the end of the list. */
static const struct lora_matrix *find_matrix(const struct lora_layout *layout, size_t position)
{
    int low = 0, high = layout->matrix_count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (layout->matrices[middle].in_file.first + layout->matrices[middle].in_file.count > position)
            high = middle;
        else
            low = middle + 1;
    }
    return layout->matrices + low;
}

static bool next_part(const struct lora_layout *layout, enum matrix_kind kind, struct parameter_range window,
                      struct row_part *part)
{
    size_t window_end = window.first + window.count;
    for (part->first += part->count; part->first == part->end;) {
        part->matrix = part->matrix ? part->matrix + 1 : find_matrix(layout, window.first);
        if (part->matrix == layout->matrices + layout->matrix_count || part->matrix->in_file.first >= window_end)
            return false;
        if (part->matrix->kind == kind && part->matrix->held.first < layout->owned_count) {
            part->first = held_before(layout, part->matrix, window.first);
            part->end = held_before(layout, part->matrix, window_end);
        }
    }
    size_t columns = (size_t)part->matrix->columns.count;
    part->count = MIN(part->end - part->first, columns - part->first % columns);
    part->in_window =
        part->matrix->in_file.first + lora_layout_whole_index(layout, part->matrix, part->first) - window.first;
    return true;
}

struct parameter_range lora_layout_piece(const struct lora_layout *layout, enum matrix_kind kind,
                                         struct parameter_range window)
{
    struct parameter_range piece = {0};
    for (struct row_part part = {0}; next_part(layout, kind, window, &part); piece.count += part.count)
        if (piece.count == 0)
            piece.first = part.matrix->held.first + part.first;
    return piece;
}

void lora_layout_gather(const struct lora_layout *layout, enum matrix_kind kind, struct parameter_range window,
                        const float *values, float *piece)
{
    for (struct row_part part = {0}; next_part(layout, kind, window, &part); piece += part.count)
        memcpy(piece, values + part.in_window, part.count * sizeof *piece);
}

void lora_layout_scatter(const struct lora_layout *layout, enum matrix_kind kind, struct parameter_range window,
                         float *values, const float *piece)
{
    for (struct row_part part = {0}; next_part(layout, kind, window, &part); piece += part.count)
        memcpy(values + part.in_window, piece, part.count * sizeof *piece);
}
