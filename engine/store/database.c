#include "engine/store/database.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/text.h"

#include <pthread.h>
#include <sqlite3.h>
#include <stdlib.h>
#include <string.h>

struct database {
    sqlite3 *sqlite;
    char path[PATH_MAX];
    pthread_mutex_t lock;
    bool in_doubt;

    /* The transaction in progress. */
    struct error *err;
    bool failed;
    sqlite3_stmt *statement;
    int column;
};

static bool check(struct database *database, int code)
{
    if (code != SQLITE_OK && code != SQLITE_ROW && code != SQLITE_DONE && !database->failed) {
        error_set(database->err, ERROR_SERVER, "%s: %s", database->path, sqlite3_errmsg(database->sqlite));
        database->failed = true;
    }
    return !database->failed;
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

void database_begin(struct database *database, enum durability durability, struct error *err)
{
    pthread_mutex_lock(&database->lock);
    database->err = err;
    database->failed = false;
    run_script(database, durability == SURVIVES_POWER_LOSS ? "PRAGMA synchronous = FULL; BEGIN"
                                                           : "PRAGMA synchronous = NORMAL; BEGIN");
}

bool database_end(struct database *database)
{
    bool commits = !database->failed, wrote = sqlite3_txn_state(database->sqlite, NULL) == SQLITE_TXN_WRITE;
    run_script(database, "COMMIT");
    /* A commit that failed in its sync is whole in the log until the next one overwrites it. */
    if (commits && wrote && (!database->failed || sqlite3_errcode(database->sqlite) != SQLITE_FULL))
        database->in_doubt = database->failed;
    bool ok = !database->failed;
    if (!sqlite3_get_autocommit(database->sqlite))
        sqlite3_exec(database->sqlite, "ROLLBACK", NULL, NULL, NULL);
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
    return (const char *)sqlite3_column_text(database->statement, database->column++);
}

int database_changes(const struct database *database)
{
    return database->failed ? 0 : sqlite3_changes(database->sqlite);
}

void database_blob(struct database *database, struct buffer *out)
{
    const void *data = sqlite3_column_blob(database->statement, database->column);
    size_t size = (size_t)sqlite3_column_bytes(database->statement, database->column++);
    out->size = 0;
    if (!database->failed && !buffer_append(out, data, size, database->err))
        database_abort(database);
}

static bool migrate(struct database *database, const char *const *migrations, int count, struct error *err)
{
    char log_path[PATH_MAX];
    bool had_log = text_format(log_path, sizeof log_path, "%s-wal", database->path) && file_exists(log_path);

    /* With an exclusive lock, the write-ahead log needs no shared memory, and so works on NFS and Lustre. */
    database->err = err;
    run_script(database, "PRAGMA locking_mode = EXCLUSIVE");
    database_query(database, "PRAGMA user_version", NULL);
    int64_t format = database_next(database) ? database_integer(database) : 0;
    end_statement(database);
    if (format < 0 || format > count) {
        sqlite3_db_config(database->sqlite, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, had_log, NULL);
        return fail(err, ERROR_USER, "%s has format %d, and this tinkerd knows formats up to %d: use a newer tinkerd",
                    database->path, (int)format, count);
    }
    run_script(database, "PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 4194304; PRAGMA temp_store = MEMORY; "
                         "PRAGMA foreign_keys = ON");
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

struct database *database_open(const char *path, const char *const *migrations, int count, struct error *err)
{
    struct database *database = memory_new(1, sizeof *database, err);
    if (!database)
        return NULL;
    pthread_mutex_init(&database->lock, NULL);
    text_copy(database->path, sizeof database->path, path);
    database->err = err;
    if (check(database, sqlite3_open_v2(path, &database->sqlite,
                                        SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOMUTEX, NULL)) &&
        migrate(database, migrations, count, err))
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
