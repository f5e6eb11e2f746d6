/* The tenants' API keys. The file `keys` in the state directory has a line for each: its name, the BLAKE2b-256 of
 * the key in hexadecimal, and when it was made. Keys are not in the database, so that they can be changed with or
 * without a server.
 *
 * Runs and checkpoints belong to a key's name, so a new key with the same name takes them over. */
#pragma once

#include "base/buffer.h"
#include "base/secret.h"
#include "engine/request.h"
#include "engine/store/store.h"

#define ADMIN_TENANT "admin"

struct key_entry {
    char name[TENANT_NAME_SIZE];
    struct secret_text hash;
    long long created;
};

/* Appends a struct key_entry to `entries` for each key. */
bool keys_read(const char *directory, struct buffer *entries, struct error *err);

bool keys_add(const char *directory, const char *name, char key[STORE_KEY_SIZE], struct error *err);
bool keys_revoke(const char *directory, const char *name, struct error *err);

/* Both read the administrator's key from the file `admin.key`. If that is missing, the second creates it first. */
bool keys_read_admin(const char *directory, char key[STORE_KEY_SIZE], struct error *err);
bool keys_load_admin(const char *directory, char key[STORE_KEY_SIZE], struct error *err);
