#include "model/files/identity.h"

#include "base/log.h"
#include "base/memory.h"
#include "base/random.h"
#include "base/text.h"
#include "collectives/collective.h"
#include "model/files/config_file.h"
#include "model/files/format_1_fingerprint.h"
#include "model/files/settings_hash.h"
#include "model/files/weights_hash.h"

#include <inttypes.h>
#include <stdlib.h>

#define RECORD_SIZE 64

/* The cache's record of an identity is one line: the two fingerprints, and a checksum. */
static void format_record(const struct model_identity *identity, char out[RECORD_SIZE])
{
    uint64_t checksum = random_at(identity->fingerprint, identity->format_1_fingerprint);
    text_format(out, RECORD_SIZE, "%016" PRIx64 " %016" PRIx64 " %016" PRIx64 "\n", identity->fingerprint,
                identity->format_1_fingerprint, checksum);
}

/* The settings are part of the key, because they also decide which of the files' tensors count. So is the
 * shape of the blocks of scales, which decides their values. */
static uint64_t key_of(const struct model_identity *identity)
{
    const struct quantization_config *quantization = &identity->config.quantization;
    uint64_t blocks = (uint64_t)quantization->block_rows << 32 | (uint64_t)quantization->block_columns;
    return random_at(identity->files_version, identity->settings + blocks);
}

static bool record_path(const char *cache_directory, const struct model_identity *identity, char out[PATH_MAX],
                        struct error *err)
{
    return file_path(out, err, "%s/%016" PRIx64 ".fingerprint", cache_directory, key_of(identity));
}

/* Sets the fingerprints to those in the cache, or to 0 if it has no sound record of them. */
static void recall(const char *cache_directory, struct model_identity *identity)
{
    char path[PATH_MAX], expected[RECORD_SIZE], *end;
    struct buffer file = {0};
    struct error ignored;
    const char *text = record_path(cache_directory, identity, path, &ignored) && file_read(path, &file, &ignored)
                           ? (char *)file.data
                           : "";
    identity->fingerprint = strtoull(text, &end, 16);
    identity->format_1_fingerprint = strtoull(end, NULL, 16);
    format_record(identity, expected);
    if (!text_equal(text, expected))
        identity->fingerprint = identity->format_1_fingerprint = 0;
    buffer_free(&file);
}

/* A failure costs only time. The ranks of a host may all write the record at once, and then some of them fail. */
static void remember(const char *cache_directory, const struct model_identity *identity)
{
    char path[PATH_MAX], text[RECORD_SIZE];
    struct error err;
    format_record(identity, text);
    if (!record_path(cache_directory, identity, path, &err) || !file_make_directory(cache_directory, 0700, &err) ||
        !file_write(path, text, 0600, &err))
        log_debug("%s", err.message);
}

/* What each rank tells its peers: first whether it knows the fingerprints, and then the hashes of its share. */
struct contribution {
    uint64_t key; /* the same on ranks that see the same files; 0 if the rank has failed */
    uint64_t hash, format_1_hash;
};

/* Hashes one of `shares` shares of the weights. The first share also has the format 1 fingerprint. */
static bool hash_share(const struct weights_source *source, const struct safetensors *files,
                       const struct model_config *config, size_t share, size_t shares, struct contribution *out,
                       struct error *err)
{
    struct load_plan stored = {files, config}, random = {NULL, config};
    bool ok = load_plan_list_model(&random, err) && (!files || load_plan_list_model(&stored, err));
    if (ok && files) {
        safetensors_settle(files);
        ok = weights_hash_share(&stored, &random, source, share, shares, &out->hash, err);
    }
    if (ok && !files && share == 0)
        out->hash = weights_hash_random(&random);
    if (ok && share == 0)
        out->format_1_hash = format_1_fingerprint(files ? &stored : &random);
    load_plan_free(&stored);
    load_plan_free(&random);
    return ok && (!files || safetensors_check_version(files, safetensors_version(files), err));
}

/* Gets the fingerprints from a peer that sees the same files and knows them, or else hashes the files together with
 * those peers. `identity` is NULL on a rank that has failed. */
static bool find_together(const struct weights_source *source, const struct safetensors *files,
                          struct communicator *peers, struct model_identity *identity, struct error *err)
{
    int size = communicator_size(peers);
    struct contribution mine = {0}, all[size];
    if (identity)
        mine = (struct contribution){key_of(identity), identity->fingerprint, identity->format_1_fingerprint};
    collective_all_gather(peers, &mine, sizeof mine, all);
    size_t share = 0, shares = 1;
    for (int rank = 0; rank < size; rank++) {
        if (all[rank].key != mine.key || rank == communicator_rank(peers))
            continue;
        share += rank < communicator_rank(peers);
        shares++;
        mine = all[rank].hash && !mine.hash ? all[rank] : mine;
    }

    bool hashes = identity && !mine.hash;
    if (hashes && files && share == 0)
        log_info("hashing the weights in %s on %zu rank(s)", source->directory, shares);
    struct error failure;
    bool ok = collective_agree(
        peers, !hashes || hash_share(source, files, &identity->config, share, shares, &mine, &failure), &failure);
    collective_all_gather(peers, &mine, sizeof mine, all);
    if (identity && !ok)
        *err = failure;
    if (!identity || !ok)
        return false;
    for (int rank = 0; hashes && rank < size; rank++) {
        if (all[rank].key == mine.key && rank != communicator_rank(peers)) {
            mine.hash += all[rank].hash;
            mine.format_1_hash += all[rank].format_1_hash;
        }
    }
    identity->fingerprint = hashes ? MAX(random_at(mine.hash, identity->settings), 1) : mine.hash;
    identity->format_1_fingerprint = mine.format_1_hash;
    return true;
}

bool identity_find(const struct weights_source *source, struct communicator *peers, struct model_identity *identity,
                   struct error *err)
{
    struct model_identity found = {0};
    bool ok = source && config_file_read(source->directory, &found.config, err) &&
              settings_hash(&found.config, &found.settings, err);
    struct safetensors *files = ok && !source->random_weights ? safetensors_open(source->directory, err) : NULL;
    ok = ok && (files || source->random_weights);
    if (files) {
        found.files_version = safetensors_version(files);
        recall(source->cache_directory, &found);
    }
    bool is_cached = found.fingerprint != 0;
    if (!is_cached && key_of(&found) == key_of(identity)) {
        found.fingerprint = identity->fingerprint;
        found.format_1_fingerprint = identity->format_1_fingerprint;
    }
    ok = find_together(source, files, peers, ok ? &found : NULL, err);
    if (ok && files && !is_cached)
        remember(source->cache_directory, &found);
    if (ok)
        memcpy(identity, &found, sizeof found);
    safetensors_close(files);
    return ok;
}

bool identity_check_unchanged(const struct model_identity *before, const struct model_identity *now,
                              const char *directory, struct error *err)
{
    return before->fingerprint == now->fingerprint ||
           fail(err, ERROR_SERVER,
                "the %s in %s have changed since the job began: put the old files back, or restart the server to "
                "serve the new ones as another model",
                before->settings == now->settings ? "weights" : "settings of config.json", directory);
}
