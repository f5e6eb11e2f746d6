/* The routes that list, search and describe sessions, runs and checkpoints. */
#include "api/codec/catalog_json.h"
#include "api/routes/routes.h"
#include "base/json.h"

/* One page of a search's results. */
struct page {
    struct catalog_search search;
    catalog_encoder *encode;
    json_t *items;
    json_t *last_cursor; /* the last item's cursor, from which a search can continue */
    int64_t total;       /* matches on all pages */
};

static struct page new_page(const struct http_request *request, catalog_encoder *encode, int64_t limit)
{
    return (struct page){{request->tenant->name, .limit = limit, .kind = -1}, encode};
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

static bool fill_page(struct http_request *request, catalog_lister *list, struct page *page, struct error *err)
{
    page->items = json_array();
    return list(engine_store(request->engine), &page->search, add_item, page, &page->total, err) &&
           (page->items || fail(err, ERROR_SERVER, "out of memory"));
}

static bool fill_page_from_query(struct http_request *request, catalog_lister *list, struct page *page,
                                 struct error *err)
{
    return catalog_json_parse_query(request->json, &request->arena, &page->search, err) &&
           fill_page(request, list, page, err);
}

/* Returns `ok`, so that it can wrap the expression that uses the page. */
static bool free_page(struct page *page, bool ok)
{
    json_decref(page->items);
    json_decref(page->last_cursor);
    return ok;
}

static bool respond_page(struct http_request *request, const char *key, const struct page *page, struct error *err)
{
    return http_respond_json(request, 200,
                             json_pack("{sO s{sI sI sI}}", key, page->items, "cursor", "offset",
                                       (json_int_t)page->search.offset, "limit", (json_int_t)page->search.limit,
                                       "total_count", (json_int_t)page->total),
                             err);
}

static bool require_found(const struct page *page, const char *what, struct error *err)
{
    return json_array_size(page->items) > 0 ||
           fail(err, ERROR_NOT_FOUND, "this key has no %s %.100s", what, page->search.id);
}

static bool search(struct http_request *request, const char *key, catalog_lister *list, catalog_encoder *encode,
                   struct error *err)
{
    struct page page = new_page(request, encode, 50);
    return free_page(&page, catalog_json_parse_search(request->json, &request->arena, &page.search, err) &&
                                fill_page(request, list, &page, err) &&
                                http_respond_json(request, 200,
                                                  json_pack("{sO sO?}", key, page.items, "next_cursor",
                                                            page.total > page.search.limit ? page.last_cursor : NULL),
                                                  err));
}

bool route_list_sessions(struct http_request *request, struct error *err)
{
    struct page page = new_page(request, catalog_json_session_id, 20);
    return free_page(&page, fill_page_from_query(request, catalog_sessions, &page, err) &&
                                respond_page(request, "sessions", &page, err));
}

bool route_get_session(struct http_request *request, struct error *err)
{
    struct page page = new_page(request, catalog_json_session_details, 1);
    page.search.id = request->path_parameters[0];
    return free_page(&page, fill_page(request, catalog_sessions, &page, err) && require_found(&page, "session", err) &&
                                http_respond_json(request, 200, json_incref(json_array_get(page.items, 0)), err));
}

bool route_search_sessions(struct http_request *request, struct error *err)
{
    return search(request, "sessions", catalog_sessions, catalog_json_session_summary, err);
}

/* Adds to each run its latest training checkpoint and its latest sampler checkpoint. */
static bool add_last_checkpoints(struct http_request *request, json_t *runs, struct error *err)
{
    static const char *const keys[] = {
        [CHECKPOINT_STATE] = "last_checkpoint", [CHECKPOINT_SAMPLER] = "last_sampler_checkpoint"};
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(runs) * COUNT_OF(keys); i++) {
        json_t *run = json_array_get(runs, i / COUNT_OF(keys));
        struct page page = new_page(request, catalog_json_checkpoint, 1);
        page.search.with_published = true;
        page.search.id = json_string_value(json_object_get(run, "training_run_id"));
        page.search.kind = (int)(i % COUNT_OF(keys));
        ok = fill_page(request, catalog_checkpoints, &page, err) &&
             (page.total == 0 || json_object_set(run, keys[page.search.kind], json_array_get(page.items, 0)) == 0 ||
              fail(err, ERROR_SERVER, "out of memory"));
        free_page(&page, ok);
    }
    return ok;
}

bool route_list_runs(struct http_request *request, struct error *err)
{
    struct page page = new_page(request, catalog_json_run, 20);
    return free_page(&page, fill_page_from_query(request, catalog_runs, &page, err) &&
                                add_last_checkpoints(request, page.items, err) &&
                                respond_page(request, "training_runs", &page, err));
}

bool route_get_run(struct http_request *request, struct error *err)
{
    struct page page = new_page(request, catalog_json_run, 1);
    page.search.id = request->path_parameters[0];
    return free_page(&page, fill_page_from_query(request, catalog_runs, &page, err) &&
                                require_found(&page, "run", err) && add_last_checkpoints(request, page.items, err) &&
                                http_respond_json(request, 200, json_incref(json_array_get(page.items, 0)), err));
}

bool route_list_checkpoints(struct http_request *request, struct error *err)
{
    struct page page = new_page(request, catalog_json_checkpoint, 100);
    return free_page(&page, fill_page_from_query(request, catalog_checkpoints, &page, err) &&
                                respond_page(request, "checkpoints", &page, err));
}

bool route_list_run_checkpoints(struct http_request *request, struct error *err)
{
    struct page run = new_page(request, catalog_json_run, 1),
                page = new_page(request, catalog_json_checkpoint, INT32_MAX);
    run.search.id = page.search.id = request->path_parameters[0];
    run.search.with_published = page.search.with_published = true;
    return free_page(&run, fill_page(request, catalog_runs, &run, err) && require_found(&run, "run", err)) &&
           free_page(&page, fill_page(request, catalog_checkpoints, &page, err) &&
                                http_respond_json(request, 200, json_pack("{sO}", "checkpoints", page.items), err));
}

bool route_search_checkpoints(struct http_request *request, struct error *err)
{
    return search(request, "checkpoints", catalog_checkpoints, catalog_json_checkpoint, err);
}
