#include "base/file.h"
#include "engine/store/database.h"
#include "tests/unit/unit.h"

#include <stdlib.h>
#include <string.h>

static const char *const migrations[] = {
    "CREATE TABLE numbers (n); INSERT INTO numbers VALUES (1)",
    "UPDATE numbers SET n = n + 10",
    "UPDATE numbers SET n = n + 100",
    "UPDATE numbers SET n = 0; this is no SQL",
};

/* What a program that knows `format` formats finds, or -1 if it cannot open the database. */
static int64_t number_at_format(const char *path, int format)
{
    struct database *database = database_open(path, path, &unit_error);
    assert_non_null(database);
    if (!database_migrate(database, migrations, format, &unit_error)) {
        database_close(database);
        return -1;
    }
    database_begin(database, SURVIVES_CRASH, &unit_error);
    database_query(database, "SELECT n FROM numbers", NULL);
    int64_t number = database_next(database) ? database_integer(database) : 0;
    assert_ok(database_end(database));
    database_close(database);
    return number;
}

TEST(migrations_run_once_and_all_or_nothing_and_never_backward)
{
    char folder[] = "/tmp/tinkerd-unit-XXXXXX", path[PATH_MAX];
    assert_non_null(mkdtemp(folder));
    assert_ok(file_path(path, &unit_error, "%s/db", folder));

    assert_int_equal(number_at_format(path, 1), 1);
    assert_int_equal(number_at_format(path, 4), -1);
    assert_int_equal(number_at_format(path, 1), 1);
    assert_int_equal(number_at_format(path, 3), 111);
    assert_int_equal(number_at_format(path, 3), 111);
    assert_int_equal(number_at_format(path, 2), -1);
    assert_non_null(strstr(unit_error.message, "has format 3"));
    file_remove_tree(folder);
}

SUITE(database, CASE(migrations_run_once_and_all_or_nothing_and_never_backward))
