#include "engine/store/database.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/text.h"

#include <pthread.h>
#include <sqlite3.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

struct database {
    sqlite3 *sqlite;
    char name[PATH_MAX];
    pthread_mutex_t lock;
    struct commit_hook hook;
    bool in_doubt, damaged;
    bool trusted; /* it has been examined, and database_migrate has been called */

    /* The transaction in progress. */
    enum durability durability;
    int changes_before; /* how many rows had been changed when it began */
    struct error *err;
    bool failed;
    sqlite3_stmt *statement;
    int column;
};

static void fail_damaged(struct database *database, const char *how)
{
    error_set(database->err, ERROR_SERVER, "%s is damaged: %s", database->name, how);
    database->failed = database->damaged = true;
}

static bool check(struct database *database, int code)
{
    if (code == SQLITE_OK || code == SQLITE_ROW || code == SQLITE_DONE || database->failed)
        return !database->failed;
    /* SQLITE_ERROR means that a statement does not fit the definitions of the tables. */
    if (code == SQLITE_CORRUPT || code == SQLITE_NOTADB || (code == SQLITE_ERROR && !database->trusted))
        fail_damaged(database, sqlite3_errmsg(database->sqlite));
    else
        error_set(database->err, ERROR_SERVER, "%s: %s", database->name, sqlite3_errmsg(database->sqlite));
    database->failed = true;
    return false;
}

/* SQLite gives NULL for a value that it has no memory to read, which must not be taken for an empty one. */
static void check_column(struct database *database, const void *value)
{
    if (!value && sqlite3_errcode(database->sqlite) == SQLITE_NOMEM)
        check(database, SQLITE_NOMEM);
}

static void end_statement(struct database *database)
{
    sqlite3_finalize(database->statement);
    database->statement = NULL;
}

static void run_script(struct database *database, const char *sql)
{
    end_statement(database);
    if (!database->failed)
        check(database, sqlite3_exec(database->sqlite, sql, NULL, NULL, NULL));
}

static void roll_back(struct database *database)
{
    if (!sqlite3_get_autocommit(database->sqlite))
        sqlite3_exec(database->sqlite, "ROLLBACK", NULL, NULL, NULL);
}

void database_begin(struct database *database, enum durability durability, struct error *err)
{
    pthread_mutex_lock(&database->lock);
    database->durability = durability;
    database->changes_before = sqlite3_total_changes(database->sqlite);
    database->err = err;
    database->failed = false;
    roll_back(database); /* in case there was no memory for that at the end of the last transaction */
    run_script(database, durability == SURVIVES_POWER_LOSS ? "PRAGMA synchronous = FULL; BEGIN"
                                                           : "PRAGMA synchronous = NORMAL; BEGIN");
}

/* Commits, or rolls back if anything has failed. */
static bool commit(struct database *database)
{
    bool wrote = sqlite3_total_changes(database->sqlite) != database->changes_before;
    bool hooked = wrote && database->durability == SURVIVES_POWER_LOSS && database->hook.sql;
    if (hooked)
        run_script(database, database->hook.sql);
    bool commits = !database->failed;
    run_script(database, "COMMIT");
    /* A commit that failed in its sync is whole in the log until the next one overwrites it. */
    if (commits && wrote && (!database->failed || sqlite3_errcode(database->sqlite) != SQLITE_FULL))
        database->in_doubt = database->failed;
    if (!database->failed && hooked)
        database->hook.committed(database->hook.context);
    roll_back(database);
    return !database->failed;
}

/* Overwrites a commit that is in doubt with one that does nothing, so that a crash cannot bring the first one back. */
static void settle_doubt(struct database *database)
{
    struct error ignored;
    database->err = &ignored;
    database->failed = false;
    run_script(database, "BEGIN"); /* the rows that the failed commit changed still count, so the hook's SQL runs */
    (void)commit(database);
    database->err = NULL;
}

bool database_end(struct database *database)
{
    bool ok = commit(database);
    if (!ok && database->in_doubt && database->durability == SURVIVES_POWER_LOSS && database->hook.sql)
        settle_doubt(database);
    pthread_mutex_unlock(&database->lock);
    return ok;
}

void database_abort(struct database *database)
{
    database->failed = true;
}

bool database_has_failed(const struct database *database)
{
    return database->failed;
}

bool database_is_in_doubt(const struct database *database)
{
    return database->in_doubt;
}

static int bind_value(sqlite3_stmt *statement, int index, const struct value *value)
{
    if (value->type == VALUE_INTEGER)
        return sqlite3_bind_int64(statement, index, value->integer);
    if (value->type == VALUE_BLOB)
        return sqlite3_bind_blob64(statement, index, value->blob->data, value->blob->size, SQLITE_STATIC);
    return sqlite3_bind_text(statement, index, value->text && value->text[0] ? value->text : NULL, -1, SQLITE_STATIC);
}

void database_query(struct database *database, const char *sql, const struct value *values)
{
    end_statement(database);
    if (database->failed || !check(database, sqlite3_prepare_v2(database->sqlite, sql, -1, &database->statement, NULL)))
        return;
    for (int i = 0; values && values[i].type != VALUE_END; i++)
        check(database, bind_value(database->statement, i + 1, &values[i]));
}

int64_t database_execute(struct database *database, const char *sql, const struct value *values)
{
    database_query(database, sql, values);
    database_next(database);
    return sqlite3_last_insert_rowid(database->sqlite);
}

bool database_next(struct database *database)
{
    int code = database->failed ? SQLITE_DONE : sqlite3_step(database->statement);
    database->column = 0;
    return check(database, code) && code == SQLITE_ROW;
}

