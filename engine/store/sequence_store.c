#include "engine/store/sequence_store.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/text.h"
#include "engine/request.h"
#include "engine/store/database.h"

#include <stdlib.h>
#include <time.h>
#include <unistd.h>

/* A client is given this part of the lifetime, an hour by default, to get round to a record. Until then a new record
 * does not make room for others, and after a restart no record expires. */
#define GRACE (1.0 / 24)

#define PART_OVERHEAD 256 /* counted for each part, on top of its cells */
#define COLLECTED_PARTS "256"
#define VACUUMED_PAGES "256"

#define WRITING "0"
#define SERVED "1"
#define DROPPED "2"
#define DROP "UPDATE records SET state = " DROPPED ", sample = NULL, size = 0 "

/* Times are milliseconds since 1970. A released migration is never edited. */
static const char *const migrations[] = {
    "CREATE TABLE records ("
    "  number INTEGER PRIMARY KEY, tenant TEXT NOT NULL, session TEXT NOT NULL, state INTEGER NOT NULL,"
    "  size INTEGER NOT NULL,"              /* what counts against the tenant */
    "  sample TEXT UNIQUE,"                 /* the id of the sample's future, while the record is SERVED */
    "  used_at INTEGER, may_go_at INTEGER," /* when it was made or last used, and from when it may make room */
    "  checksum INTEGER, digests BLOB"
    ");"
    "CREATE INDEX records_by_age ON records (state, used_at);"
    "CREATE INDEX records_by_tenant ON records (tenant, state, used_at, may_go_at);"
    "CREATE INDEX records_by_session ON records (session);"

    "CREATE TABLE parts ("
    "  record INTEGER NOT NULL, completion INTEGER NOT NULL, part INTEGER NOT NULL, checksum INTEGER NOT NULL,"
    "  cells BLOB NOT NULL, UNIQUE (record, completion, part)"
    ");"

    "CREATE TABLE usage (tenant TEXT PRIMARY KEY, size INTEGER NOT NULL) WITHOUT ROWID;"
    "CREATE TRIGGER record_added AFTER INSERT ON records BEGIN"
    "  INSERT INTO usage VALUES (new.tenant, new.size) ON CONFLICT (tenant) DO UPDATE SET size = size + new.size;"
    "END;"
    "CREATE TRIGGER record_resized AFTER UPDATE OF size ON records BEGIN"
    "  UPDATE usage SET size = size + new.size - old.size WHERE tenant = new.tenant;"
    "END;",
};

struct sequence_store {
    char path[PATH_MAX], log_path[PATH_MAX];
    double lifetime, started_at;
    size_t limit;

    pthread_mutex_t lock;      /* held for the whole of a transaction */
    struct database *database; /* NULL until it is first needed */
    bool has_shrunk;           /* since its log was last emptied */
};

static int64_t milliseconds_from_now(double seconds)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (int64_t)(((double)now.tv_sec + (double)now.tv_nsec * 1e-9 + seconds) * 1000);
}

struct sequence_store *sequence_store_create(const char *directory, double lifetime, size_t limit, struct error *err)
{
    struct sequence_store *store = memory_new(1, sizeof *store, err);
    if (!store)
        return NULL;
    *store = (struct sequence_store){
        .lifetime = lifetime, .started_at = clock_now(), .limit = limit, .lock = PTHREAD_MUTEX_INITIALIZER};
    if (file_path(store->path, err, "%s/" SEQUENCE_STORE_FILE, directory) &&
        file_path(store->log_path, err, "%s-wal", store->path))
        return store;
    free(store);
    return NULL;
}

void sequence_store_destroy(struct sequence_store *store)
{
    if (store)
        database_close(store->database);
    free(store);
}

static void close_database(struct sequence_store *store)
{
    bool is_damaged = store->database && database_is_damaged(store->database);
    database_close(store->database);
    store->database = NULL;
    if (!is_damaged)
        return;
    log_error("%s is damaged, and is begun again: what samplers have recorded so far is lost", store->path);
    unlink(store->log_path);
    unlink(store->path);
}

