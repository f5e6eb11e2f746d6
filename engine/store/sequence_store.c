#include "engine/store/sequence_store.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/secret.h"
#include "base/text.h"
#include "engine/store/database.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

/* A client is given this part of the lifetime, an hour by default, to get round to a record. Until then a new record
 * does not make room for others, and after a restart no record expires. */
#define GRACE (1.0 / 24)

/* All records together get this part of the space that the disk would have free without them. The journal and the
 * checkpoints need the rest, and so does deleting records. Short records take up to twice what they count. */
#define DISK_SHARE (1.0 / 3)

#define PAGE_BYTES 16384
#define PART_OVERHEAD 256 /* counted for each part, on top of its cells */

/* Every tenant waits for a transaction, so upkeep changes only so many rows or pages in one. */
#define BATCH_ROWS 256
#define VACUUMED_PAGES "256"

#define WRITING "0"
#define SERVED "1"
#define DROPPED "2"
#define DROP "UPDATE records SET state = " DROPPED ", session = '', sample = NULL, size = 0 "
#define MAY_GO "state = " SERVED " AND may_go_at <= ?1 ORDER BY used_at LIMIT 1"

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
    double clock_offset; /* from clock_now to the time of day, when the server started */
    size_t limit;
    _Atomic int64_t next_number; /* counts up from a random start, so that records of one age share pages */

    pthread_mutex_t lock;      /* held for the whole of a transaction */
    struct database *database; /* NULL until it is first needed */
    bool has_shrunk;           /* since its log was last emptied */
    size_t disk_limit;         /* for all tenants, while a transaction adds parts */
    struct buffer abandoned;   /* the numbers of records that are still to be dropped */
};

/* Setting the system's clock while the server runs neither expires records nor keeps them. */
static int64_t milliseconds_from_now(const struct sequence_store *store, double seconds)
{
    return (int64_t)((clock_now() + store->clock_offset + seconds) * 1000);
}

struct sequence_store *sequence_store_create(const char *directory, double lifetime, size_t limit, struct error *err)
{
    struct sequence_store *store = memory_new(1, sizeof *store, err);
    if (!store)
        return NULL;
    *store = (struct sequence_store){
        .lifetime = lifetime, .started_at = clock_now(), .limit = limit, .lock = PTHREAD_MUTEX_INITIALIZER};
    store->next_number = (int64_t)(secret_number() >> 2) + 1;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    store->clock_offset = (double)now.tv_sec + (double)now.tv_nsec * 1e-9 - store->started_at;
    if (file_path(store->path, err, "%s/sequences.db", directory) &&
        file_path(store->log_path, err, "%s-wal", store->path))
        return store;
    free(store);
    return NULL;
}

void sequence_store_destroy(struct sequence_store *store)
{
    if (!store)
        return;
    database_close(store->database);
    buffer_free(&store->abandoned);
    free(store);
}

