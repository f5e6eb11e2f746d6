#include "model/files/hub.h"

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/text.h"
#include "model/files/quantization.h"
#include "model/files/safetensors.h"
#include "model/files/vision_settings.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#define COMMIT_DIGITS 40
#define BRIEF_CONNECT_SECONDS 3
#define CONFIG_FILE "config.json"
#define TOKENIZER_FILE "tokenizer.json"
#define TIKTOKEN_FILE "tiktoken.model"
#define TOKENIZER_CONFIG_FILE "tokenizer_config.json"
#define TEMPLATE_FILE "chat_template.jinja"
#define TOOL_TEMPLATE_FILE "additional_chat_templates/tool_use.jinja"
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."

/* Returns the first of two environment variables that is set and not empty, or NULL. `other_name` may be NULL. */
static const char *read_environment(const char *name, const char *other_name)
{
    const char *value = getenv(name);
    if ((!value || !*value) && other_name)
        value = getenv(other_name);
    return value && *value ? value : NULL;
}

/* Reads the first word of a small file, or an empty string if the file cannot be read. */
static void read_word(const char *path, char *out, size_t size)
{
    struct buffer file = {0};
    struct error ignored;
    const char *text = file_read(path, &file, &ignored) ? (char *)file.data : "";
    text_format(out, size, "%.*s", (int)strcspn(text, " \t\r\n"), text);
    buffer_free(&file);
}

static bool expand_path(char out[PATH_MAX], const char *path, const char *tail, struct error *err)
{
    const char *home = read_environment("HOME", NULL);
    bool in_home = path[0] == '~' && home;
    return file_path(out, err, "%s%s%s", in_home ? home : "", path + in_home, tail);
}

bool hub_from_environment(struct hub *hub, struct error *err)
{
    char home[PATH_MAX], token_path[PATH_MAX];
    const char *given_home = read_environment("HF_HOME", NULL), *user_cache = read_environment("XDG_CACHE_HOME", NULL);
    const char *cache = read_environment("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"),
               *given_token_path = read_environment("HF_TOKEN_PATH", NULL);
    if (!expand_path(home,
                     given_home   ? given_home
                     : user_cache ? user_cache
                                  : "~/.cache",
                     given_home ? "" : "/huggingface", err) ||
        !expand_path(hub->cache_directory, cache ? cache : home, cache ? "" : "/hub", err) ||
        !expand_path(token_path, given_token_path ? given_token_path : home, given_token_path ? "" : "/token", err))
        return false;

    const char *endpoint = read_environment("HF_ENDPOINT", NULL);
    text_copy(hub->endpoint, sizeof hub->endpoint, endpoint ? endpoint : "https://huggingface.co");
    while (text_ends_with(hub->endpoint, "/"))
        hub->endpoint[strlen(hub->endpoint) - 1] = '\0';

    static const char *const yes[] = {"1", "true", "yes", "on"};
    const char *offline = read_environment("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE");
    hub->offline = false;
    for (size_t i = 0; offline && i < COUNT_OF(yes); i++)
        hub->offline = hub->offline || strcasecmp(offline, yes[i]) == 0;

    struct download_settings *download = &hub->download;
    const char *token = read_environment("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"),
               *bundle = read_environment("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE");
    if (token)
        text_format(download->token, sizeof download->token, "%.*s", (int)strcspn(token, " \t\r\n"), token);
    else
        read_word(token_path, download->token, sizeof download->token);
    download->certificate_file = bundle ? bundle : read_environment("SSL_CERT_FILE", NULL);
    download->certificate_directory = read_environment("SSL_CERT_DIR", NULL);
    /* libcurl reads every other proxy variable itself. */
    download->proxy = text_starts_with(hub->endpoint, "http:") ? read_environment("http_proxy", "HTTP_PROXY") : NULL;
    return true;
}

/* One model's folder of the cache. */
struct repository {
    const struct hub *hub;
    const char *name;
    char folder[256]; /* models--OWNER--NAME */
    char root[PATH_MAX];
    char *commit;          /* empty until the cache or the hub has named the commit */
    const char *reference; /* the branch or tag that the hub is asked for while `commit` is empty */
};

