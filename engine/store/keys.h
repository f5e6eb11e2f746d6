/* The tenants' API keys. The file `keys` of the state directory has a line for each: its name, the BLAKE2b-256 of the
 * key in hexadecimal, and when it was made. It is not in the database so that it can be changed with or without a
 * server.
 *
 * What a key makes belongs to its name, so a new key of that name takes it over. */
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

/* Appends a struct key_entry for each. */
bool keys_read(const char *directory, struct buffer *entries, struct error *err);

bool keys_add(const char *directory, const char *name, char key[STORE_KEY_SIZE], struct error *err);
bool keys_revoke(const char *directory, const char *name, struct error *err);

/* The administrator's is in the file `admin.key`, and is made if there is none. */
bool keys_load_admin(const char *directory, char key[STORE_KEY_SIZE], struct error *err);
