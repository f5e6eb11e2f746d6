#include "model/files/identity.h"

#include "base/log.h"
#include "base/memory.h"
#include "base/random.h"
#include "base/text.h"
#include "collectives/collective.h"
#include "model/files/config_file.h"
#include "model/files/format_1_fingerprint.h"
#include "model/files/settings_hash.h"
#include "model/files/vision_files.h"
#include "model/files/vision_weights.h"
#include "model/files/weights_hash.h"

#include <inttypes.h>
#include <stdlib.h>

#define RECORD_SIZE 64

/* What is known of the text model or of the vision model. While ranks hash the weights together, they also use it to
 * tell each other the hashes of their shares. */
struct fingerprints {
    uint64_t key;             /* the same on ranks that see the same files; 0 if the rank has failed */
    uint64_t value, format_1; /* 0 if they are unknown; the vision model has none of format 1 */
};

/* The text model or the vision model of a source. */
struct subject {
    const struct weights_source *source;
    const struct safetensors *files; /* NULL for random weights */
    const struct model_identity *identity;
    bool is_vision;
};

static uint64_t settings_of(const struct model_identity *identity, bool is_vision)
{
    return is_vision ? settings_hash_vision(&identity->config.vision) : identity->settings;
}

/* The settings are part of the key, because they also decide which of the files' tensors count. So is the
 * shape of the blocks of scales, which decides their values. */
static struct fingerprints fingerprints_of(const struct model_identity *identity, bool is_vision)
{
    const struct quantization_config *quantization = &identity->config.quantization;
    uint64_t blocks = (uint64_t)quantization->block_rows << 32 | (uint64_t)quantization->block_columns;
    uint64_t key = random_at(identity->files_version, identity->settings + blocks);
    return is_vision ? (struct fingerprints){random_at(key, settings_of(identity, true)), identity->vision_fingerprint}
                     : (struct fingerprints){key, identity->fingerprint, identity->format_1_fingerprint};
}

/* The cache's record is one line: the two fingerprints, and a checksum. */
static void format_record(const struct fingerprints *known, char out[RECORD_SIZE])
{
    text_format(out, RECORD_SIZE, "%016" PRIx64 " %016" PRIx64 " %016" PRIx64 "\n", known->value, known->format_1,
                random_at(known->value, known->format_1));
}

static bool record_path(const char *cache_directory, uint64_t key, char out[PATH_MAX], struct error *err)
{
    return file_path(out, err, "%s/%016" PRIx64 ".fingerprint", cache_directory, key);
}

/* Sets the fingerprints to those that the cache has for their key, or to 0 if it has no sound record of them. */
static void recall(const char *cache_directory, struct fingerprints *known)
{
    char path[PATH_MAX], expected[RECORD_SIZE], *end;
    struct buffer file = {0};
    struct error ignored;
    const char *text = record_path(cache_directory, known->key, path, &ignored) && file_read(path, &file, &ignored)
                           ? (char *)file.data
                           : "";
    known->value = strtoull(text, &end, 16);
    known->format_1 = strtoull(end, NULL, 16);
    format_record(known, expected);
    if (!text_equal(text, expected))
        known->value = known->format_1 = 0;
    buffer_free(&file);
}

/* A failure costs only time. The ranks of a host may all write the record at once, and then some of them fail. */
static void remember(const char *cache_directory, const struct fingerprints *known)
{
    char path[PATH_MAX], text[RECORD_SIZE];
    struct error err;
    format_record(known, text);
    if (!record_path(cache_directory, known->key, path, &err) || !file_make_directory(cache_directory, 0700, &err) ||
        !file_write(path, text, 0600, &err))
        log_debug("%s", err.message);
}

/* Hashes one of `shares` shares of the weights. The first share also has the format 1 fingerprint. */
static bool hash_share(const struct subject *subject, size_t share, size_t shares, struct fingerprints *out,
                       struct error *err)
{
    const struct safetensors *files = subject->files;
    struct load_plan stored = {files, &subject->identity->config}, random = {NULL, stored.config};
    bool (*list)(struct load_plan *, struct error *) =
        subject->is_vision ? vision_weights_list_alone : load_plan_list_model;
    bool ok = list(&random, err) && (!files || list(&stored, err));
    if (ok && files) {
        if (share == 0)
            log_info("hashing the %sweights in %s on %zu rank(s)", subject->is_vision ? "vision model's " : "",
                     subject->source->directory, shares);
        safetensors_settle(files);
        ok = weights_hash_share(&stored, &random, subject->source, share, shares, &out->value, err);
    }
    if (ok && !files && share == 0)
        out->value = weights_hash_random(&random);
    if (ok && share == 0 && !subject->is_vision)
        out->format_1 = format_1_fingerprint(files ? &stored : &random);
    if (!ok && subject->is_vision) /* here, since the other ranks may have other directories */
        vision_files_hide_path(subject->source->directory, err);
    load_plan_free(&stored);
    load_plan_free(&random);
    return ok && (!files || safetensors_check_version(files, safetensors_version(files), err));
}

/* Gets the fingerprints from a peer that sees the same files and knows them, or else hashes the files together with
 * those peers. `subject` is NULL on a rank that has failed. */