static bool is_hub_name(const char *name)
{
    size_t owner = strspn(name, NAME_CHARACTERS);
    const char *rest = name + owner + (name[owner] == '/');
    return owner > 0 && name[0] != '.' && strlen(name) < 200 && !strstr(name, "..") &&
           rest[strspn(rest, NAME_CHARACTERS)] == '\0' && !text_ends_with(name, "/");
}

bool hub_is_commit(const char *text)
{
    return text[0] && text[0] != '.' && strlen(text) < HUB_ID_SIZE && text[strspn(text, NAME_CHARACTERS)] == '\0';
}

static bool is_whole_hash(const char *text)
{
    return strlen(text) == COMMIT_DIGITS && strspn(text, "0123456789abcdef") == COMMIT_DIGITS;
}

/* A revision becomes part of a path and of a URL. */
static bool is_revision(const char *text)
{
    return text[strspn(text, NAME_CHARACTERS "/+@=,")] == '\0' && text[0] != '/' && text[0] != '.' &&
           !strstr(text, "..") && !text_ends_with(text, "/");
}

static bool open_repository(struct repository *repository, struct error *err)
{
    const char *name = repository->name, *slash = strchr(name, '/');
    if (!is_hub_name(name))
        return fail(err, ERROR_USER, "%s is neither a folder nor a model name such as Qwen/Qwen3-8B", name);
    text_format(repository->folder, sizeof repository->folder, "models--%.*s%s%s", (int)strcspn(name, "/"), name,
                slash ? "--" : "", slash ? slash + 1 : "");
    return file_path(repository->root, err, "%s/%s", repository->hub->cache_directory, repository->folder);
}

/* Sets the commit to the one that the cache has for the reference, and returns whether it has one. */
static bool read_reference(struct repository *repository)
{
    char path[PATH_MAX];
    if (text_format(path, sizeof path, "%s/refs/%s", repository->root, repository->reference))
        read_word(path, repository->commit, HUB_ID_SIZE);
    if (!hub_is_commit(repository->commit))
        repository->commit[0] = '\0';
    return repository->commit[0];
}

static bool make_parent(const char *path, struct error *err)
{
    char folder[PATH_MAX];
    return file_path(folder, err, "%.*s", (int)(strrchr(path, '/') - path), path) &&
           file_make_directory(folder, 0777, err);
}

/* Records the reference's commit for other programs, and for starts that are offline. The cache may be read-only, and
 * nothing here depends on the record, so a failure is ignored. */
static void record_reference(const struct repository *repository)
{
    char path[PATH_MAX];
    struct error ignored;
    if (file_path(path, &ignored, "%s/refs/%s", repository->root, repository->reference) && make_parent(path, &ignored))
        (void)file_write(path, repository->commit, 0666, &ignored);
}

static bool record_path(char path[PATH_MAX], const struct repository *repository, const char *kind, const char *file,
                        struct error *err)
{
    return file_path(path, err, "%s/%s/%s/%s", repository->root, kind, repository->commit, file);
}

static bool is_recorded(const struct repository *repository, const char *kind, const char *file)
{
    char path[PATH_MAX];
    struct error ignored;
    return record_path(path, repository, kind, file, &ignored) && file_exists(path);
}

/* Records that the commit has no such file. That only saves a request next time, so a failure is ignored. */
static void record_absence(const struct repository *repository, const char *file)
{
    char path[PATH_MAX];
    struct error ignored;
    if (record_path(path, repository, ".no_exist", file, &ignored) && make_parent(path, &ignored))
        (void)file_write(path, "", 0666, &ignored);
}

/* Takes the lock that Hugging Face's tools take for a blob, so that only one process of any kind downloads it. */
static int lock_blob(const struct repository *repository, const char *etag, struct error *err)
{
    char folder[PATH_MAX], path[PATH_MAX];
    bool ok = file_path(folder, err, "%s/.locks/%s", repository->hub->cache_directory, repository->folder) &&
              file_make_directory(folder, 0777, err) && file_path(path, err, "%s/%s.lock", folder, etag);
    return ok ? file_lock(path, INFINITY, err) : -1;
}

