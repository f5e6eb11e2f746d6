#include "launcher/serve/revisions.h"

#include "base/file.h"
#include "base/log.h"
#include "base/text.h"
#include "engine/store/models.h"
#include "model/files/format_1_fingerprint.h"
#include "model/json_file.h"

#include <glob.h>
#include <stdlib.h>

#define REVISIONS_FILE "revisions.json"

struct pin {
    const char *group, *model, *revision, *commit;
};

/* Returns false past the last pin, and for one that is malformed. */
static bool read_pin(const json_t *file, size_t index, struct pin *out)
{
    return json_unpack(json_array_get(json_object_get(file, "pins"), index), "{ss ss ss ss}", "group", &out->group,
                       "model", &out->model, "revision", &out->revision, "commit", &out->commit) == 0 &&
           hub_is_commit(out->commit);
}

static json_t *read_file(const char *directory, struct error *err)
{
    json_t *file = json_file_read(directory, REVISIONS_FILE, err);
    if (!file && err->kind == ERROR_NOT_FOUND) {
        file = json_pack("{s[]}", "pins");
        if (!file)
            error_set(err, ERROR_SERVER, "out of memory");
        return file;
    }
    const json_t *pins = json_object_get(file, "pins");
    size_t count = 0;
    for (struct pin pin; read_pin(file, count, &pin);)
        count++;
    if (json_is_array(pins) && count == json_array_size(pins))
        return file;
    if (file)
        error_set(err, ERROR_USER, "%s/" REVISIONS_FILE " is damaged", directory);
    error_wrap(err, "the models' commits cannot be read (restore the file, or delete it and give --revision)");
    json_decref(file);
    return NULL;
}

static bool has_group(const struct options *options, const char *name)
{
    for (int i = 0; i < options->group_count; i++)
        if (text_equal(options->groups[i].name, name))
            return true;
    return false;
}

/* Finds the pin that a group is to use: its own, or else the newest that another group has for the same model, as after
 * a change of name. A group without a --revision accepts any pin, except one that a current group got by asking. */
static bool find_pin(const json_t *file, const struct options *options, const struct group_settings *group,
                     struct pin *out)
{
    bool found = false;
    struct pin pin;
    for (size_t i = 0; read_pin(file, i, &pin); i++) {
        bool is_own = text_equal(pin.group, group->name);
        bool agrees = text_equal(pin.revision, group->revision) ||
                      (!group->revision[0] && (is_own || !has_group(options, pin.group)));
        if (!agrees || !text_equal(pin.model, group->model))
            continue;
        *out = pin;
        found = true;
        if (is_own)
            break;
    }
    return found;
}

/* A state directory of format 1 has no pins, and the cache's main branch may have moved since its last start. Chooses
 * the cached commit whose weights its newest run has, if there is one. Among equals, the main branch's wins. */
static bool infer_commit(const struct rank *rank, const char *model, char commit[HUB_ID_SIZE], struct error *err)
{
    char main_commit[HUB_ID_SIZE];
    glob_t snapshots = {0};
    hub_list_snapshots(&rank->hub, model, &snapshots, main_commit);
    bool ok = true;
    int64_t newest = 0;
    for (size_t i = 0; ok && i < snapshots.gl_pathc; i++) {
        const char *candidate = strrchr(snapshots.gl_pathv[i], '/') + 1;
        struct error incomplete;
        uint64_t fingerprint;
        int64_t run = 0;
        if (!hub_is_commit(candidate) ||
            !format_1_fingerprint_of_folder(snapshots.gl_pathv[i], &fingerprint, &incomplete))
            continue;
        ok = models_find_newest_run(rank->store, fingerprint, &run, err);
        if (run > newest || (run > 0 && run == newest && text_equal(candidate, main_commit))) {
            newest = run;
            text_copy(commit, HUB_ID_SIZE, candidate);
        }
    }
    globfree(&snapshots);
    return ok;
}

bool revisions_recall(struct rank *rank, struct error *err)
{
    const struct options *options = &rank->options;
    json_t *file = read_file(options->state_directory, err);
    bool ok = file != NULL;
    for (int i = 0; ok && i < options->group_count; i++) {
        const struct group_settings *group = &options->groups[i];
        struct pin pin;
        if (file_exists(group->model)) /* a folder */
            continue;
        if (find_pin(file, options, group, &pin))
            text_copy(rank->locations[i].commit, HUB_ID_SIZE, pin.commit);
        else if (!group->revision[0] && !options->random_weights)
            ok = infer_commit(rank, group->model, rank->locations[i].commit, err);
    }
    json_decref(file);
    return ok;
}

/* Makes `commit` the group's own pin, and sets `changed` unless it was already. */
static bool replace_pin(json_t *file, const struct group_settings *group, const char *commit, bool *changed,
                        struct error *err)
{
    json_t *pins = json_object_get(file, "pins");
    struct pin pin;
    for (size_t i = 0; read_pin(file, i, &pin); i++) {
        if (!text_equal(pin.group, group->name) || !text_equal(pin.model, group->model))
            continue;
        if (!text_equal(pin.commit, commit))
            log_warning("--revision moves %s from commit %s to %s; if that changes the model, its earlier runs and "
                        "checkpoints need --revision %s",
                        group->model, pin.commit, commit, pin.commit);
        else if (!group->revision[0] || text_equal(pin.revision, group->revision))
            return true;
        json_array_remove(pins, i);
        break;
    }
    *changed = true;
    return json_array_append_new(pins, json_pack("{ss ss ss ss}", "group", group->name, "model", group->model,
                                                 "revision", group->revision, "commit", commit)) == 0 ||
           fail(err, ERROR_SERVER, "out of memory");
}

bool revisions_pin(const struct rank *rank, struct error *err)
{
    const struct options *options = &rank->options;
    json_t *file = read_file(options->state_directory, err);
    bool ok = file != NULL, changed = false;
    for (int i = 0; ok && i < options->group_count; i++)
        ok = !rank->locations[i].commit[0] ||
             replace_pin(file, &options->groups[i], rank->locations[i].commit, &changed, err);
    if (ok && changed) {
        char path[PATH_MAX], *text = json_dumps(file, JSON_INDENT(2));
        ok = (text || fail(err, ERROR_SERVER, "out of memory")) &&
             file_path(path, err, "%s/" REVISIONS_FILE, options->state_directory) && file_write(path, text, 0644, err);
        free(text);
    }
    json_decref(file);
    return ok;
}
