#include "engine/head/files/uploads.h"

#include "base/secret.h"
#include "base/text.h"
#include "engine/head/groups/admission.h"
#include "model/json_file.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

#define MANIFEST "announcement.json"
#define MANIFEST_FORMAT "{ss ss ss si sb sb sb}"
#define MAX_OPEN_UPLOADS 64 /* of one tenant */

bool uploads_file_path(struct engine *engine, const char *id, const char *name, char out[PATH_MAX], struct error *err)
{
    return file_path(out, err, "%s/uploads/%s/%s", store_directory(engine->store), id, name);
}

static bool belongs_to(const char *folder, const struct tenant *tenant)
{
    struct error ignored;
    json_t *manifest = json_file_read(folder, MANIFEST, &ignored);
    bool belongs = text_equal(json_string_value(json_object_get(manifest, "tenant")), tenant->name);
    json_decref(manifest);
    return belongs;
}

/* Removes the expired uploads, and returns how many of the tenant's are left. `tenant` may be NULL. */
static int sweep(struct engine *engine, const struct tenant *tenant)
{
    char path[PATH_MAX];
    struct error ignored;
    int left = 0;
    DIR *folder = uploads_file_path(engine, "", "", path, &ignored) ? opendir(path) : NULL;
    for (struct dirent *entry; folder && (entry = readdir(folder));) {
        struct stat status;
        if (entry->d_name[0] == '.' || !uploads_file_path(engine, entry->d_name, "", path, &ignored))
            continue;
        if (stat(path, &status) == 0 && time(NULL) - status.st_mtime > (time_t)2 * UPLOAD_SECONDS)
            file_remove_tree(path);
        else
            left += tenant && belongs_to(path, tenant);
    }
    if (folder)
        closedir(folder);
    return left;
}

void uploads_sweep(struct engine *engine)
{
    (void)sweep(engine, NULL);
}

bool uploads_start(struct engine *engine, const struct tenant *tenant, const char *base_model,
                   const struct lora_config *lora, const char *project, struct upload *out, struct error *err)
{
    const struct group *group =
        lora_check(lora, err) ? admission_choose_group(engine, &(struct group_constraints){.model = base_model}, err)
                              : NULL;
    if (!group)
        return false;
    if (sweep(engine, tenant) >= MAX_OPEN_UPLOADS)
        return fail(err, ERROR_USER, "this key has started %d uploads and not finished them: try again later",
                    MAX_OPEN_UPLOADS);
    text_copy(out->id, sizeof out->id, secret_hex(UPLOAD_ID_SIZE / 2).text);
    out->max_file_size = lora_parameter_count(&group->model->config, lora) * sizeof(float) + 16 * MIB;
    json_t *manifest = json_pack(MANIFEST_FORMAT, "tenant", tenant->name, "base_model", base_model, "project",
                                 project ? project : "", "rank", lora->rank, "attention", lora->train_attention, "mlp",
                                 lora->train_mlp, "unembed", lora->train_unembed);
    char path[PATH_MAX], *text = manifest ? json_dumps(manifest, 0) : NULL;
    bool ok = (text || fail(err, ERROR_SERVER, "out of memory")) && uploads_file_path(engine, out->id, "", path, err) &&
              file_make_directory(path, 0700, err) && uploads_file_path(engine, out->id, MANIFEST, path, err) &&
              file_write(path, text, 0600, err);
    json_decref(manifest);
    free(text);
    return ok;
}

static bool write_factors(const struct safetensors *file, const struct model_config *model,
                          const struct lora_config *lora, float scale, struct adapter_writer *writer, struct error *err)
{
    struct buffer floats = {0};
    size_t count = 0;
    bool ok = true;
    for (struct peft_factor factor = {0}; ok && peft_next_factor(model, lora, &factor); count++) {
        floats.size = 0;
        ok = buffer_extend(&floats, peft_factor_floats(&factor) * sizeof(float), err) &&
             peft_import_factor(file, &factor, scale, (float *)floats.data, err);
        if (ok)
            adapter_writer_add(writer, floats.data, floats.size);
    }
    buffer_free(&floats);
    return ok && (safetensors_count(file) == count ||
                  fail(err, ERROR_USER, PEFT_WEIGHTS " has %zu tensors, and lora_config accounts for only %zu",
                       safetensors_count(file), count));
}

