/* The routes that list, search and describe sessions, runs and checkpoints. A listing is written to the response item
 * by item, so that it takes no more memory than its text. */
#include "api/codec/catalog_json.h"
#include "api/routes/routes.h"
#include "base/json.h"
#include "base/text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MAX_LISTING_SIZE (32 * MIB)

/* One page of a search's results. */
struct page {
    struct http_request *request;
    catalog_lister *list;
    catalog_encoder *encode;
    struct catalog_search search;
    json_t *item;   /* the last item so far */
    json_t *cursor; /* that item's cursor, from which a search can continue */
    int64_t total;  /* see catalog_lister */
};

static struct page new_page(struct http_request *request, catalog_lister *list, catalog_encoder *encode, int64_t limit)
{
    return (struct page){request, list, encode, {request->tenant->name, .limit = limit, .kind = -1}};
}

/* Returns `ok`, so that it can wrap the expression that uses the page. */
static bool free_page(struct page *page, bool ok)
{
    json_decref(page->item);
    json_decref(page->cursor);
    return ok;
}

static bool visit_page(struct page *page, catalog_visitor *visit, struct error *err)
{
    return page->list(engine_store(page->request->engine), &page->search, visit, page, &page->total, err);
}

static catalog_visitor keep_item;

/* Adds to a run its latest training checkpoint and its latest sampler checkpoint. */
static bool add_last_checkpoints(struct http_request *request, json_t *run, struct error *err)
{
    static const char *const keys[] = {
        [CHECKPOINT_STATE] = "last_checkpoint", [CHECKPOINT_SAMPLER] = "last_sampler_checkpoint"};
    bool ok = true;
    for (int kind = 0; ok && kind < (int)COUNT_OF(keys); kind++) {
        struct page page = new_page(request, catalog_checkpoints, catalog_json_checkpoint, 1);
        page.search.with_published = true;
        page.search.id = json_string_value(json_object_get(run, "training_run_id"));
        page.search.kind = kind;
        ok = free_page(&page, visit_page(&page, keep_item, err) &&
                                  (!page.item || json_object_set(run, keys[kind], page.item) == 0 ||
                                   fail(err, ERROR_SERVER, "out of memory")));
    }
    return ok;
}

/* Encodes an item in place of the page's previous one. */
static bool keep_item(void *context, const void *item, struct error *err)
{
    struct page *page = context;
    free_page(page, true);
    page->item = page->encode(item);
    page->cursor = json_incref(json_object_get(page->item, "cursor"));
    json_object_del(page->item, "cursor");
    if (!page->item)
        return fail(err, ERROR_SERVER, "out of memory");
    return page->list != catalog_runs || add_last_checkpoints(page->request, page->item, err);
}

static bool write_text(struct page *page, const char *text, struct error *err)
{
    return buffer_append(&page->request->response, text, strlen(text), err);
}

static bool write_json(struct page *page, const json_t *json, struct error *err)
{
    char *text = json ? json_dumps(json, JSON_COMPACT | JSON_ENCODE_ANY) : NULL;
    bool ok = text ? write_text(page, text, err) : fail(err, ERROR_SERVER, "out of memory");
    free(text);
    return ok;
}

static bool write_item(void *context, const void *item, struct error *err)
{
    struct page *page = context;
    return write_text(page, page->item ? "," : "", err) && keep_item(page, item, err) &&
           write_json(page, page->item, err) &&
           (page->request->response.size <= MAX_LISTING_SIZE ||
            fail(err, ERROR_USER, "the listing is larger than %s: ask for it in pages, with a lower limit or a search",
                 text_size(MAX_LISTING_SIZE).text));
}

/* Starts the response's object, with the page's items as its member `key`. */
static bool write_items(struct page *page, const char *key, struct error *err)
{
    return write_text(page, "{\"", err) && write_text(page, key, err) && write_text(page, "\":[", err) &&
           visit_page(page, write_item, err) && write_text(page, "]", err);
}

