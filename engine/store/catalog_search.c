/* The catalog's searches. A search alternates between two kinds of short transaction: a scan tests rows, newest first,
 * and a read fetches those that matched and lie on the requested page. The filters are a column of the scan and not its
 * WHERE clause, so that each step of the statement does the work of one row, and the scan can stop after any. */
#include "base/clock.h"
#include "base/text.h"
#include "engine/store/catalog.h"
#include "engine/store/internal.h"

#include <inttypes.h>
#include <time.h>

#define TRANSACTION_SECONDS 0.001
#define MAX_ROWS_PER_READ 256

/* All statements bind the same numbered parameters, in the order in which `begin` lists them. */
#define AMONG(value, list) "(" list " IS NULL OR " value " IN (SELECT value FROM json_each(" list ")))"
#define HAS_PAIRS(map)                                                                                                 \
    "(?6 IS NULL OR NOT EXISTS (SELECT key, value FROM json_each(?6) EXCEPT SELECT key, value FROM json_each(" map ")" \
    ")"                                                                                                                \
    ")"
#define LIVE "(expires IS NULL OR expires > ?12)"
#define DETAIL(name) "json_extract(" READABLE_JSON("details") ", '$." name "')"
#define PROJECT_OF_SESSION "coalesce(" DETAIL("project_id") ", 'default')"
#define PROJECT_OF_RUN "coalesce(project, (SELECT " PROJECT_OF_SESSION " FROM sessions WHERE id = session), 'default')"
#define SESSIONS_CHECKPOINTS "FROM checkpoints JOIN runs ON runs.number = run WHERE session = sessions.id AND " LIVE

/* Each statement gives a row's number first, and continues below the number ?14. */
#define BELOW_CURSOR(number) number " < ?14 ORDER BY " number " DESC"
#define SCAN(number, filter, tables) "SELECT " number ", iif(" filter ", 1, 0) FROM " tables " WHERE "
#define READ(number, columns, tables)                                                                        \
    "SELECT " number ", " columns " FROM " tables " WHERE " number " IN (SELECT value FROM json_each(?13)) " \
    "AND " BELOW_CURSOR(number)

/* Reads the columns of a row, and copies its texts so that they outlast the transaction. */
struct row_reader {
    struct database *database;
    struct arena arena;
    struct error *err;
};

union listed_item {
    struct listed_session session;
    struct listed_run run;
    struct listed_checkpoint checkpoint;
};

/* How one kind of item is searched. */
struct item_kind {
    const char *scan, *scan_by_id, *read;
    void (*read_item)(struct row_reader *reader, union listed_item *item);
    bool has_names; /* a search by both id and name finds the items that have either */
};

struct search_state {
    struct database *database;
    const struct catalog_search *search;
    const struct item_kind *kind;
    double began; /* when the transaction did */
    int64_t scan_cursor, read_cursor;
    bool scanned_all, read_all;
    int64_t matches;
    char rows[MAX_ROWS_PER_READ * sizeof "9223372036854775807," + sizeof "[]"]; /* to be read, as a JSON list */
};

static void begin(struct search_state *state, const char *sql, int64_t cursor, struct error *err)
{
    const struct catalog_search *search = state->search;
    database_begin(state->database, SURVIVES_CRASH, err);
    database_query(state->database, sql,
                   VALUES(TEXT(search->tenant), INTEGER(search->with_published), TEXT(search->owners),
                          TEXT(search->projects), TEXT(search->id), TEXT(search->metadata), TEXT(search->after),
                          TEXT(search->name_words), TEXT(search->statuses), TEXT(search->base_models),
                          INTEGER(search->kind), INTEGER(time(NULL)), TEXT(state->rows), INTEGER(cursor)));
    state->began = clock_now();
}

static bool is_time_up(const struct search_state *state)
{
    return clock_now() - state->began > TRANSACTION_SECONDS;
}

/* The database's lock is not fair, so after a long transaction this leaves it to others for as long again. */
static bool end(struct search_state *state)
{
    double seconds = clock_now() - state->began;
    bool ok = database_end(state->database);
    if (seconds > TRANSACTION_SECONDS)
        clock_sleep(seconds);
    return ok;
}