/* Converts the upload to a new adapter file of the store, for which the caller must call files_unprotect. */
static bool convert(const struct group *group, const char *id, const struct run_record *run,
                    struct checkpoint_record *checkpoint, struct error *err)
{
    struct engine *engine = group->engine;
    char folder[PATH_MAX], weights[PATH_MAX];
    float scale;
    if (!uploads_file_path(engine, id, "", folder, err) || !uploads_file_path(engine, id, PEFT_WEIGHTS, weights, err) ||
        !peft_read_config(folder, &run->lora, &scale, err))
        return false;
    struct safetensors *file = safetensors_open_file(weights, err);
    if (!file)
        return false;
    struct adapter_header header = {1, lora_parameter_count(&group->model->config, &run->lora), 0, run->fingerprint,
                                    run->lora};
    struct adapter_writer writer;
    files_create(engine->store, run, checkpoint, &header, checkpoint->file, &writer, err);
    if (writer.open && !write_factors(file, &group->model->config, &run->lora, scale, &writer, err))
        adapter_writer_discard(&writer);
    bool ok = adapter_writer_commit(&writer);
    checkpoint->size = (int64_t)writer.size;
    safetensors_close(file);
    return ok;
}

static bool import_upload(struct engine *engine, const struct tenant *tenant, const char *id, json_t *manifest,
                          struct run_record *run, struct checkpoint_record *checkpoint, struct error *err)
{
    const char *owner, *base_model, *project;
    int trains[3];
    if (json_unpack(manifest, MANIFEST_FORMAT, "tenant", &owner, "base_model", &base_model, "project", &project, "rank",
                    &run->lora.rank, "attention", &trains[0], "mlp", &trains[1], "unembed", &trains[2]) != 0 ||
        !text_equal(owner, tenant->name))
        return fail(err, ERROR_NOT_FOUND, "the upload %.40s has expired, or never was", id);
    const struct group *group = admission_choose_group(engine, &(struct group_constraints){.model = base_model}, err);
    if (!group)
        return false;
    run->lora = (struct lora_config){run->lora.rank, trains[0], trains[1], trains[2]};
    run->fingerprint = group->model->fingerprint;
    run->token_budget = group->options->token_budget;
    text_copy(run->tenant, sizeof run->tenant, owner);
    text_copy(run->base_model, sizeof run->base_model, base_model);
    bool ok = convert(group, id, run, checkpoint, err) &&
              records_add_copy(engine->store, run, project, NULL, checkpoint, err);
    files_unprotect(engine->store, checkpoint->file);
    return ok;
}

bool uploads_finish(struct engine *engine, const struct tenant *tenant, const char *id, char path[CHECKPOINT_PATH_SIZE],
                    struct error *err)
{
    struct run_record run = {0};
    struct checkpoint_record checkpoint = {.kind = CHECKPOINT_EXTERNAL};
    char folder[PATH_MAX];
    bool well_formed = strlen(id) == UPLOAD_ID_SIZE - 1 && !id[strspn(id, "0123456789abcdef")];
    text_format(run.id, sizeof run.id, "%s:upload:0", id);
    text_format(path, CHECKPOINT_PATH_SIZE, "tinker://%s/%s/upload", run.id, checkpoint_folders[checkpoint.kind]);
    if (records_find_checkpoint(engine->store, tenant->name, path, &checkpoint, &run, err))
        return true;
    text_copy(checkpoint.path, sizeof checkpoint.path, path);
    json_t *manifest =
        well_formed && uploads_file_path(engine, id, "", folder, err) ? json_file_read(folder, MANIFEST, err) : NULL;
    bool ok = import_upload(engine, tenant, id, manifest, &run, &checkpoint, err);
    if (ok)
        file_remove_tree(folder);
    json_decref(manifest);
    return ok;
}