static bool end_response(struct page *page, struct error *err)
{
    page->request->status = 200;
    page->request->content_type = JSON_TYPE;
    return write_text(page, "}", err);
}

static bool write_position(struct page *page, struct error *err)
{
    char text[160];
    text_format(text, sizeof text,
                ",\"cursor\":{\"offset\":%" PRId64 ",\"limit\":%" PRId64 ",\"total_count\":%" PRId64 "}",
                page->search.offset, page->search.limit, page->total);
    return write_text(page, text, err);
}

static bool read_query(struct page *page, struct error *err)
{
    return catalog_json_parse_query(page->request->json, &page->request->arena, &page->search, err);
}

/* Responds with the page that the URL's query asks for, by offset and limit. */
static bool respond_listing(struct page page, const char *key, struct error *err)
{
    page.search.counts_all = true;
    return free_page(&page, read_query(&page, err) && write_items(&page, key, err) && write_position(&page, err) &&
                                end_response(&page, err));
}

/* Responds with the page that the body asks for, by filters and a cursor. */
static bool respond_search(struct page page, const char *key, struct error *err)
{
    return free_page(
        &page, catalog_json_parse_search(page.request->json, &page.request->arena, &page.search, err) &&
                   write_items(&page, key, err) && write_text(&page, ",\"next_cursor\":", err) &&
                   write_json(&page, page.total > page.search.limit && page.cursor ? page.cursor : json_null(), err) &&
                   end_response(&page, err));
}

/* Finds the item whose id is in the URL's path. */
static bool find_item(struct page *page, const char *what, struct error *err)
{
    page->search.id = page->request->path_parameters[0];
    return visit_page(page, keep_item, err) &&
           (page->item || fail(err, ERROR_NOT_FOUND, "this key has no %s %.100s", what, page->search.id));
}

bool route_list_sessions(struct http_request *request, struct error *err)
{
    return respond_listing(new_page(request, catalog_sessions, catalog_json_session_id, 20), "sessions", err);
}

bool route_get_session(struct http_request *request, struct error *err)
{
    struct page page = new_page(request, catalog_sessions, catalog_json_session_details, 1);
    return free_page(&page,
                     find_item(&page, "session", err) && http_respond_json(request, 200, json_incref(page.item), err));
}

bool route_search_sessions(struct http_request *request, struct error *err)
{
    return respond_search(new_page(request, catalog_sessions, catalog_json_session_summary, 50), "sessions", err);
}

bool route_list_runs(struct http_request *request, struct error *err)
{
    return respond_listing(new_page(request, catalog_runs, catalog_json_run, 20), "training_runs", err);
}

bool route_get_run(struct http_request *request, struct error *err)
{
    struct page page = new_page(request, catalog_runs, catalog_json_run, 1);
    return free_page(&page, read_query(&page, err) && find_item(&page, "run", err) &&
                                http_respond_json(request, 200, json_incref(page.item), err));
}

bool route_list_checkpoints(struct http_request *request, struct error *err)
{
    return respond_listing(new_page(request, catalog_checkpoints, catalog_json_checkpoint, 100), "checkpoints", err);
}

bool route_list_run_checkpoints(struct http_request *request, struct error *err)
{
    struct page run = new_page(request, catalog_runs, catalog_json_run, 1),
                page = new_page(request, catalog_checkpoints, catalog_json_checkpoint, INT32_MAX);
    page.search.id = request->path_parameters[0];
    run.search.with_published = page.search.with_published = true;
    return free_page(&run, find_item(&run, "run", err)) &&
           free_page(&page, write_items(&page, "checkpoints", err) && end_response(&page, err));
}

bool route_search_checkpoints(struct http_request *request, struct error *err)
{
    return respond_search(new_page(request, catalog_checkpoints, catalog_json_checkpoint, 50), "checkpoints", err);
}