static bool prepare_database(struct database *database, struct error *err)
{
    int format;
    if (!database_read_format(database, COUNT_OF(migrations), &format, err) ||
        (format == 0 &&
         !database_configure(database, "PRAGMA page_size = 16384; PRAGMA auto_vacuum = INCREMENTAL", err)) ||
        !database_configure(database, "PRAGMA secure_delete = OFF", err) ||
        !database_migrate(database, migrations, COUNT_OF(migrations), err))
        return false;
    database_begin(database, SURVIVES_CRASH, err);
    database_execute(database, DROP "WHERE state = " WRITING, NULL);
    return database_end(database);
}

static bool open_database(struct sequence_store *store, struct error *err)
{
    store->database = database_open(store->path, store->path, err);
    if (store->database && prepare_database(store->database, err))
        return true;
    close_database(store);
    err->kind = ERROR_SERVER;
    return false;
}

enum opening { IF_IT_EXISTS, CREATING };

/* Takes the lock and begins a transaction. Returns NULL, without the lock, if that fails or there is no database. Only
 * the second leaves `*ok` true. */
static struct database *begin(struct sequence_store *store, enum opening opening, enum durability durability, bool *ok,
                              struct error *err)
{
    pthread_mutex_lock(&store->lock);
    *ok = true;
    if (!store->database && file_exists(store->path))
        *ok = open_database(store, err) || !file_exists(store->path); /* a damaged one is gone now */
    if (*ok && !store->database && opening == CREATING)
        *ok = open_database(store, err);
    struct database *database = store->database;
    if (database)
        database_begin(database, durability, err);
    else
        pthread_mutex_unlock(&store->lock);
    return database;
}

/* Begins a transaction whose failure nobody is told of, because it will be tried again or does no harm. */
static struct database *begin_upkeep(struct sequence_store *store, struct error *ignored)
{
    bool ok;
    return begin(store, IF_IT_EXISTS, SURVIVES_CRASH, &ok, ignored);
}

bool sequence_store_begin(struct sequence_store *store, bool finishes_records, struct error *err)
{
    bool ok;
    return begin(store, CREATING, finishes_records ? SURVIVES_POWER_LOSS : SURVIVES_CRASH, &ok, err) != NULL;
}

bool sequence_store_end(struct sequence_store *store)
{
    bool ok = database_end(store->database);
    if (database_is_damaged(store->database))
        close_database(store);
    pthread_mutex_unlock(&store->lock);
    return ok;
}

/* Runs a query for one integer, and returns 0 if it gives no row. */
static int64_t query_integer(struct database *database, const char *sql, const struct value *values)
{
    database_query(database, sql, values);
    return database_next(database) ? database_integer(database) : 0;
}

static size_t usage_of(struct database *database, const char *tenant)
{
    return (size_t)query_integer(database, "SELECT size FROM usage WHERE tenant = ?", VALUES(TEXT(tenant)));
}

static bool make_room(struct sequence_store *store, const char *tenant, size_t size, struct error *err)
{
    while (usage_of(store->database, tenant) + size > store->limit && !database_has_failed(store->database)) {
        database_execute(store->database,
                         DROP "WHERE number = (SELECT number FROM records WHERE tenant = ? AND state = " SERVED
                              " AND may_go_at <= ? ORDER BY used_at LIMIT 1)",
                         VALUES(TEXT(tenant), INTEGER(milliseconds_from_now(0))));
        if (database_changes(store->database) == 0 && !database_has_failed(store->database))
            return fail(err, ERROR_USER,
                        "this key's records would exceed %s (the server's --record-limit), and none of them has been "
                        "trained on or is old enough to be dropped: train on them, or close the clients that made them",
                        text_size((double)store->limit).text);
    }
    return true;
}