static bool store_file(const struct repository *repository, const char *file, const struct remote_file *remote,
                       struct error *err)
{
    char path[PATH_MAX], target[PATH_MAX];
    if (!file_path(path, err, "%s/blobs/%s", repository->root, remote->etag) || !make_parent(path, err) ||
        (!file_exists(path) && !download_file(&repository->hub->download, remote, file, path, err)))
        return false;
    if (!record_path(path, repository, "snapshots", file, err) || !make_parent(path, err) ||
        !file_path(target, err, "%s../../blobs/%s", strchr(file, '/') ? "../" : "", remote->etag))
        return false;
    if (!file_exists(path))
        (void)unlink(path); /* a link whose blob has gone */
    return symlink(target, path) == 0 || errno == EEXIST || fail_errno(err, "cannot create %s", path);
}

/* Asks the hub about a file of the commit, or of the reference while the commit is unknown. */
static bool describe(const struct repository *repository, const char *file, struct remote_file *remote,
                     struct error *err)
{
    text_format(remote->url, sizeof remote->url, "%s/%s/resolve/", repository->hub->endpoint, repository->name);
    for (const char *letter = repository->commit[0] ? repository->commit : repository->reference; *letter; letter++)
        text_append(remote->url, sizeof remote->url, strchr(NAME_CHARACTERS, *letter) ? "%c" : "%%%02X", *letter);
    text_append(remote->url, sizeof remote->url, "/%s", file);
    return download_describe(&repository->hub->download, remote, err);
}

/* Sets the commit to the reference's. If the cache has one, the hub is asked only with `wants_newest`, and then need
 * not answer. */
static bool resolve_reference(struct repository *repository, bool wants_newest, struct error *err)
{
    if ((!wants_newest || repository->hub->offline) && read_reference(repository))
        return true;
    if (repository->hub->offline)
        return fail(err, ERROR_USER, "%s has no revision %s of it, and HF_HUB_OFFLINE forbids downloading it",
                    repository->hub->cache_directory, repository->reference);
    struct remote_file remote;
    if (describe(repository, CONFIG_FILE, &remote, err)) {
        text_copy(repository->commit, HUB_ID_SIZE, remote.commit);
        record_reference(repository);
        return true;
    }
    if (err->kind != ERROR_SERVER || !read_reference(repository))
        return false;
    log_warning("%s; using the cache's commit of %s", err->message, repository->reference);
    return true;
}

/* Makes sure that the cache has a file of the model. Fails with ERROR_NOT_FOUND if the model has no such file. */
static bool fetch(const struct repository *repository, const char *file, struct error *err)
{
    if (is_recorded(repository, "snapshots", file))
        return true;
    if (is_recorded(repository, ".no_exist", file))
        return fail(err, ERROR_NOT_FOUND, "it has no %s", file);
    if (repository->hub->offline)
        return fail(err, ERROR_USER, "%s is not in %s, and HF_HUB_OFFLINE forbids downloading it", file,
                    repository->hub->cache_directory);
    if (file[strspn(file, NAME_CHARACTERS)] != '\0' && !text_equal(file, TOOL_TEMPLATE_FILE))
        return fail(err, ERROR_USER, "it lists a file with the unusual name %s", file);

    struct remote_file remote;
    if (!describe(repository, file, &remote, err)) {
        /* Every model has a config, so without one it is the commit that the hub lacks. */
        if (err->kind == ERROR_NOT_FOUND && !text_equal(file, CONFIG_FILE))
            record_absence(repository, file);
        return false;
    }
    int lock = lock_blob(repository, remote.etag, err);
    if (lock < 0)
        return false;
    bool ok = store_file(repository, file, &remote, err);
    close(lock);
    return ok;
}

