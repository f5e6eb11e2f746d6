#include "engine/store/keys.h"

#include "base/file.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define KEY_PREFIX "tml-" /* the SDK refuses keys without it */

bool keys_read(const char *directory, struct buffer *entries, struct error *err)
{
    char path[PATH_MAX];
    struct buffer file = {0};
    if (!file_path(path, err, "%s/keys", directory))
        return false;
    bool ok = file_read(path, &file, err) || err->kind == ERROR_NOT_FOUND;
    for (char *rest = (char *)file.data, *line; ok && (line = strsep(&rest, "\n"));) {
        struct key_entry entry = {0};
        const char *name = strsep(&line, " "), *hash = strsep(&line, " ");
        if (!name[strspn(name, "\r")])
            continue;
        entry.created = line ? strtoll(line, NULL, 10) : 0;
        ok = ((line && text_copy(entry.name, sizeof entry.name, name) &&
               text_copy(entry.hash.text, sizeof entry.hash.text, hash)) ||
              fail(err, ERROR_USER, "%s is damaged, at the line for %.60s", path, name)) &&
             buffer_append(entries, &entry, sizeof entry, err);
    }
    buffer_free(&file);
    return ok;
}

static bool append_entry(struct buffer *text, const struct key_entry *entry, struct error *err)
{
    char line[256];
    text_format(line, sizeof line, "%s %s %lld\n", entry->name, entry->hash.text, entry->created);
    return buffer_append(text, line, strlen(line), err);
}

/* Rewrites the file with `added` as a new key or, if that is NULL, without the key called `name`. */
static bool change(const char *directory, const char *name, const struct key_entry *added, struct error *err)
{
    struct buffer entries = {0}, text = {0};
    char path[PATH_MAX];
    int lock = store_lock(directory, "keys.lock", err);
    bool ok = lock >= 0 && keys_read(directory, &entries, err), found = false;
    for (size_t i = 0; ok && i < entries.size / sizeof *added; i++) {
        const struct key_entry *entry = (const struct key_entry *)entries.data + i;
        found = found || text_equal(entry->name, name);
        ok = text_equal(entry->name, name) || append_entry(&text, entry, err);
    }
    if (ok && found == (added != NULL))
        ok = fail(err, ERROR_USER,
                  found
                      ? "there is a key called %s already: choose another name, or revoke it to replace that user's key"
                      : "there is no key called %s",
                  name);
    ok = ok && (!added || append_entry(&text, added, err)) && buffer_terminate(&text, err) &&
         file_path(path, err, "%s/keys", directory) && file_write(path, (char *)text.data, 0600, err);
    if (lock >= 0)
        close(lock);
    buffer_free(&entries);
    buffer_free(&text);
    return ok;
}

static bool check_name(const char *name, struct error *err)
{
    size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-@");
    if (text_equal(name, ADMIN_TENANT))
        return fail(err, ERROR_USER,
                    "that is the administrator's key: to replace it, stop the server and remove admin.key");
    return (length > 0 && length < TENANT_NAME_SIZE && !name[length]) ||
           fail(err, ERROR_USER, "a key's name is 1 to %d letters, digits and . _ - @", TENANT_NAME_SIZE - 1);
}

static void generate(char key[STORE_KEY_SIZE])
{
    text_format(key, STORE_KEY_SIZE, KEY_PREFIX "%s", secret_hex(24).text);
}

bool keys_add(const char *directory, const char *name, char key[STORE_KEY_SIZE], struct error *err)
{
    generate(key);
    struct key_entry entry = {.hash = secret_hash(key, NULL), .created = time(NULL)};
    text_copy(entry.name, sizeof entry.name, name);
    return check_name(name, err) && change(directory, name, &entry, err);
}

bool keys_revoke(const char *directory, const char *name, struct error *err)
{
    return check_name(name, err) && change(directory, name, NULL, err);
}

/* The administrator's key is stored unhashed, because every start writes it to the env file. */
static bool make_admin_key(const char *directory, const char *path, struct error *err)
{
    char key[STORE_KEY_SIZE];
    generate(key);
    int lock = store_lock(directory, "admin.key.lock", err); /* the gateway may be doing the same */
    bool ok = lock >= 0 && (file_exists(path) || file_write(path, key, 0600, err));
    if (lock >= 0)
        close(lock);
    return ok;
}

bool keys_read_admin(const char *directory, char key[STORE_KEY_SIZE], struct error *err)
{
    char path[PATH_MAX];
    struct buffer file = {0};
    bool ok = file_path(path, err, "%s/admin.key", directory) && file_read(path, &file, err);
    if (ok)
        text_format(key, STORE_KEY_SIZE, "%.*s", (int)strcspn((char *)file.data, " \r\n"), (char *)file.data);
    buffer_free(&file);
    return ok && ((text_starts_with(key, KEY_PREFIX) && strlen(key) >= 20) ||
                  fail(err, ERROR_USER, "%s is damaged: remove it to get a new key", path));
}

bool keys_load_admin(const char *directory, char key[STORE_KEY_SIZE], struct error *err)
{
    char path[PATH_MAX];
    return file_path(path, err, "%s/admin.key", directory) &&
           (file_exists(path) || make_admin_key(directory, path, err)) && keys_read_admin(directory, key, err);
}