bool sequence_store_add_part(struct sequence_store *store, const struct record_key *key, int completion, int part,
                             const struct buffer *cells, struct error *err)
{
    size_t size = cells->size + PART_OVERHEAD;
    if (!make_room(store, key->tenant, size, err))
        return false;
    database_execute(store->database,
                     "INSERT INTO records (number, tenant, session, state, size) VALUES (?1, ?2, ?3, " WRITING ", ?4) "
                     "ON CONFLICT (number) DO UPDATE SET size = size + ?4 WHERE state = " WRITING,
                     VALUES(INTEGER(key->number), TEXT(key->tenant), TEXT(key->session), INTEGER(size)));
    database_execute(store->database, "INSERT INTO parts VALUES (?1, ?2, ?3, checksum(?1, ?2, ?3, ?4), ?4)",
                     VALUES(INTEGER(key->number), INTEGER(completion), INTEGER(part), BLOB(cells)));
    return true;
}

bool sequence_store_finish(struct sequence_store *store, const struct record_key *key, const char *sample, size_t size,
                           const struct buffer *digests, struct error *err)
{
    database_execute(store->database, DROP "WHERE sample = ?", VALUES(TEXT(sample))); /* if it was sampled again */
    database_execute(store->database,
                     "UPDATE records SET state = " SERVED ", sample = ?2, used_at = ?3, may_go_at = ?4, digests = ?5, "
                     "checksum = checksum(?1, ?2, ?5) WHERE number = ?1 AND state = " WRITING
                     " AND (SELECT sum(length(cells)) FROM parts WHERE record = ?1) = ?6",
                     VALUES(INTEGER(key->number), TEXT(sample), INTEGER(milliseconds_from_now(0)),
                            INTEGER(milliseconds_from_now(store->lifetime * GRACE)), BLOB(digests), INTEGER(size)));
    return database_changes(store->database) == 1 || database_has_failed(store->database) ||
           fail(err, ERROR_SERVER, "its earlier parts have been lost");
}

void sequence_store_drop(struct sequence_store *store, const struct record_key *key)
{
    database_execute(store->database, DROP "WHERE number = ?", VALUES(INTEGER(key->number)));
}

/* Reads a row whose first column says whether its checksum holds, and whose second is a blob. Returns whether there was
 * such a row. */
static bool read_checked(struct sequence_store *store, struct buffer *out, struct error *err)
{
    out->size = 0;
    if (!database_next(store->database))
        return false;
    if (!database_integer(store->database)) {
        error_set(err, ERROR_SERVER, "%s has a damaged record", store->path);
        database_abort(store->database);
        return false;
    }
    database_blob(store->database, out);
    return true;
}

bool sequence_store_use(struct sequence_store *store, const char *sample, int64_t *number, struct buffer *digests,
                        struct error *err)
{
    bool ok;
    *number = 0;
    struct database *database = begin(store, IF_IT_EXISTS, SURVIVES_CRASH, &ok, err);
    if (!database)
        return ok;
    database_query(database,
                   "SELECT checksum = checksum(number, sample, digests), digests, number FROM records WHERE sample = ?",
                   VALUES(TEXT(sample)));
    if (read_checked(store, digests, err))
        *number = database_integer(database);
    ok = sequence_store_end(store);

    struct error ignored;
    if (ok && *number && (database = begin_upkeep(store, &ignored))) {
        database_execute(database, "UPDATE records SET used_at = ?2, may_go_at = ?2 WHERE number = ?1",
                         VALUES(INTEGER(*number), INTEGER(milliseconds_from_now(0))));
        (void)sequence_store_end(store);
    }
    return ok;
}

bool sequence_store_read_part(struct sequence_store *store, int64_t number, int completion, int part,
                              struct buffer *cells, struct error *err)
{
    bool ok;
    cells->size = 0;
    struct database *database = begin(store, IF_IT_EXISTS, SURVIVES_CRASH, &ok, err);
    if (!database)
        return ok;
    database_query(database,
                   "SELECT checksum = checksum(record, completion, part, cells), cells FROM parts "
                   "WHERE record = ? AND completion = ? AND part = ?",
                   VALUES(INTEGER(number), INTEGER(completion), INTEGER(part)));
    (void)read_checked(store, cells, err);
    return sequence_store_end(store);
}

