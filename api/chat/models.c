#include "api/chat/models.h"

#include <pthread.h>
#include <stdlib.h>

struct chat_model {
    const struct served_model *served;
    pthread_mutex_t lock; /* guards the two pointers below, and is held while a file is read */
    struct tokenizer *tokenizer;
    struct chat_format *format;
};

struct chat_models {
    int count;
    struct chat_model groups[];
};

struct chat_models *chat_models_create(const struct engine *engine, struct error *err)
{
    int count = 0;
    while (engine_model(engine, count))
        count++;
    struct chat_models *models = memory_new(1, sizeof *models + (size_t)count * sizeof *models->groups, err);
    for (; models && models->count < count; models->count++)
        models->groups[models->count] =
            (struct chat_model){engine_model(engine, models->count), PTHREAD_MUTEX_INITIALIZER};
    return models;
}

void chat_models_destroy(struct chat_models *models)
{
    for (int i = 0; models && i < models->count; i++) {
        chat_format_destroy(models->groups[i].format);
        tokenizer_destroy(models->groups[i].tokenizer);
    }
    free(models);
}

/* A missing file does not make the model itself unknown, which is what a client would take a 404 for. */
static void explain(const struct chat_model *model, const char *lacks, struct error *err)
{
    err->kind = err->kind == ERROR_NOT_FOUND ? ERROR_USER : err->kind;
    error_wrap(err, "model %.200s %s", model->served->names[0], lacks);
}

const struct tokenizer *chat_models_tokenizer(struct chat_models *models, int group, struct error *err)
{
    struct chat_model *model = &models->groups[group];
    pthread_mutex_lock(&model->lock);
    if (!model->tokenizer && !(model->tokenizer = tokenizer_load(model->served->directory, err)))
        explain(model, "has no tokenizer that this server can use, so only the Tinker API serves it", err);
    const struct tokenizer *tokenizer = model->tokenizer;
    pthread_mutex_unlock(&model->lock);
    return tokenizer;
}

const struct chat_format *chat_models_format(struct chat_models *models, int group, struct error *err)
{
    struct chat_model *model = &models->groups[group];
    const struct tokenizer *tokenizer = chat_models_tokenizer(models, group, err);
    const struct vision_config *vision = &model->served->config.vision;
    int32_t image_token = vision_is_served(vision) ? vision->image_token : -1;
    pthread_mutex_lock(&model->lock);
    if (tokenizer && !model->format &&
        !(model->format = chat_format_load(model->served->directory, tokenizer, image_token, err)))
        explain(model,
                "has no chat template that this server can use, so only /completions and the Tinker API serve it", err);
    const struct chat_format *format = model->format;
    pthread_mutex_unlock(&model->lock);
    return format;
}