struct record_key sequence_store_new_key(struct sequence_store *store, const char *tenant, const char *session)
{
    return (struct record_key){store->next_number++, tenant, session};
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
    char layout[64];
    text_format(layout, sizeof layout, "PRAGMA page_size = %d; PRAGMA auto_vacuum = INCREMENTAL", PAGE_BYTES);
    if (!database_read_format(database, COUNT_OF(migrations), &format, err) ||
        (format == 0 && !database_configure(database, layout, err)) ||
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

/* Runs a query for one integer, and returns 0 if it gives no row. */
static int64_t query_integer(struct database *database, const char *sql, const struct value *values)
{
    database_query(database, sql, values);
    return database_next(database) ? database_integer(database) : 0;
}

static size_t measure_disk_limit(struct sequence_store *store)
{
    struct statvfs disk;
    if (statvfs(store->path, &disk) != 0 || disk.f_blocks == 0) /* some file systems give no size */
        return SIZE_MAX;
    double own = (double)query_integer(store->database, "PRAGMA page_count", NULL) * PAGE_BYTES;
    return (size_t)MIN(((double)disk.f_bavail * (double)disk.f_frsize + own) * DISK_SHARE, (double)INT64_MAX);
}

bool sequence_store_begin(struct sequence_store *store, bool finishes_records, struct error *err)
{
    bool ok;
    if (!begin(store, CREATING, finishes_records ? SURVIVES_POWER_LOSS : SURVIVES_CRASH, &ok, err))
        return false;
    store->disk_limit = measure_disk_limit(store);
    return true;
}

bool sequence_store_end(struct sequence_store *store)
{
    bool ok = database_end(store->database);
    if (database_is_damaged(store->database))
        close_database(store);
    pthread_mutex_unlock(&store->lock);
    return ok;
}

/* Returns what a tenant's records take, or with NULL what all records do. */
static size_t usage_of(struct database *database, const char *tenant)
{
    return (size_t)(tenant ? query_integer(database, "SELECT size FROM usage WHERE tenant = ?", VALUES(TEXT(tenant)))
                           : query_integer(database, "SELECT sum(size) FROM usage", NULL));
}

/* Drops the least recently used records that may go, of a tenant or with NULL of anyone, until `size` more bytes fit
 * in the limit. Returns false if too few may go. A limit that has fallen is reached gradually: a part pushes out twice
 * its size. */
static bool make_room(struct sequence_store *store, const char *tenant, size_t size, size_t limit)
{
    struct database *database = store->database;
    int64_t now = milliseconds_from_now(store, 0);
    size_t before = usage_of(database, tenant);
    for (size_t usage = before; usage + size > limit && before - usage < 2 * size; usage = usage_of(database, tenant)) {
        if (tenant)
            database_execute(database,
                             DROP "WHERE number = (SELECT number FROM records WHERE tenant = ?2 AND " MAY_GO ")",
                             VALUES(INTEGER(now), TEXT(tenant)));
        else
            database_execute(database, DROP "WHERE number = (SELECT number FROM records WHERE " MAY_GO ")",
                             VALUES(INTEGER(now)));
        if (database_changes(database) == 0)
            return database_has_failed(database);
    }
    return true;
}

#define NONE_MAY_GO "and none of them has been trained on or is old enough to be dropped"

bool sequence_store_add_part(struct sequence_store *store, const struct record_key *key, int completion, int part,
                             const struct buffer *cells, struct error *err)
{
    size_t size = cells->size + PART_OVERHEAD;
    if (!make_room(store, key->tenant, size, store->limit))
        return fail(err, ERROR_USER,
                    "this key's records would exceed %s (the server's --record-limit), " NONE_MAY_GO
                    ": train on them, or close the clients that made them",
                    text_size((double)store->limit).text);
    if (!make_room(store, NULL, size, store->disk_limit))
        return fail(err, ERROR_SERVER,
                    "the disk of the server's state directory has room for only %s of records, " NONE_MAY_GO,
                    text_size((double)store->disk_limit).text);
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
                     VALUES(INTEGER(key->number), TEXT(sample), INTEGER(milliseconds_from_now(store, 0)),
                            INTEGER(milliseconds_from_now(store, store->lifetime * GRACE)), BLOB(digests),
                            INTEGER(size)));
    return database_changes(store->database) == 1 || database_has_failed(store->database) ||
           fail(err, ERROR_SERVER, "its earlier parts have been lost");
}

void sequence_store_drop(struct sequence_store *store, const struct record_key *key)
{
    database_execute(store->database, DROP "WHERE number = ?", VALUES(INTEGER(key->number)));
}

void sequence_store_drop_later(struct sequence_store *store, const struct record_key *key)
{
    struct error ignored; /* the record then goes with its session, or at a restart */
    pthread_mutex_lock(&store->lock);
    (void)buffer_append(&store->abandoned, &key->number, sizeof key->number, &ignored);
    pthread_mutex_unlock(&store->lock);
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

bool sequence_store_find(struct sequence_store *store, const char *sample, int64_t *number, struct buffer *digests,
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
    return sequence_store_end(store);
}

void sequence_store_mark_used(struct sequence_store *store, const int64_t *numbers, size_t count)
{
    struct error ignored;
    struct database *database;
    for (size_t next = 0; next < count && (database = begin_upkeep(store, &ignored));) {
        for (size_t end = MIN(next + BATCH_ROWS, count); next < end; next++)
            database_execute(database, "UPDATE records SET used_at = ?2, may_go_at = 0 WHERE number = ?1",
                             VALUES(INTEGER(numbers[next]), INTEGER(milliseconds_from_now(store, 0))));
        (void)sequence_store_end(store);
    }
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

bool sequence_store_next_session(struct sequence_store *store, char session[ID_SIZE])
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

/* Runs a statement that changes BATCH_ROWS rows at most, and returns whether there may be more. */
static bool run_batch(struct sequence_store *store, const char *sql, const struct value *values)
{
    struct error ignored;
    struct database *database = begin_upkeep(store, &ignored);
    if (!database)
        return false;
    database_execute(database, sql, values);
    bool more = database_changes(database) == BATCH_ROWS;
    return sequence_store_end(store) && more;
}

bool sequence_store_drop_session(struct sequence_store *store, const char *session)
{
    return run_batch(store, DROP "WHERE number IN (SELECT number FROM records WHERE session = ? LIMIT ?)",
                     VALUES(TEXT(session), INTEGER(BATCH_ROWS)));
}

/* Drops the last of the abandoned records, and returns whether there was one. */
static bool drop_abandoned(struct sequence_store *store)
{
    struct error ignored;
    if (!begin_upkeep(store, &ignored))
        return false;
    struct record_key key = {0};
    if (store->abandoned.size > 0) {
        store->abandoned.size -= sizeof key.number;
        memcpy(&key.number, store->abandoned.data + store->abandoned.size, sizeof key.number);
        sequence_store_drop(store, &key);
    }
    bool ok = sequence_store_end(store);
    if (!ok && key.number)
        sequence_store_drop_later(store, &key);
    return ok && key.number;
}

bool sequence_store_expire(struct sequence_store *store)
{
    return drop_abandoned(store) ||
           (clock_now() - store->started_at > store->lifetime * GRACE &&
            run_batch(store,
                      DROP "WHERE number IN (SELECT number FROM records WHERE state = " SERVED
                           " AND used_at < ? LIMIT ?)",
                      VALUES(INTEGER(milliseconds_from_now(store, -store->lifetime)), INTEGER(BATCH_ROWS))));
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
                     "number WHERE state = " DROPPED " LIMIT ?)",
                     VALUES(INTEGER(BATCH_ROWS)));
    bool more = database_changes(database) > 0;
    database_execute(database,
                     "DELETE FROM records WHERE number IN (SELECT number FROM records WHERE state = " DROPPED
                     " LIMIT ?) AND NOT EXISTS (SELECT 1 FROM parts WHERE record = number)",
                     VALUES(INTEGER(BATCH_ROWS)));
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
