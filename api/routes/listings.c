/* Looking up sessions, runs and checkpoints. */
#include "api/codec/listed.h"
#include "api/routes/routes.h"
#include "base/json.h"

struct page {
    struct search search;
    listed_encoder *encode;
    json_t *items;
    json_t *last_cursor; /* what a search takes to go on after them */
    int64_t total;
};

static struct page new_page(const struct exchange *exchange, listed_encoder *encode, int64_t limit)
{
    return (struct page){{exchange->tenant->name, .limit = limit, .kind = -1}, encode};
}

static void add_item(void *context, const void *item)
{
    struct page *page = context;
    json_t *json = page->encode(item);
    json_decref(page->last_cursor);
    page->last_cursor = json_incref(json_object_get(json, "cursor"));
    json_object_del(json, "cursor");
    json_list_add(&page->items, json);
}

static bool fill(struct exchange *exchange, catalog_lister *list, struct page *page, struct error *err)
{
    page->items = json_array();
    return list(engine_store(exchange->engine), &page->search, add_item, page, &page->total, err) &&
           (page->items || fail(err, ERROR_SERVER, "out of memory"));
}

static bool fill_from_query(struct exchange *exchange, catalog_lister *list, struct page *page, struct error *err)
{
    return search_decode_query(exchange->json, &exchange->arena, &page->search, err) && fill(exchange, list, page, err);
}

static bool free_page(struct page *page, bool ok)
{
    json_decref(page->items);
    json_decref(page->last_cursor);
    return ok;
}

static bool respond_page(struct exchange *exchange, const char *key, const struct page *page, struct error *err)
{
    return exchange_respond(exchange, 200,
                            json_pack("{sO s{sI sI sI}}", key, page->items, "cursor", "offset",
                                      (json_int_t)page->search.offset, "limit", (json_int_t)page->search.limit,
                                      "total_count", (json_int_t)page->total),
                            err);
}

static bool require_one(const struct page *page, const char *what, struct error *err)
{
    return json_array_size(page->items) > 0 ||
           fail(err, ERROR_NOT_FOUND, "this key has no %s %.100s", what, page->search.id);
}

static bool search(struct exchange *exchange, const char *key, catalog_lister *list, listed_encoder *encode,
                   struct error *err)
{
    struct page page = new_page(exchange, encode, 50);
    return free_page(&page, search_decode(exchange->json, &exchange->arena, &page.search, err) &&
                                fill(exchange, list, &page, err) &&
                                exchange_respond(exchange, 200,
                                                 json_pack("{sO sO?}", key, page.items, "next_cursor",
                                                           page.total > page.search.limit ? page.last_cursor : NULL),
                                                 err));
}

bool route_list_sessions(struct exchange *exchange, struct error *err)
{
    struct page page = new_page(exchange, listed_session_id, 20);
    return free_page(&page, fill_from_query(exchange, catalog_sessions, &page, err) &&
                                respond_page(exchange, "sessions", &page, err));
}

bool route_get_session(struct exchange *exchange, struct error *err)
{
    struct page page = new_page(exchange, listed_session_details, 1);
    page.search.id = exchange->parameters[0];
    return free_page(&page, fill(exchange, catalog_sessions, &page, err) && require_one(&page, "session", err) &&
                                exchange_respond(exchange, 200, json_incref(json_array_get(page.items, 0)), err));
}

bool route_search_sessions(struct exchange *exchange, struct error *err)
{
    return search(exchange, "sessions", catalog_sessions, listed_session_summary, err);
}

static bool add_last_checkpoints(struct exchange *exchange, json_t *runs, struct error *err)
{
    static const char *const keys[] = {
        [CHECKPOINT_STATE] = "last_checkpoint", [CHECKPOINT_SAMPLER] = "last_sampler_checkpoint"};
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(runs) * COUNT_OF(keys); i++) {
        json_t *run = json_array_get(runs, i / COUNT_OF(keys));
        struct page page = new_page(exchange, listed_checkpoint, 1);
        page.search.with_published = true;
        page.search.id = json_string_value(json_object_get(run, "training_run_id"));
        page.search.kind = (int)(i % COUNT_OF(keys));
        ok = fill(exchange, catalog_checkpoints, &page, err) &&
             (page.total == 0 || json_object_set(run, keys[page.search.kind], json_array_get(page.items, 0)) == 0 ||
              fail(err, ERROR_SERVER, "out of memory"));
        free_page(&page, ok);
    }
    return ok;
}

bool route_list_runs(struct exchange *exchange, struct error *err)
{
    struct page page = new_page(exchange, listed_run, 20);
    return free_page(&page, fill_from_query(exchange, catalog_runs, &page, err) &&
                                add_last_checkpoints(exchange, page.items, err) &&
                                respond_page(exchange, "training_runs", &page, err));
}

bool route_get_run(struct exchange *exchange, struct error *err)
{
    struct page page = new_page(exchange, listed_run, 1);
    page.search.id = exchange->parameters[0];
    return free_page(&page, fill_from_query(exchange, catalog_runs, &page, err) && require_one(&page, "run", err) &&
                                add_last_checkpoints(exchange, page.items, err) &&
                                exchange_respond(exchange, 200, json_incref(json_array_get(page.items, 0)), err));
}

bool route_list_checkpoints(struct exchange *exchange, struct error *err)
{
    struct page page = new_page(exchange, listed_checkpoint, 100);
    return free_page(&page, fill_from_query(exchange, catalog_checkpoints, &page, err) &&
                                respond_page(exchange, "checkpoints", &page, err));
}

bool route_list_runs_checkpoints(struct exchange *exchange, struct error *err)
{
    struct page run = new_page(exchange, listed_run, 1), page = new_page(exchange, listed_checkpoint, INT32_MAX);
    run.search.id = page.search.id = exchange->parameters[0];
    run.search.with_published = page.search.with_published = true;
    return free_page(&run, fill(exchange, catalog_runs, &run, err) && require_one(&run, "run", err)) &&
           free_page(&page, fill(exchange, catalog_checkpoints, &page, err) &&
                                exchange_respond(exchange, 200, json_pack("{sO}", "checkpoints", page.items), err));
}

bool route_search_checkpoints(struct exchange *exchange, struct error *err)
{
    return search(exchange, "checkpoints", catalog_checkpoints, listed_checkpoint, err);
}
