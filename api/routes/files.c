/* Downloads and uploads of adapters, by signed URL. */
#include "api/codec/fields.h"
#include "api/links.h"
#include "api/routes/routes.h"
#include "base/json.h"
#include "base/text.h"
#include "engine/head/files/downloads.h"
#include "engine/head/files/uploads.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

/* A link names the checkpoint's file as well as its path, so it ends when that is overwritten. */
static bool describe_checkpoint(struct exchange *exchange, char subject[LINK_SUBJECT_SIZE], bool *encrypted,
                                struct error *err)
{
    char path[CHECKPOINT_PATH_SIZE];
    struct checkpoint_record checkpoint;
    struct run_record run;
    route_checkpoint_path(exchange, path);
    if (!records_find_checkpoint(engine_store(exchange->engine), exchange->tenant->name, path, &checkpoint, &run, err))
        return false;
    text_format(subject, LINK_SUBJECT_SIZE, "%s %s", checkpoint.file, path);
    *encrypted = checkpoint.recipients[0];
    return true;
}

bool route_file_urls(struct exchange *exchange, struct error *err)
{
    char subject[LINK_SUBJECT_SIZE];
    bool encrypted;
    if (!describe_checkpoint(exchange, subject, &encrypted, err))
        return false;
    int64_t expires = time(NULL) + LINK_SECONDS;
    const char *config = encrypted ? PEFT_CONFIG ENCRYPTED_SUFFIX : PEFT_CONFIG,
               *weights = encrypted ? PEFT_WEIGHTS ENCRYPTED_SUFFIX : PEFT_WEIGHTS;
    return exchange_respond(exchange, 200,
                            json_pack("{s{ss ss} so}", "urls", config,
                                      links_make(exchange, "download", subject, expires, config, err), weights,
                                      links_make(exchange, "download", subject, expires, weights, err), "expires",
                                      json_time(expires)),
                            err);
}

/* Every SDK that has this route takes a redirection. */
bool route_archive_url(struct exchange *exchange, struct error *err)
{
    char subject[LINK_SUBJECT_SIZE];
    bool encrypted;
    int64_t expires = time(NULL) + LINK_SECONDS;
    if (!describe_checkpoint(exchange, subject, &encrypted, err))
        return false;
    if (encrypted)
        return fail(err, ERROR_USER, "the checkpoint is encrypted, and can only be downloaded file by file");
    exchange->location = links_make(exchange, "download", subject, expires, ARCHIVE_NAME, err);
    return exchange_respond(exchange, 302,
                            json_pack("{ss so}", "url", exchange->location, "expires", json_time(expires)), err);
}

bool route_download(struct exchange *exchange, struct error *err)
{
    char subject[LINK_SUBJECT_SIZE], *path = subject;
    struct checkpoint_record checkpoint;
    struct run_record run;
    if (!links_check(exchange, "download", exchange->parameters[0], subject, err))
        return false;
    const char *file = strsep(&path, " ");
    if (!records_find_checkpoint(engine_store(exchange->engine), NULL, path, &checkpoint, &run, err))
        return false;
    if (!text_equal(checkpoint.file, file))
        return fail(err, ERROR_NOT_FOUND, "%s has been overwritten since this link was made", path);
    exchange->download = downloads_open(exchange->engine, &checkpoint, &run, exchange->parameters[1], err);
    exchange->status = exchange->download ? 200 : 0;
    exchange->content_type = "application/octet-stream";
    return exchange->download != NULL;
}

bool route_start_upload(struct exchange *exchange, struct error *err)
{
    const char *base_model = exchange_text(exchange, "base_model", err), *project = NULL;
    struct lora_config lora;
    struct upload upload;
    if (!base_model || !route_read_lora(exchange->json, &lora, err) ||
        !field_text(exchange->json, "destination_project_id", &project, err) ||
        !uploads_start(exchange->engine, exchange->tenant, base_model, &lora, project, &upload, err))
        return false;
    char subject[LINK_SUBJECT_SIZE];
    text_format(subject, sizeof subject, "%zu %s", upload.largest_file, upload.id);
    int64_t expires = time(NULL) + UPLOAD_SECONDS;
    json_t *urls = json_pack(
        "{s{ss s{}} s{ss s{}}}", PEFT_CONFIG, "url", links_make(exchange, "upload", subject, expires, PEFT_CONFIG, err),
        "headers", PEFT_WEIGHTS, "url", links_make(exchange, "upload", subject, expires, PEFT_WEIGHTS, err), "headers");
    return exchange_respond(
        exchange, 200, json_pack("{ss so so}", "upload_id", upload.id, "urls_v2", urls, "expires", json_time(expires)),
        err);
}

bool route_begin_upload_file(struct exchange *exchange, struct error *err)
{
    char subject[LINK_SUBJECT_SIZE], path[PATH_MAX], *id;
    const char *name = exchange->parameters[1];
    if (!links_check(exchange, "upload", exchange->parameters[0], subject, err))
        return false;
    size_t largest = strtoull(subject, &id, 10);
    if (text_equal(name, PEFT_WEIGHTS))
        exchange->largest_body = largest;
    else if (!text_equal(name, PEFT_CONFIG))
        return fail(err, ERROR_NOT_FOUND, "an upload has only " PEFT_CONFIG " and " PEFT_WEIGHTS);
    struct atomic_file *draft = arena_new(&exchange->arena, 1, sizeof *draft, err);
    exchange->upload = draft && uploads_file_path(exchange->engine, id + 1, name, path, err) &&
                               atomic_file_open(draft, path, 0600, err)
                           ? draft
                           : NULL;
    return exchange->upload != NULL;
}

bool route_upload_file(struct exchange *exchange, struct error *err)
{
    struct atomic_file *draft = exchange->upload;
    exchange->upload = NULL;
    return atomic_file_commit(draft, err) && route_nothing(exchange, err);
}

bool route_finish_upload(struct exchange *exchange, struct error *err)
{
    const char *id = exchange_text(exchange, "upload_id", err);
    char path[CHECKPOINT_PATH_SIZE];
    return id && uploads_finish(exchange->engine, exchange->tenant, id, path, err) &&
           exchange_respond(exchange, 200, json_pack("{ss}", "tinker_path", path), err);
}