static bool find_together(const struct subject *subject, struct communicator *peers, struct fingerprints *mine,
                          struct error *err)
{
    int size = communicator_size(peers);
    struct fingerprints all[size];
    collective_all_gather(peers, mine, sizeof *mine, all);
    size_t share = 0, shares = 1;
    for (int rank = 0; rank < size; rank++) {
        if (all[rank].key != mine->key || rank == communicator_rank(peers))
            continue;
        share += rank < communicator_rank(peers);
        shares++;
        *mine = all[rank].value && !mine->value ? all[rank] : *mine;
    }

    bool hashes = subject && !mine->value;
    struct error failure;
    bool ok = collective_agree(peers, !hashes || hash_share(subject, share, shares, mine, &failure), &failure);
    collective_all_gather(peers, mine, sizeof *mine, all);
    if (subject && !ok)
        *err = failure;
    if (!subject || !ok)
        return false;
    for (int rank = 0; hashes && rank < size; rank++) {
        if (all[rank].key == mine->key && rank != communicator_rank(peers)) {
            mine->value += all[rank].value;
            mine->format_1 += all[rank].format_1;
        }
    }
    if (hashes)
        mine->value = MAX(random_at(mine->value, settings_of(subject->identity, subject->is_vision)), 1);
    return true;
}

/* Takes the fingerprints from the cache, or from an `earlier` identity of the same files, or else works them out. */
static bool find_fingerprints(const struct subject *subject, const struct model_identity *earlier,
                              struct communicator *peers, struct fingerprints *out, struct error *err)
{
    *out = (struct fingerprints){0};
    if (!subject)
        return find_together(NULL, peers, out, err);
    out->key = fingerprints_of(subject->identity, subject->is_vision).key;
    if (subject->files)
        recall(subject->source->cache_directory, out);
    bool is_cached = out->value != 0;
    struct fingerprints before = fingerprints_of(earlier, subject->is_vision);
    if (!is_cached && before.key == out->key)
        *out = before;
    bool ok = find_together(subject, peers, out, err);
    if (ok && subject->files && !is_cached)
        remember(subject->source->cache_directory, out);
    return ok;
}

static bool all_ranks_have(struct communicator *peers, uint64_t fingerprint)
{
    uint64_t all[communicator_size(peers)];
    collective_all_gather(peers, &fingerprint, sizeof fingerprint, all);
    for (int rank = 0; rank < communicator_size(peers); rank++)
        if (all[rank] != fingerprint && all[rank] != 0)
            return false;
    return true;
}

/* Adds the vision model to `found`, if all peers have the same one and can serve it. It fails only if the machine does.
 * `subject` is NULL on a rank that has failed. */
static bool find_vision(const struct subject *subject, const struct model_identity *earlier, struct communicator *peers,
                        struct model_identity *found, struct error *err)
{
    struct model_config *config = &found->config;
    const char *refusal = subject ? subject->source->vision_refusal : NULL;
    if (refusal && refusal[0])
        vision_files_refuse(config, refusal);
    else if (subject)
        vision_files_read(subject->source->directory, subject->files, !subject->files, config);

    struct error fault;
    error_set(&fault, ERROR_USER, "%s", config->vision.refusal);
    if (!collective_agree(peers, !subject || vision_is_served(&config->vision), &fault)) {
        if (vision_is_served(&config->vision))
            vision_files_refuse(config, fault.message);
        return subject != NULL;
    }
    struct fingerprints vision;
    bool hashed = find_fingerprints(subject, earlier, peers, &vision, &fault);
    bool alike = all_ranks_have(peers, hashed ? vision.value : 0);
    if (!subject)
        return false;
    if (!hashed && fault.kind != ERROR_USER) {
        *err = fault;
        return false;
    }
    if (!hashed)
        vision_files_refuse_for(config, &fault);
    else if (!alike)
        vision_files_refuse(config, "the server's hosts have different vision weights or image processors for it. To "
                                    "use images, give every host the same files and restart the server");
    else
        found->vision_fingerprint = vision.value;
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
    found.files_version = files ? safetensors_version(files) : 0;

    struct fingerprints text;
    ok = find_fingerprints(ok ? &(struct subject){source, files, &found} : NULL, identity, peers, &text, err);
    found.fingerprint = text.value;
    found.format_1_fingerprint = text.format_1;
    ok = find_vision(ok ? &(struct subject){source, files, &found, true} : NULL, identity, peers, &found, err);
    if (ok)
        memcpy(identity, &found, sizeof found);
    safetensors_close(files);
    return ok;
}

bool identity_check_unchanged(const struct model_identity *before, const struct model_identity *now,
                              const char *directory, struct error *err)
{
    if (before->fingerprint != now->fingerprint)
        return fail(err, ERROR_SERVER,
                    "the %s in %s have changed since the job began: put the old files back, or restart the server to "
                    "serve the new ones as another model",
                    before->settings == now->settings ? "weights" : "settings of config.json", directory);
    return !before->vision_fingerprint || before->vision_fingerprint == now->vision_fingerprint ||
           fail(err, ERROR_SERVER,
                "the vision model or the image processor in %s has changed since the job began: put the old files "
                "back, or restart the server",
                directory);
}