/* Tests rows for a while, and sets `rows` to those that are to be read. */
static bool scan_rows(struct search_state *state, struct error *err)
{
    const struct catalog_search *search = state->search;
    char rows[sizeof state->rows] = "";
    int count = 0;
    bool by_id = search->id && search->id[0] && !(search->name_words && state->kind->has_names);
    begin(state, by_id ? state->kind->scan_by_id : state->kind->scan, state->scan_cursor, err);
    do {
        state->scanned_all =
            (!search->counts_all && state->matches > search->offset + search->limit) || !database_next(state->database);
        if (state->scanned_all)
            break;
        state->scan_cursor = database_integer(state->database);
        if (database_integer(state->database) && ++state->matches > search->offset &&
            state->matches - search->offset <= search->limit)
            text_append(rows, sizeof rows, "%s%" PRId64, count++ ? "," : "", state->scan_cursor);
    } while (count < MAX_ROWS_PER_READ && !is_time_up(state));
    bool ok = end(state);
    text_format(state->rows, sizeof state->rows, "[%s]", rows);
    state->read_all = count == 0;
    return ok;
}

/* Reads rows for a while, and then visits them. */
static bool read_rows(struct search_state *state, catalog_visitor *visit, void *context, struct error *err)
{
    union listed_item items[MAX_ROWS_PER_READ];
    struct row_reader reader = {state->database, .err = err};
    int count = 0;
    begin(state, state->kind->read, state->read_cursor, err);
    do {
        state->read_all = !database_next(state->database);
        if (state->read_all)
            break;
        state->read_cursor = database_integer(state->database);
        state->kind->read_item(&reader, &items[count++]);
    } while (count < MAX_ROWS_PER_READ && !is_time_up(state));
    bool ok = end(state);
    for (int i = 0; ok && i < count; i++)
        ok = visit(context, &items[i], err);
    arena_free(&reader.arena);
    return ok;
}

static bool list_items(struct store *store, const struct item_kind *kind, const struct catalog_search *search,
                       catalog_visitor *visit, void *context, int64_t *total, struct error *err)
{
    struct search_state state = {store->database,          search,          kind, .scan_cursor = INT64_MAX,
                                 .read_cursor = INT64_MAX, .read_all = true};
    bool ok = true;
    while (ok && !(state.scanned_all && state.read_all))
        ok = state.read_all ? scan_rows(&state, err) : read_rows(&state, visit, context, err);
    *total = state.matches;
    return ok;
}

static const char *read_text(struct row_reader *reader)
{
    const char *view = database_text_view(reader->database);
    const char *copy = view ? arena_copy_text(&reader->arena, view, reader->err) : NULL;
    if (view && !copy)
        database_abort(reader->database);
    return copy;
}

static void read_listed_session(struct row_reader *reader, union listed_item *item)
{
    struct listed_session *session = &item->session;
    session->id = read_text(reader);
    session->tenant = read_text(reader);
    session->project = read_text(reader);
    session->display_name = read_text(reader);
    session->metadata = read_text(reader);
    session->finish_reason = read_text(reader);
    session->finish_detail = read_text(reader);
    session->created = database_integer(reader->database);
    session->checkpoints = database_integer(reader->database);
    session->checkpoint_bytes = database_integer(reader->database);
    session->runs = read_text(reader);
    session->samplers = read_text(reader);
}

bool catalog_sessions(struct store *store, const struct catalog_search *search, catalog_visitor *visit, void *context,
                      int64_t *total, struct error *err)
{
    /* clang-format off */
#define SCAN_SESSIONS SCAN("rowid",                                                                                    \
    "tenant = ?1 AND (?7 IS NULL OR rowid < (SELECT rowid FROM sessions WHERE id = ?7)) AND " AMONG("tenant", "?3")    \
    " AND " AMONG("coalesce(finish_reason, 'active')", "?9") " AND " AMONG(PROJECT_OF_SESSION, "?4")                   \
    " AND " HAS_PAIRS(READABLE_JSON("details") ", '$.user_metadata'")                                                  \
    " AND (?8 IS NULL OR id = ?5 OR NOT EXISTS (SELECT 1 FROM"                                                         \
    "   (SELECT lower(coalesce(" DETAIL("display_name") ", '')) AS name LIMIT 1) CROSS JOIN json_each(?8)"             \
    "   WHERE NOT instr(name, lower(value))))",                                                                        \
    "sessions")
    static const struct item_kind sessions = {
        SCAN_SESSIONS BELOW_CURSOR("rowid"),
        SCAN_SESSIONS "id = ?5 AND " BELOW_CURSOR("rowid"),
        READ("rowid",
             "id, tenant, " PROJECT_OF_SESSION ", " DETAIL("display_name") ", " DETAIL("user_metadata") ","
             " finish_reason, finish_detail, created,"
             " (SELECT count(*) " SESSIONS_CHECKPOINTS "), (SELECT sum(size) " SESSIONS_CHECKPOINTS "),"
             " (SELECT json_group_array(id) FROM runs WHERE session = sessions.id),"
             " (SELECT json_group_array(id) FROM samplers WHERE session = sessions.id)",
             "sessions"),
        read_listed_session,
        .has_names = true,
    };
    /* clang-format on */
    return list_items(store, &sessions, search, visit, context, total, err);
}

