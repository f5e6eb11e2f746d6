/* The routes that download a checkpoint. The client asks for signed URLs with its API key, and fetches them without. */
#include "engine/head/files/downloads.h"

#include "api/routes/routes.h"
#include "api/signed_url.h"
#include "base/json.h"
#include "base/text.h"

#include <string.h>
#include <time.h>

#define DOWNLOAD_URL_SECONDS 3600

/* Makes the subject of a download URL, "FILE PATH". It names the checkpoint's file as well as its tinker:// path, so
 * the URL stops working when the checkpoint is overwritten. */
static bool make_subject(struct http_request *request, char subject[SIGNED_SUBJECT_SIZE], bool *encrypted,
                         struct error *err)
{
    char path[CHECKPOINT_PATH_SIZE];
    struct checkpoint_record checkpoint;
    struct run_record run;
    route_checkpoint_path(request, path);
    if (!records_find_checkpoint(engine_store(request->engine), request->tenant->name, path, &checkpoint, &run, err))
        return false;
    text_format(subject, SIGNED_SUBJECT_SIZE, "%s %s", checkpoint.file, path);
    *encrypted = checkpoint.recipients[0];
    return true;
}

bool route_download_urls(struct http_request *request, struct error *err)
{
    char subject[SIGNED_SUBJECT_SIZE];
    bool encrypted;
    if (!make_subject(request, subject, &encrypted, err))
        return false;
    int64_t expires = time(NULL) + DOWNLOAD_URL_SECONDS;
    const char *config = encrypted ? PEFT_CONFIG ENCRYPTED_SUFFIX : PEFT_CONFIG,
               *weights = encrypted ? PEFT_WEIGHTS ENCRYPTED_SUFFIX : PEFT_WEIGHTS;
    return http_respond_json(request, 200,
                             json_pack("{s{ss ss} so}", "urls", config,
                                       signed_url_make(request, "download", subject, expires, config, err), weights,
                                       signed_url_make(request, "download", subject, expires, weights, err), "expires",
                                       json_time(expires)),
                             err);
}

/* Responds with a redirect, which every SDK version that calls this route accepts. */
bool route_archive_url(struct http_request *request, struct error *err)
{
    char subject[SIGNED_SUBJECT_SIZE];
    bool encrypted;
    int64_t expires = time(NULL) + DOWNLOAD_URL_SECONDS;
    if (!make_subject(request, subject, &encrypted, err))
        return false;
    if (encrypted)
        return fail(err, ERROR_USER, "the checkpoint is encrypted, and can only be downloaded file by file");
    request->location = signed_url_make(request, "download", subject, expires, ARCHIVE_NAME, err);
    return http_respond_json(request, 302,
                             json_pack("{ss so}", "url", request->location, "expires", json_time(expires)), err);
}

/* Checks the signed URL before the download waits for its turn, so that it is counted against the key that made it. */
bool route_begin_download(struct http_request *request, struct error *err)
{
    char subject[SIGNED_SUBJECT_SIZE];
    return signed_url_check(request, "download", request->path_parameters[0], subject, err);
}

bool route_download(struct http_request *request, struct error *err)
{
    char subject[SIGNED_SUBJECT_SIZE], *path = subject;
    struct checkpoint_record checkpoint;
    struct run_record run;
    if (!signed_url_check(request, "download", request->path_parameters[0], subject, err))
        return false;
    const char *file = strsep(&path, " ");
    if (!records_find_checkpoint(engine_store(request->engine), NULL, path, &checkpoint, &run, err))
        return false;
    if (!text_equal(checkpoint.file, file))
        return fail(err, ERROR_NOT_FOUND, "%s has been overwritten since this link was made", path);
    request->download = downloads_open(request->engine, &checkpoint, &run, request->path_parameters[1], err);
    request->status = request->download ? 200 : 0;
    request->content_type = "application/octet-stream";
    return request->download != NULL;
}
