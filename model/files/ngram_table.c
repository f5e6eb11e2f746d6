#include "model/files/ngram_table.h"

#include "base/log.h"
#include "base/memory.h"
#include "base/text.h"
#include "model/files/load_plan.h"
#include "model/files/stored_matrix.h"
#include "model/files/tensor_names.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define CACHE_LINE 64

struct table {
    struct ngram_hash hash;
    const struct planned_tensor *parts;
};

/* A file that holds parts of tables. */
struct watched_file {
    const char *path;
    int descriptor;
    struct stat status; /* when it was opened */
};

struct ngram_tables {
    struct safetensors *files; /* NULL for random weights */
    struct load_plan plan;     /* lists the parts of all tables */
    struct table each[MAX_NGRAM_TABLES];
    struct watched_file *watched;
    size_t watched_count;
};

/* transformers takes these constants from the files if they are there, so they must not differ from ours. */
static bool check_constants(const struct load_plan *plan, int layer, int block, const struct ngram_hash *hash,
                            struct error *err)
{
    const struct {
        const char *name;
        const int64_t *values;
        int count;
    } lists[] = {
        {"layer_multipliers", hash->multipliers, hash->settings.size},
        {"ngram_heads_vocab_sizes", hash->head_rows, ngram_heads(&hash->settings)},
        {"ngram_heads_offsets", hash->first_rows, ngram_heads(&hash->settings)},
    };
    for (size_t i = 0; plan->files && i < COUNT_OF(lists); i++) {
        struct tensor_name name =
            tensor_name_within(plan->config, plan->prefixes, layer, block, "ple_embedding.", lists[i].name);
        struct stored_tensor stored = {0, (size_t)lists[i].count};
        if (!safetensors_has(plan->files, name.text))
            continue;
        if (!safetensors_read(plan->files, name.text, (struct stored_types){1 << STORED_I64, "int64"}, &stored, err))
            return false;
        if (memcmp(stored.data, lists[i].values, stored.columns * sizeof(int64_t)) != 0)
            return fail(err, ERROR_USER,
                        "%s: %s is not what follows from the seed, vocab_size and ngram_vocab_size_base of config.json",
                        stored.path, name.text);
    }
    return true;
}

static bool find_tables(struct ngram_tables *tables, struct error *err)
{
    const struct load_plan *plan = &tables->plan;
    const struct planned_tensor *part = load_plan_begin(plan);
    int block = shard_ngram_block(plan->config, plan->shard);
    for (int layer = 0, count = 0; layer < plan->config->layers; layer++) {
        if (!config_has(plan->config, layer, block))
            continue;
        struct table *table = &tables->each[count];
        table->hash = ngram_hash_make(&plan->shard->blocks[block].ngrams, plan->config->vocab_size, count++);
        table->parts = part;
        part += CEIL_DIV(table->hash.rows, table->hash.part_rows);
        if (!check_constants(plan, layer, block, &table->hash, err))
            return false;
    }
    return true;
}

static bool watch_file(struct ngram_tables *tables, const char *path, struct error *err)
{
    for (size_t i = 0; i < tables->watched_count; i++)
        if (text_equal(tables->watched[i].path, path))
            return true;
    struct watched_file *file = &tables->watched[tables->watched_count];
    *file = (struct watched_file){path, open(path, O_RDONLY | O_CLOEXEC)};
    tables->watched_count += file->descriptor >= 0;
    return (file->descriptor >= 0 && fstat(file->descriptor, &file->status) == 0) ||
           fail_errno(err, "cannot read %s", path);
}

/* Otherwise each row that is not in memory would be read together with up to megabytes of its neighbours. */
static void turn_off_readahead(const struct planned_tensor *part)
{
    const uint8_t *start = source_output(&part->source, 0);
    size_t before = (uintptr_t)start % (size_t)sysconf(_SC_PAGESIZE);
    (void)madvise((void *)(start - before), before + (size_t)part->shape.outputs * part->source.row_bytes, MADV_RANDOM);
}

