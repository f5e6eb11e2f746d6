/* The routes that upload an adapter. The client starts an upload with its API key and gets a signed URL for each of the
 * two files. It puts each file to its URL, and then finishes the upload, which makes a checkpoint. */
#include "engine/head/files/uploads.h"

#include "api/codec/fields.h"
#include "api/routes/routes.h"
#include "api/signed_url.h"
#include "base/json.h"
#include "base/text.h"

#include <stdlib.h>
#include <time.h>

#define MAX_CONFIG_SIZE MIB

/* The subject of an upload URL is "MAX_FILE_SIZE UPLOAD_ID". */
bool route_start_upload(struct http_request *request, struct error *err)
{
    const char *base_model = http_required_text(request, "base_model", err), *project = NULL;
    struct lora_config lora;
    struct upload upload;
    if (!base_model || !route_read_lora(request->json, &lora, err) ||
        !field_name(request->json, "destination_project_id", FIELD_MAX_PROJECT, &project, err) ||
        !uploads_start(request->engine, request->tenant, base_model, &lora, project, &upload, err))
        return false;
    char subject[SIGNED_SUBJECT_SIZE];
    text_format(subject, sizeof subject, "%zu %s", upload.max_file_size, upload.id);
    int64_t expires = time(NULL) + UPLOAD_SECONDS;
    json_t *urls =
        json_pack("{s{ss s{}} s{ss s{}}}", PEFT_CONFIG, "url",
                  signed_url_make(request, "upload", subject, expires, PEFT_CONFIG, err), "headers", PEFT_WEIGHTS,
                  "url", signed_url_make(request, "upload", subject, expires, PEFT_WEIGHTS, err), "headers");
    return http_respond_json(
        request, 200, json_pack("{ss so so}", "upload_id", upload.id, "urls_v2", urls, "expires", json_time(expires)),
        err);
}

/* Runs before the body is read: checks the signed URL, and names the file that the body is written to. */
bool route_begin_upload_file(struct http_request *request, struct error *err)
{
    char subject[SIGNED_SUBJECT_SIZE], path[PATH_MAX], *id;
    const char *name = request->path_parameters[1];
    if (!signed_url_check(request, "upload", request->path_parameters[0], subject, err))
        return false;
    size_t max_size = strtoull(subject, &id, 10);
    request->max_body_size = text_equal(name, PEFT_WEIGHTS) ? max_size : MAX_CONFIG_SIZE;
    if (!text_equal(name, PEFT_WEIGHTS) && !text_equal(name, PEFT_CONFIG))
        return fail(err, ERROR_NOT_FOUND, "an upload has only " PEFT_CONFIG " and " PEFT_WEIGHTS);
    request->upload_path = uploads_file_path(request->engine, id + 1, name, path, err)
                               ? arena_copy_text(&request->arena, path, err)
                               : NULL;
    return request->upload_path != NULL;
}

bool route_upload_file(struct http_request *request, struct error *err)
{
    struct atomic_file *file = request->upload;
    request->upload = NULL;
    return atomic_file_commit(file, err) && http_respond_empty(request, err);
}

bool route_finish_upload(struct http_request *request, struct error *err)
{
    const char *id = http_required_text(request, "upload_id", err);
    char path[CHECKPOINT_PATH_SIZE];
    return id && uploads_finish(request->engine, request->tenant, id, path, err) &&
           http_respond_json(request, 200, json_pack("{ss}", "tinker_path", path), err);
}
