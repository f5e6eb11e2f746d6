/* Finds and downloads models by name, in the cache that Hugging Face's own tools keep:
 *
 *   models--OWNER--NAME/refs/main                  the commit in use
 *                      /blobs/ETAG                 a file's bytes, or ETAG.incomplete while they arrive
 *                      /snapshots/COMMIT/FILE      a link to its blob
 *                      /.no_exist/COMMIT/FILE      records that the commit has no such file
 *
 * A cached commit is used without asking whether the hub has a newer one: the weights under a run must not change
 * because its job was restarted. */
#pragma once

#include "model/files/download.h"

#include <limits.h>

struct hub {
    char cache_directory[PATH_MAX];
    char endpoint[1024];
    bool offline;
    struct download_settings download;
};

/* Reads HF_HOME, HF_HUB_CACHE, HF_TOKEN, HF_ENDPOINT, HF_HUB_OFFLINE, and the proxy and certificate variables. */
bool hub_from_environment(struct hub *hub, struct error *err);

/* Which files to download: config.json alone, or also the generation config, the tokenizer and the weights. */
enum hub_files { HUB_CONFIG, HUB_EVERYTHING };

/* Where a model's files are on this host. */
struct model_location {
    char directory[PATH_MAX];
    char commit[HUB_ID_SIZE]; /* empty for a plain folder */
};

/* Sets `location` to the folder with a model's files. `model` is a folder, or else a name on the hub, whose missing
 * files are downloaded. If `location` already names a commit, that commit is used. */
bool hub_locate(const struct hub *hub, const char *model, enum hub_files files, struct model_location *location,
                struct error *err);