static bool prepare_files(struct ngram_tables *tables, uint64_t version, struct error *err)
{
    const struct planned_tensor *first = load_plan_begin(&tables->plan), *end = load_plan_end(&tables->plan);
    tables->watched = memory_new((size_t)(end - first), sizeof *tables->watched, err);
    bool ok = tables->watched != NULL;
    for (const struct planned_tensor *part = first; ok && part < end; part++) {
        turn_off_readahead(part);
        ok = watch_file(tables, safetensors_path(tables->files, safetensors_name_at(tables->files, part->source.data)),
                        err);
    }
    return ok && safetensors_check_version(tables->files, version, err);
}

struct ngram_tables *ngram_tables_open(const struct weights_source *source, const struct model_identity *identity,
                                       const struct shard *shard, struct error *err)
{
    struct ngram_tables *tables = memory_new(1, sizeof *tables, err);
    if (!tables)
        return NULL;
    tables->files = source->random_weights ? NULL : safetensors_open(source->directory, err);
    tables->plan = (struct load_plan){tables->files, &identity->config, shard};
    if ((tables->files || source->random_weights) && load_plan_list_ngram_tables(&tables->plan, err) &&
        find_tables(tables, err) && (!tables->files || prepare_files(tables, identity->files_version, err)))
        return tables;
    ngram_tables_close(tables);
    return NULL;
}

void ngram_tables_close(struct ngram_tables *tables)
{
    if (!tables)
        return;
    for (size_t i = 0; i < tables->watched_count; i++)
        close(tables->watched[i].descriptor);
    free(tables->watched);
    load_plan_free(&tables->plan);
    safetensors_close(tables->files);
    free(tables);
}

bool ngram_tables_are_intact(const struct ngram_tables *tables)
{
    for (size_t i = 0; i < tables->watched_count; i++) {
        const struct stat *before = &tables->watched[i].status;
        struct stat now;
        if (fstat(tables->watched[i].descriptor, &now) != 0 || now.st_size != before->st_size ||
            now.st_mtim.tv_sec != before->st_mtim.tv_sec || now.st_mtim.tv_nsec != before->st_mtim.tv_nsec) {
            log_warning("%s has changed, and n-gram embeddings are read from it", tables->watched[i].path);
            return false;
        }
    }
    return true;
}

static void copy_row(const struct planned_tensor *part, size_t row, enum dtype dtype, void *out)
{
    size_t width = (size_t)part->shape.inputs;
    if (part->source.data && source_has_rows_of(&part->source, dtype)) {
        memcpy(out, source_output(&part->source, row), width * dtype_size(dtype));
        return;
    }
    float values[width];
    if (part->source.data)
        stored_matrix_read_row(&part->source, row, width, values);
    for (size_t i = 0; !part->source.data && i < width; i++)
        values[i] = load_plan_read_element(part, row, i);
    if (dtype == DTYPE_F32)
        memcpy(out, values, sizeof values);
    for (size_t i = 0; dtype != DTYPE_F32 && i < width; i++)
        ((uint16_t *)out)[i] = bf16_from_float(values[i]);
}

/* Hardly any row is in the processor's caches, so all heads' rows are requested before the first is copied. */
void ngram_tables_look_up(const struct ngram_tables *tables, int table, const int32_t tokens[MAX_NGRAM_SIZE],
                          enum dtype dtype, void *out)
{
    const struct ngram_hash *hash = &tables->each[table].hash;
    const struct planned_tensor *parts = tables->each[table].parts;
    int rows[MAX_NGRAM_HEADS], heads = ngram_heads(&hash->settings);
    ngram_hash_rows(hash, tokens, rows);
    for (int head = 0; tables->files && head < heads; head++) {
        const struct matrix_source *source = &parts[rows[head] / hash->part_rows].source;
        for (size_t i = 0; i < source->row_bytes; i += CACHE_LINE)
            __builtin_prefetch(source_output(source, (size_t)(rows[head] % hash->part_rows)) + i);
    }
    for (int head = 0; head < heads; head++)
        copy_row(&parts[rows[head] / hash->part_rows], (size_t)(rows[head] % hash->part_rows), dtype,
                 (char *)out + (size_t)head * (size_t)parts->shape.inputs * dtype_size(dtype));
}