/* Returns false, after a warning, if the model may have the file but it cannot be had. */
static bool fetch_if_there(const struct repository *repository, const char *file)
{
    struct error err;
    bool ok = fetch(repository, file, &err) || err.kind == ERROR_NOT_FOUND;
    if (!ok)
        log_warning("going on without %s of %s: %s", file, repository->name, err.message);
    return ok;
}

/* Fetches the small files that can rule a model out before its weights are downloaded. A model may have a stale index
 * beside its single file of weights, and then the index is left out. */
static void fetch_descriptions(const struct repository *repository)
{
    struct remote_file remote;
    struct error err;
    if (repository->hub->offline || is_recorded(repository, "snapshots", SAFETENSORS_SINGLE) ||
        is_recorded(repository, "snapshots", SAFETENSORS_INDEX))
        return;
    if (fetch_if_there(repository, MODELOPT_CONFIG) && !describe(repository, SAFETENSORS_SINGLE, &remote, &err) &&
        err.kind == ERROR_NOT_FOUND)
        fetch_if_there(repository, SAFETENSORS_INDEX);
}

static bool cached_file_mentions(const struct repository *repository, const char *file, const char *text)
{
    char path[PATH_MAX];
    struct buffer content = {0};
    struct error ignored;
    bool found = record_path(path, repository, "snapshots", file, &ignored) && file_read(path, &content, &ignored) &&
                 strstr((char *)content.data, text);
    buffer_free(&content);
    return found;
}

/* Returns whether the cache has a tokenizer, its configuration and a chat template. */
static bool has_chat_files(const struct repository *repository)
{
    return (is_recorded(repository, "snapshots", TOKENIZER_FILE) ||
            is_recorded(repository, "snapshots", TIKTOKEN_FILE)) &&
           is_recorded(repository, "snapshots", TOKENIZER_CONFIG_FILE) &&
           (is_recorded(repository, "snapshots", TEMPLATE_FILE) ||
            cached_file_mentions(repository, TOKENIZER_CONFIG_FILE, "\"chat_template\""));
}

static bool is_from_earlier_start(const struct repository *repository)
{
    return is_recorded(repository, "snapshots", TOKENIZER_FILE) || is_recorded(repository, ".no_exist", TOKENIZER_FILE);
}

/* Fetches files that a server can do without, in their order, and returns false after the first failure. A cache from
 * an earlier start may be behind a firewall that drops packets, which must not delay each start. */
static bool fetch_extras(const struct repository *repository, const char *const *files, size_t count, bool is_old)
{
    struct hub hub = *repository->hub;
    struct repository copy = *repository;
    copy.hub = &hub;
    if (is_old)
        hub.download.connect_seconds = BRIEF_CONNECT_SECONDS;
    for (size_t i = 0; i < count; i++)
        if (!fetch_if_there(&copy, files[i]))
            return false;
    return true;
}

/* Fetches what only the chat APIs need. Other programs do not record which files a model lacks, and the hub may be out
 * of reach, so nothing is asked if the cache has enough. The configuration comes last, so that the next start completes
 * an interrupted fetch. */
static void fetch_chat_files(const struct repository *repository, bool is_old)
{
    static const char *const files[] = {
        TIKTOKEN_FILE,        TEMPLATE_FILE, TOOL_TEMPLATE_FILE, "chat_template.json", "special_tokens_map.json",
        TOKENIZER_CONFIG_FILE};
    if (!repository->hub->offline && !has_chat_files(repository))
        (void)fetch_extras(repository, files, COUNT_OF(files), is_old);
}

static bool fetch_weights(const struct repository *repository, const char *directory, struct error *err)
{
    if (!is_recorded(repository, "snapshots", SAFETENSORS_INDEX)) {
        if (fetch(repository, SAFETENSORS_SINGLE, err))
            return true;
        if (err->kind != ERROR_NOT_FOUND)
            return false;
        if (!fetch(repository, SAFETENSORS_INDEX, err))
            return err->kind == ERROR_NOT_FOUND && fail(err, ERROR_USER,
                                                        "it has no safetensors weights: load it in transformers, call "
                                                        "save_pretrained, and serve that folder");
    }
    json_t *shards = safetensors_list_shards(directory, err), *unused;
    bool ok = shards != NULL;
    const char *shard;
    json_object_foreach (shards, shard, unused)
        ok = ok && fetch(repository, shard, err);
    json_decref(shards);
    return ok;
}

