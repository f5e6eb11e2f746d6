/* Encryption to X25519 recipients, in the format of age, version 1. Recipients are "age1..." keys with spaces between.
 */
#pragma once

#include "base/stream.h"

#define AGE_MAX_RECIPIENTS 10
#define AGE_RECIPIENTS_SIZE (AGE_MAX_RECIPIENTS * 63 + 1)

bool age_check_recipient(const char *recipient, struct error *err);

/* Takes over `plain`, also when it fails, as it does if that is NULL. It must not be empty. */
struct stream *age_encrypt(struct stream *plain, const char *recipients, struct error *err);