int64_t database_integer(struct database *database)
{
    return sqlite3_column_int64(database->statement, database->column++);
}

void database_text(struct database *database, char *out, size_t size)
{
    const char *text = database_text_view(database);
    text_copy(out, size, text ? text : "");
}

const char *database_text_view(struct database *database)
{
    const unsigned char *text = sqlite3_column_text(database->statement, database->column++);
    check_column(database, text);
    return (const char *)text;
}

int database_changes(const struct database *database)
{
    return database->failed ? 0 : sqlite3_changes(database->sqlite);
}

void database_blob(struct database *database, struct buffer *out)
{
    const void *data = sqlite3_column_blob(database->statement, database->column);
    check_column(database, data);
    size_t size = (size_t)sqlite3_column_bytes(database->statement, database->column++);
    out->size = 0;
    if (!database->failed && !buffer_append(out, data, size, database->err))
        database_abort(database);
}

/* Each value is hashed with XXH3. The seed is its SQLite type plus the hash of the values before it. */
static void sql_checksum(sqlite3_context *context, int count, sqlite3_value **values)
{
    uint64_t hash = 0;
    for (int i = 0; i < count; i++) {
        int type = sqlite3_value_type(values[i]);
        int64_t integer = type == SQLITE_INTEGER ? sqlite3_value_int64(values[i]) : 0;
        const void *data = type == SQLITE_INTEGER ? &integer : sqlite3_value_blob(values[i]);
        size_t size = type == SQLITE_INTEGER ? sizeof integer : (size_t)sqlite3_value_bytes(values[i]);
        hash = XXH3_64bits_withSeed(data, data ? size : 0, hash + (uint64_t)type);
    }
    sqlite3_result_int64(context, (int64_t)hash);
}

int64_t database_checksum(const struct buffer *blob)
{
    return (int64_t)XXH3_64bits_withSeed(blob->data, blob->size, SQLITE_BLOB);
}

struct database *database_open(const char *path, const char *name, struct error *err)
{
    char log_path[PATH_MAX];
    struct database *database = file_path(log_path, err, "%s-wal", path) ? memory_new(1, sizeof *database, err) : NULL;
    if (!database)
        return NULL;
    pthread_mutex_init(&database->lock, NULL);
    text_copy(database->name, sizeof database->name, name);
    database->err = err;
    int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOMUTEX;
    if (check(database, sqlite3_open_v2(path, &database->sqlite, flags, NULL))) {
        /* Closing would otherwise move what is readable of the write-ahead log into the database, and delete the log.
         */
        sqlite3_db_config(database->sqlite, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, file_exists(log_path), NULL);
        check(database, sqlite3_create_function(database->sqlite, "checksum", -1, SQLITE_UTF8 | SQLITE_DETERMINISTIC,
                                                NULL, sql_checksum, NULL, NULL));
    }
    /* With an exclusive lock, the write-ahead log needs no shared memory, and so works on NFS and Lustre. */
    run_script(database, "PRAGMA locking_mode = EXCLUSIVE");
    if (!database->failed)
        return database;
    database_close(database);
    return NULL;
}

void database_close(struct database *database)
{
    if (!database)
        return;
    end_statement(database);
    sqlite3_close(database->sqlite);
    free(database);
}

bool database_read_format(struct database *database, int newest, int *format, struct error *err)
{
    database->err = err;
    database->failed = false;
    database_query(database, "PRAGMA user_version", NULL); /* outside a transaction, which would parse the schema */
    *format = database_next(database) ? (int)database_integer(database) : 0;
    end_statement(database);
    return !database->failed &&
           ((*format >= 0 && *format <= newest) ||
            fail(err, ERROR_USER, "%s has format %d, and this tinkerd knows formats up to %d: use a newer tinkerd",
                 database->name, *format, newest));
}

bool database_verify(struct database *database, const char *sql, struct error *err)
{
    database_begin(database, SURVIVES_CRASH, err);
    database_query(database, sql, NULL);
    const char *finding = database_next(database) ? database_text_view(database) : NULL;
    if (finding)
        fail_damaged(database, strrchr(finding, '\n') ? strrchr(finding, '\n') + 1 : finding);
    return database_end(database);
}

bool database_is_damaged(const struct database *database)
{
    return database->damaged;
}

bool database_migrate(struct database *database, const char *const *migrations, int count, struct error *err)
{
    int format;
    if (!database_read_format(database, count, &format, err))
        return false;
    database->trusted = true;
    sqlite3_db_config(database->sqlite, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false, NULL);
    /* Without recursive_triggers, a REPLACE would not fire the triggers of the row that it deletes. */
    run_script(database, "PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 4194304; PRAGMA temp_store = MEMORY; "
                         "PRAGMA foreign_keys = ON; PRAGMA recursive_triggers = ON");
    if (database->failed || format == count)
        return !database->failed;

    char stamp[64];
    text_format(stamp, sizeof stamp, "PRAGMA user_version = %d", count);
    database_begin(database, SURVIVES_POWER_LOSS, err);
    while (format < count)
        run_script(database, migrations[format++]);
    run_script(database, stamp);
    return database_end(database);
}

bool database_configure(struct database *database, const char *pragmas, struct error *err)
{
    database->err = err;
    database->failed = false;
    run_script(database, pragmas);
    return !database->failed;
}

bool database_empty_log(struct database *database, struct error *err)
{
    return database_configure(database, "PRAGMA synchronous = FULL; PRAGMA wal_checkpoint(TRUNCATE)", err);
}

void database_set_commit_hook(struct database *database, struct commit_hook hook)
{
    database->hook = hook;
}
