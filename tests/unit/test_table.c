/* Tests base/table.h against an array of flags, with random additions and removals. */
#include "base/table.h"
#include "base/text.h"
#include "tests/unit/unit.h"

#define KEYS 300

TEST(a_table_holds_exactly_what_was_added_and_not_removed)
{
    struct table table = {0};
    static char keys[KEYS][8];
    bool present[KEYS] = {0};
    size_t count = 0;
    for (int round = 0; round < 20000; round++) {
        int i = unit_between(0, KEYS - 1);
        text_format(keys[i], sizeof keys[i], "%d", i);
        assert_ptr_equal(table_get(&table, keys[i]), present[i] ? keys[i] : NULL);
        if (present[i])
            table_remove(&table, keys[i]);
        else
            assert_ok(table_add(&table, keys[i], keys[i], &unit_error));
        present[i] = !present[i];
        count += present[i] ? 1 : -1;
    }
    char *key;
    table_foreach (key, &table) {
        table_remove(&table, key);
        count--;
    }
    assert_int_equal(count, 0);
    assert_int_equal(table.count, 0);
    table_free(&table);
}

SUITE(table, CASE(a_table_holds_exactly_what_was_added_and_not_removed))
