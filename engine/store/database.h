/* SQLite behind a lock, one transaction at a time. After the first failure in a transaction, later calls do nothing,
 * so only the result of database_end needs checking. */
#pragma once

#include "base/buffer.h"

#include <stdint.h>

struct database;

/* Opens or creates a database, which errors will call `name`. Its files stay as they are until database_migrate, so
 * that a database can be examined and then refused. */
struct database *database_open(const char *path, const char *name, struct error *err);
void database_close(struct database *database);

/* Gives the database's format, which is 0 for an empty one. A format above `newest` is refused. */
bool database_read_format(struct database *database, int newest, int *format, struct error *err);

/* Runs a query that looks for damage. If it gives a row, the database is damaged, and the row's text says how. */
bool database_verify(struct database *database, const char *sql, struct error *err);

/* Returns whether any failure so far came from damage to the files, and not from a lack of memory or a failing disk. */
bool database_is_damaged(const struct database *database);

/* Runs pragmas, outside a transaction. No other thread may be using the database. */
bool database_configure(struct database *database, const char *pragmas, struct error *err);

/* Brings the database to format `count`, and readies it for writing. `migrations[i]` is the SQL that turns format i
 * into format i + 1. */
bool database_migrate(struct database *database, const char *const *migrations, int count, struct error *err);

/* Moves the content of the write-ahead log into the database's own file, and empties the log. */
bool database_empty_log(struct database *database, struct error *err);

/* Something to do for each transaction that changes a row and is synced. */
struct commit_hook {
    const char *sql;                  /* runs as the transaction's last statement */
    void (*committed)(void *context); /* is called after the commit, with the database's lock still held */
    void *context;
};

void database_set_commit_hook(struct database *database, struct commit_hook hook);

/* In SQL, checksum(...) gives a 64-bit hash of any values. This function gives what that does for a single blob. Both
 * are part of the stored format. */
int64_t database_checksum(const struct buffer *blob);

enum durability {
    SURVIVES_POWER_LOSS, /* synced before database_end returns */
    SURVIVES_CRASH,      /* only handed to the operating system; also right for reading */
};

/* These take and release the lock. database_end commits, or rolls back and returns false if anything has failed. */
void database_begin(struct database *database, enum durability durability, struct error *err);
bool database_end(struct database *database);

/* Makes the transaction fail for the reason that the caller has put in its error. */
void database_abort(struct database *database);
bool database_has_failed(const struct database *database);

/* Returns whether a commit that was reported as failed might still turn up after a crash. Call inside a transaction. */
bool database_is_in_doubt(const struct database *database);

struct value {
    enum { VALUE_END, VALUE_INTEGER, VALUE_TEXT, VALUE_BLOB } type;
    int64_t integer;
    const char *text; /* NULL and the empty string are both stored as NULL */
    const struct buffer *blob;
};

#define INTEGER(x)                             \
    {                                          \
        VALUE_INTEGER, .integer = (int64_t)(x) \
    }
#define TEXT(x)                 \
    {                           \
        VALUE_TEXT, .text = (x) \
    }
#define BLOB(x)                 \
    {                           \
        VALUE_BLOB, .blob = (x) \
    }
#define VALUES(...) ((const struct value[]){__VA_ARGS__, {VALUE_END}})

/* Both take the statement's parameters as VALUES(...), or NULL for none. database_execute returns the id of the last
 * row inserted. A query's rows can be read until the next statement. */
int64_t database_execute(struct database *database, const char *sql, const struct value *values);
void database_query(struct database *database, const char *sql, const struct value *values);

/* Returns how many rows the last statement changed. */
int database_changes(const struct database *database);

/* Moves to the query's next row. The functions after it read that row's columns one by one. */
bool database_next(struct database *database);
int64_t database_integer(struct database *database);
void database_text(struct database *database, char *out, size_t size);
const char *database_text_view(struct database *database); /* a text or NULL, valid until the next row */
void database_blob(struct database *database, struct buffer *out);
