/* Encrypts a stream to X25519 recipients in the file format of the `age` tool, version 1 (age-encryption.org/v1). */
#pragma once

#include "base/stream.h"

#define AGE_MAX_RECIPIENTS 10
#define AGE_RECIPIENTS_SIZE (AGE_MAX_RECIPIENTS * 63 + 1) /* bytes for the longest list of recipients */

/* Fails with ERROR_USER unless `recipient` is one valid "age1..." public key. */
bool age_check_recipient(const char *recipient, struct error *err);

/* Returns a stream of the ciphertext of `plain`, which must not be empty. `recipients` is "age1..." keys separated by
 * spaces. The function takes ownership of `plain`, even on failure. If `plain` is NULL, it returns NULL and leaves
 * `err` alone, so the call that made `plain` can be nested in this one. */
struct stream *age_encrypt(struct stream *plain, const char *recipients, struct error *err);
