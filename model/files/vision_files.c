#include "model/files/vision_files.h"

#include "base/text.h"
#include "model/files/vision_settings.h"
#include "model/files/vision_weights.h"

#define REMEDY ". To use images, mend the model's files and restart the server"

bool vision_files_expected(const struct model_config *config)
{
    return family_of(config)->has_vision && (vision_is_served(&config->vision) || config->vision.refusal[0]);
}

void vision_files_refuse(struct model_config *config, const char *reason)
{
    struct vision_config *vision = &config->vision;
    memset(vision, 0, sizeof *vision);
    text_copy(vision->refusal, sizeof vision->refusal, reason);
}

/* Only the start of the directory is looked for, since a message may end within a very long one. */
void vision_files_hide_path(const char *directory, struct error *fault)
{
    char start[sizeof fault->message];
    text_format(start, sizeof start, "%s/", directory);
    text_sanitize(start);
    start[sizeof start / 2] = '\0';
    char *found = strstr(fault->message, start);
    if (found) {
        const char *rest = found + strnlen(found, strlen(directory) + 1);
        memmove(found, rest, strlen(rest) + 1);
    }
}

void vision_files_refuse_for(struct model_config *config, const struct error *fault)
{
    char reason[sizeof config->vision.refusal];
    text_format(reason, sizeof reason, "%.*s" REMEDY, (int)(sizeof reason - sizeof REMEDY), fault->message);
    text_sanitize(reason);
    vision_files_refuse(config, reason);
}

static bool check_tensors(const struct safetensors *files, const struct model_config *config, struct error *err)
{
    struct load_plan plan = {files, config};
    bool ok = vision_weights_list_alone(&plan, err);
    load_plan_free(&plan);
    return ok;
}

void vision_files_read(const char *directory, const struct safetensors *files, bool assumes_processor,
                       struct model_config *config)
{
    if (!vision_files_expected(config))
        return;
    struct error fault;
    memset(&config->vision, 0, sizeof config->vision);
    if (!vision_settings_read(directory, config, assumes_processor, &config->vision, &fault) ||
        (files && !check_tensors(files, config, &fault))) {
        vision_files_hide_path(directory, &fault);
        vision_files_refuse_for(config, &fault);
    }
}

void vision_files_predict(const char *directory, bool random_weights, bool may_be_bare, struct model_config *config)
{
    if (random_weights || !vision_files_expected(config)) {
        vision_files_read(directory, NULL, true, config);
        return;
    }
    struct error ignored;
    struct safetensors *index = safetensors_open_index(directory, &ignored);
    if (index)
        vision_files_read(directory, index, false, config);
    /* Loading goes by the files' own headers, so they overrule a stale index. */
    struct safetensors *files = vision_is_served(&config->vision) ? NULL : safetensors_open(directory, &ignored);
    if (files || !index)
        vision_files_read(directory, files, may_be_bare && !files, config);
    safetensors_close(index);
    safetensors_close(files);
}
