/* Finds and downloads models by name, in the cache that Hugging Face's own tools keep:
 *
 *   models--OWNER--NAME/refs/BRANCH_OR_TAG         its commit, when the hub was last asked
 *                      /blobs/ETAG                 a file's bytes, or ETAG.incomplete while they arrive
 *                      /snapshots/COMMIT/FILE      a link to its blob
 *                      /.no_exist/COMMIT/FILE      records that the commit has no such file
 *
 * Other programs move the references, so a server pins its commit: see launcher/serve/revisions.h. */
#pragma once

#include "model/files/download.h"

#include <glob.h>
#include <limits.h>

struct hub {
    char cache_directory[PATH_MAX];
    char endpoint[1024];
    bool offline;
    struct download_settings download;
};

/* Reads HF_HOME, HF_HUB_CACHE, HF_TOKEN, HF_ENDPOINT, HF_HUB_OFFLINE, and the proxy and certificate variables. */
bool hub_from_environment(struct hub *hub, struct error *err);

/* Which files to download. */
enum hub_files {
    HUB_CONFIG,       /* config.json */
    HUB_DESCRIPTIONS, /* also the small files that can rule a model out, such as the index of the weights */
    HUB_EVERYTHING,   /* config.json, the generation config, the tokenizer, the chat templates and the weights */
};

/* Where a model's files are on this host. */
struct model_location {
    char directory[PATH_MAX];
    char commit[HUB_ID_SIZE]; /* empty for a plain folder */
};

/* Sets `location` to the folder with a model's files. `model` is a folder, or else a name on the hub, whose missing
 * files are downloaded. The commit is the first of these that there is:
 *
 *   - the one that `location` already names;
 *   - that of `revision`, which is a branch, a tag, a commit or empty. The hub is asked if it can be;
 *   - that of the main branch. The hub is asked only if the cache has none. */
bool hub_locate(const struct hub *hub, const char *model, const char *revision, enum hub_files files,
                struct model_location *location, struct error *err);

/* Downloads the settings of the image processor of a model that has been located, unless it is a folder or the cache
 * has them. Returns false, after a warning, if the model may have them but they cannot be had. */
bool hub_fetch_processor(const struct hub *hub, const char *model, const struct model_location *location);

/* Returns whether the text can be a commit's name in the cache. Mirrors, and caches made by hand, do not always use
 * Git's hashes. */
bool hub_is_commit(const char *text);

/* Lists the folders of a model's cached commits in `out`, which the caller zeroes first and frees with globfree. Also
 * gives the commit that the cache has for the main branch, or an empty string. */
void hub_list_snapshots(const struct hub *hub, const char *model, glob_t *out, char main_commit[HUB_ID_SIZE]);
