#include "engine/head/tenants.h"

#include "base/text.h"
#include "engine/head/sampling/cancellation.h"
#include "engine/head/state.h"
#include "engine/store/keys.h"

#include <stdlib.h>

struct tenant *tenants_get(struct engine *engine, const char *name, struct error *err)
{
    pthread_mutex_lock(&engine->lock);
    struct tenant *tenant = table_get(&engine->tenants, name);
    if (!tenant && (tenant = memory_new(1, sizeof *tenant, err))) {
        *tenant = (struct tenant){.is_admin = text_equal(name, ADMIN_TENANT), .handle = workers_new_handle()};
        TAILQ_INIT(&tenant->backlog);
        TAILQ_INIT(&tenant->awaiting_memory);
        TAILQ_INIT(&tenant->digests.list);
        recorder_init(engine, tenant);
        text_copy(tenant->name, sizeof tenant->name, name);
        if (!table_add(&engine->tenants, tenant->name, tenant, err)) {
            free(tenant);
            tenant = NULL;
        }
    }
    pthread_mutex_unlock(&engine->lock);
    return tenant;
}

struct tenant *tenants_authenticate(struct engine *engine, const char *key)
{
    struct secret_text hash = secret_hash(key, NULL);
    char name[TENANT_NAME_SIZE] = "";
    if (secret_matches(key, store_admin_key(engine->store)))
        text_copy(name, sizeof name, ADMIN_TENANT);
    pthread_mutex_lock(&engine->lock);
    for (size_t i = 0; i < engine->keys.size / sizeof(struct key_entry); i++) {
        const struct key_entry *entry = (const struct key_entry *)engine->keys.data + i;
        if (secret_matches(hash.text, entry->hash.text))
            text_copy(name, sizeof name, entry->name);
    }
    pthread_mutex_unlock(&engine->lock);
    struct error ignored;
    return name[0] ? tenants_get(engine, name, &ignored) : NULL;
}

/* Call with the engine's lock held. */
static void mark_revoked(struct engine *engine)
{
    struct tenant *tenant;
    table_foreach (tenant, &engine->tenants)
        tenant->is_revoked = !tenant->is_admin;
    for (size_t i = 0; i < engine->keys.size / sizeof(struct key_entry); i++)
        if ((tenant = table_get(&engine->tenants, ((const struct key_entry *)engine->keys.data)[i].name)))
            tenant->is_revoked = false;
}

bool tenants_load_keys(struct engine *engine, struct error *err)
{
    struct buffer keys = {0};
    bool ok = keys_read(store_directory(engine->store), &keys, err);
    if (ok) {
        pthread_mutex_lock(&engine->lock);
        struct buffer old = engine->keys;
        engine->keys = keys;
        keys = old;
        mark_revoked(engine);
        pthread_mutex_unlock(&engine->lock);
        cancellation_sweep(engine);
    }
    buffer_free(&keys);
    return ok;
}

bool tenants_check_room(struct engine *engine, const struct tenant *tenant, enum held_kind kind, struct error *err)
{
    static const char close_clients[] = "close some of its clients, or wait for the server's --session-lifetime";
    static const struct {
        int limit;
        const char *name, *advice;
    } kinds[HELD_KINDS] = {
        [HELD_SESSIONS] = {16384, "open sessions", close_clients},
        [HELD_RUNS] = {4096, "runs", close_clients},
        [HELD_SAMPLERS] = {32768, "samplers", close_clients},
        [HELD_REQUESTS] = {131072, "waiting requests", "wait for some results before sending more"},
    };
    pthread_mutex_lock(&engine->lock);
    bool has_room = tenant->held[kind] < kinds[kind].limit;
    pthread_mutex_unlock(&engine->lock);
    return has_room || fail(err, ERROR_USER, "a key may have %d %s at most: %s", kinds[kind].limit, kinds[kind].name,
                            kinds[kind].advice);
}