/* Replaces `session` with the next one in order that has records. Returns false after the last. */
static bool next_session(struct sequence_store *store, char session[ID_SIZE])
{
    struct error ignored;
    struct database *database = begin_upkeep(store, &ignored);
    if (!database)
        return false;
    char previous[ID_SIZE];
    text_copy(previous, sizeof previous, session);
    database_query(database, "SELECT session FROM records WHERE session > ifnull(?, '') ORDER BY session LIMIT 1",
                   VALUES(TEXT(previous)));
    bool found = database_next(database);
    if (found)
        database_text(database, session, ID_SIZE);
    return sequence_store_end(store) && found;
}

static void run_upkeep(struct sequence_store *store, const char *sql, const struct value *values)
{
    struct error ignored;
    struct database *database = begin_upkeep(store, &ignored);
    if (!database)
        return;
    database_execute(database, sql, values);
    (void)sequence_store_end(store);
}

void sequence_store_expire(struct sequence_store *store, bool (*is_open)(void *context, const char *session),
                           void *context)
{
    if (clock_now() - store->started_at > store->lifetime * GRACE)
        run_upkeep(store, DROP "WHERE state = " SERVED " AND used_at < ?",
                   VALUES(INTEGER(milliseconds_from_now(-store->lifetime))));
    for (char session[ID_SIZE] = ""; next_session(store, session);)
        if (!is_open(context, session))
            run_upkeep(store, DROP "WHERE session = ? AND state != " DROPPED, VALUES(TEXT(session)));
}

/* Gives pages back to the file system while more than a quarter of the file is free. New records reuse the others. */
static bool shrink_file(struct sequence_store *store)
{
    struct database *database = store->database;
    int64_t free_pages = query_integer(database, "PRAGMA freelist_count", NULL);
    if (4 * free_pages <= query_integer(database, "PRAGMA page_count", NULL))
        return false;
    database_query(database, "PRAGMA incremental_vacuum(" VACUUMED_PAGES ")", NULL);
    bool shrank = false;
    while (database_next(database))
        shrank = store->has_shrunk = true;
    return shrank;
}

/* The file loses its pages only once the write-ahead log has been moved into it. */
static void finish_shrinking(struct sequence_store *store)
{
    struct error ignored;
    pthread_mutex_lock(&store->lock);
    if (store->has_shrunk && store->database)
        store->has_shrunk = !database_empty_log(store->database, &ignored);
    pthread_mutex_unlock(&store->lock);
}

bool sequence_store_collect(struct sequence_store *store)
{
    struct error ignored;
    struct database *database = begin_upkeep(store, &ignored);
    if (!database)
        return false;
    database_execute(database,
                     "DELETE FROM parts WHERE rowid IN (SELECT parts.rowid FROM records CROSS JOIN parts ON record = "
                     "number WHERE state = " DROPPED " LIMIT " COLLECTED_PARTS ")",
                     NULL);
    bool more = database_changes(database) > 0;
    database_execute(database,
                     "DELETE FROM records WHERE number IN (SELECT number FROM records WHERE state = " DROPPED
                     " LIMIT " COLLECTED_PARTS ") AND NOT EXISTS (SELECT 1 FROM parts WHERE record = number)",
                     NULL);
    more = more || database_changes(database) > 0 || shrink_file(store);
    if (sequence_store_end(store) && more)
        return true;
    finish_shrinking(store);
    return false;
}

size_t sequence_store_usage(struct sequence_store *store, const char *tenant)
{
    struct error ignored;
    struct database *database = begin_upkeep(store, &ignored);
    size_t usage = database ? usage_of(database, tenant) : 0;
    return database && sequence_store_end(store) ? usage : 0;
}