static bool locate_folder(const char *model, const char *revision, const struct stat *status,
                          struct model_location *location, struct error *err)
{
    if (!S_ISDIR(status->st_mode))
        return fail(err, ERROR_USER, "%s is a file: give the folder that holds config.json and the weights", model);
    if (revision[0])
        return fail(err, ERROR_USER, "%s is a folder, and --revision applies only to a model on the hub", model);
    return file_path(location->directory, err, "%s", model);
}

bool hub_locate(const struct hub *hub, const char *model, const char *revision, enum hub_files files,
                struct model_location *location, struct error *err)
{
    struct stat status;
    if (!location->commit[0] && stat(model, &status) == 0)
        return locate_folder(model, revision, &status, location, err);
    struct repository repository = {hub, model, .commit = location->commit,
                                    .reference = revision[0] ? revision : "main"};
    if (!open_repository(&repository, err))
        return false;
    if (!is_revision(repository.reference))
        return fail(err, ERROR_USER, "--revision %s is not the name of a branch, a tag or a commit", revision);
    if (!repository.commit[0] && is_whole_hash(revision))
        text_copy(repository.commit, HUB_ID_SIZE, revision);
    bool names_commit = repository.commit[0];
    if ((!names_commit && !resolve_reference(&repository, revision[0], err)) || !fetch(&repository, CONFIG_FILE, err))
        return names_commit || revision[0]
                   ? fail_within(err, "revision %s of %s cannot be had from the hub (see --revision)",
                                 names_commit ? repository.commit : revision, model)
                   : fail_within(err, "%s is not a folder, and cannot be had from the hub", model);
    if (!file_path(location->directory, err, "%s/snapshots/%s", repository.root, repository.commit))
        return false;
    if (files == HUB_DESCRIPTIONS)
        fetch_descriptions(&repository);
    if (files != HUB_EVERYTHING)
        return true;
    fetch_if_there(&repository, "generation_config.json");
    bool is_old = is_from_earlier_start(&repository);
    if (fetch_if_there(&repository, TOKENIZER_FILE))
        fetch_chat_files(&repository, is_old);
    return fetch_weights(&repository, location->directory, err) || fail_within(err, "%s", model);
}

/* As for the chat files, nothing is asked if the cache has enough. The file that prevails comes first, so that the
 * other does not pass for enough after an interrupted fetch. */
bool hub_fetch_processor(const struct hub *hub, const char *model, const struct model_location *location)
{
    static const char *const files[] = {PROCESSOR_CONFIG, IMAGE_PROCESSOR_CONFIG};
    char commit[HUB_ID_SIZE];
    text_copy(commit, sizeof commit, location->commit);
    struct repository repository = {hub, model, .commit = commit};
    struct error ignored;
    if (!commit[0])
        return true;
    return open_repository(&repository, &ignored) &&
           (is_recorded(&repository, "snapshots", IMAGE_PROCESSOR_CONFIG) ||
            cached_file_mentions(&repository, PROCESSOR_CONFIG, "\"image_processor\"") ||
            fetch_extras(&repository, files, COUNT_OF(files), is_from_earlier_start(&repository)));
}

void hub_list_snapshots(const struct hub *hub, const char *model, glob_t *out, char main_commit[HUB_ID_SIZE])
{
    struct repository repository = {hub, model, .commit = main_commit, .reference = "main"};
    char pattern[PATH_MAX];
    struct error ignored;
    main_commit[0] = '\0';
    if (!open_repository(&repository, &ignored) || !file_path(pattern, &ignored, "%s/snapshots/*", repository.root))
        return;
    (void)read_reference(&repository);
    (void)glob(pattern, 0, NULL, out);
}