static void read_listed_run(struct row_reader *reader, union listed_item *item)
{
    struct listed_run *run = &item->run;
    run->id = read_text(reader);
    run->tenant = read_text(reader);
    run->base_model = read_text(reader);
    run->metadata = read_text(reader);
    run->rank = database_integer(reader->database);
    run->last_request = database_integer(reader->database);
}

bool catalog_runs(struct store *store, const struct catalog_search *search, catalog_visitor *visit, void *context,
                  int64_t *total, struct error *err)
{
    /* clang-format off */
#define SCAN_RUNS SCAN("number",                                                                                       \
    "(tenant = ?1 OR (?2 AND EXISTS (SELECT 1 FROM checkpoints WHERE run = runs.number AND public AND " LIVE ")))"     \
    " AND " AMONG(PROJECT_OF_RUN, "?4"),                                                                               \
    "runs")
    static const struct item_kind runs = {
        SCAN_RUNS BELOW_CURSOR("number"),
        SCAN_RUNS "id = ?5 AND " BELOW_CURSOR("number"),
        READ("number", "id, tenant, base_model, metadata, rank, coalesce(last_request, created)", "runs"),
        read_listed_run,
    };
    /* clang-format on */
    return list_items(store, &runs, search, visit, context, total, err);
}

static void read_listed_checkpoint(struct row_reader *reader, union listed_item *item)
{
    struct listed_checkpoint *checkpoint = &item->checkpoint;
    checkpoint->cursor = read_text(reader);
    checkpoint->path = read_text(reader);
    checkpoint->base_model = read_text(reader);
    checkpoint->metadata = read_text(reader);
    checkpoint->kind = database_integer(reader->database);
    checkpoint->size = database_integer(reader->database);
    checkpoint->created = database_integer(reader->database);
    checkpoint->expires = database_integer(reader->database);
    checkpoint->is_public = database_integer(reader->database);
}

bool catalog_checkpoints(struct store *store, const struct catalog_search *search, catalog_visitor *visit,
                         void *context, int64_t *total, struct error *err)
{
    /* clang-format off */
#define WITH_RUNS "checkpoints CROSS JOIN runs ON runs.number = run" /* CROSS keeps the checkpoints in the outer loop */
#define SCAN_CHECKPOINTS SCAN("checkpoints.number",                                                                    \
    "(tenant = ?1 OR (?2 AND public)) AND (?7 IS NULL OR checkpoints.number < ?7 + 0) AND ?11 IN (-1, kind)"           \
    " AND " LIVE " AND " AMONG("tenant", "?3") " AND " AMONG("base_model", "?10") " AND " AMONG(PROJECT_OF_RUN, "?4")  \
    " AND " HAS_PAIRS(READABLE_JSON("checkpoints.metadata")),                                                          \
    WITH_RUNS)
    static const struct item_kind checkpoints = {
        SCAN_CHECKPOINTS BELOW_CURSOR("checkpoints.number"),
        SCAN_CHECKPOINTS "run = (SELECT number FROM runs WHERE id = ?5) AND " BELOW_CURSOR("checkpoints.number"),
        READ("checkpoints.number",
             "checkpoints.number, path, base_model, checkpoints.metadata, kind, size, checkpoints.created, expires,"
             " public",
             WITH_RUNS),
        read_listed_checkpoint,
    };
    /* clang-format on */
    return list_items(store, &checkpoints, search, visit, context, total, err);
}
