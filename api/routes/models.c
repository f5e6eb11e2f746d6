/* The routes that list models: the Tinker API's capabilities, and OpenAI's /models, which also has checkpoints. */
#include "api/chat/prompts.h"
#include "api/routes/routes.h"
#include "base/json.h"
#include "base/text.h"
#include "engine/store/catalog.h"

#define MAX_LISTED_CHECKPOINTS 1000

static bool is_listed(const json_t *items, const char *key, const char *name)
{
    for (size_t i = 0; i < json_array_size(items); i++)
        if (text_equal(json_string_value(json_object_get(json_array_get(items, i), key)), name))
            return true;
    return false;
}

/* Lists each name of each base model once. `key` is the member in which `describe` puts the name. */
static json_t *list_base_models(const struct engine *engine, const char *key,
                                json_t *(*describe)(const char *name, const struct served_model *model))
{
    json_t *items = json_array();
    const struct served_model *model;
    for (int group = 0; (model = engine_model(engine, group)); group++)
        for (const char *const *name = model->names; *name; name++)
            if (!is_listed(items, key, *name))
                json_list_add(&items, describe(*name, model));
    return items;
}

static json_t *describe_capabilities(const char *name, const struct served_model *model)
{
    return json_pack("{ss si sb sb}", "model_name", name, "max_context_length", model->config.context_length,
                     "trainable", true, "sampleable", true);
}

bool route_capabilities(struct http_request *request, struct error *err)
{
    json_t *models = list_base_models(request->engine, "model_name", describe_capabilities);
    return http_respond_json(request, 200, json_pack("{so}", "supported_models", models), err);
}

static json_t *describe_for_openai(const char *id, int64_t created, const char *owner)
{
    return json_pack("{ss ss sI ss}", "id", id, "object", "model", "created", (json_int_t)created, "owned_by", owner);
}

/* max_model_len is vLLM's name for the context length, and clients look for it. `capabilities` is Anthropic's. */
static json_t *describe_served(const char *id, const struct served_model *model)
{
    json_t *item = describe_for_openai(id, 0, "tinkerd");
    if (json_object_set_new(item, "max_model_len", json_integer(model->config.context_length)) == 0 &&
        json_object_set_new(
            item, "capabilities",
            json_pack("{s{sb}}", "image_input", "supported", vision_is_served(&model->config.vision))) == 0)
        return item;
    json_decref(item);
    return NULL;
}

struct listing {
    const char *owner;
    json_t *items;
};

static bool add_checkpoint(void *context, const void *item, struct error *err)
{
    struct listing *listing = context;
    const struct listed_checkpoint *checkpoint = item;
    json_list_add(&listing->items, describe_for_openai(checkpoint->path, checkpoint->created, listing->owner));
    return listing->items || fail(err, ERROR_SERVER, "out of memory");
}

bool route_list_models(struct http_request *request, struct error *err)
{
    struct listing listing = {request->tenant->name, list_base_models(request->engine, "id", describe_served)};
    struct catalog_search search = {request->tenant->name, .limit = MAX_LISTED_CHECKPOINTS, .kind = CHECKPOINT_SAMPLER};
    int64_t total;
    if (catalog_checkpoints(engine_store(request->engine), &search, add_checkpoint, &listing, &total, err))
        return http_respond_json(request, 200, json_pack("{ss so}", "object", "list", "data", listing.items), err);
    json_decref(listing.items);
    return false;
}

bool route_get_model(struct http_request *request, struct error *err)
{
    const char *id = request->path_parameters[0];
    struct named_weights weights;
    return prompts_find_weights(request, id, &weights, err) &&
           http_respond_json(request, 200, describe_served(id, engine_model(request->engine, weights.group)), err);
}
