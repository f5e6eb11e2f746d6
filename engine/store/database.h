/* SQLite behind a lock, one transaction at a time. After the first failure in a transaction, later calls do nothing,
 * so only the result of database_end needs checking. */
#pragma once

#include "base/buffer.h"

#include <stdint.h>

struct database;

/* `migrations[i]` is the SQL that turns format i into format i + 1, with 0 for an empty database. A database of a newer
 * format is refused and left as it was. */
struct database *database_open(const char *path, const char *const *migrations, int count, struct error *err);
void database_close(struct database *database);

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
