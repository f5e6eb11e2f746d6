/* Reading JSON request bodies. Null counts as absent, and an absent field leaves `out` as it was. */
#pragma once

#include "base/buffer.h"
#include "base/memory.h"

#include <jansson.h>
#include <stdint.h>

/* An object, for json_decref. An empty body is an empty object. */
json_t *fields_parse(const struct buffer *body, struct error *err);

bool field_require(const json_t *object, const char *key, struct error *err);

bool field_text(const json_t *object, const char *key, const char **out, struct error *err);
bool field_flag(const json_t *object, const char *key, bool *out, struct error *err);
bool field_number(const json_t *object, const char *key, double *out, struct error *err);
bool field_integer(const json_t *object, const char *key, int64_t least, int64_t most, int64_t *out, struct error *err);
bool field_int(const json_t *object, const char *key, int least, int most, int *out, struct error *err);
bool field_object(const json_t *object, const char *key, json_t **out, struct error *err);

/* An integer of any size and sign, modulo 2^64: a seed or a counter. */
bool field_bits(const json_t *object, const char *key, uint64_t *out, struct error *err);

/* Whatever the field holds, as JSON text in the arena. */
bool field_dump(const json_t *object, const char *key, struct arena *arena, const char **out, struct error *err);

bool field_dump_object(const json_t *object, const char *key, struct arena *arena, const char **out, struct error *err);

/* Fails, by name, if the field asks for anything: if it is there, and neither false nor zero. */
bool field_refuse(const json_t *object, const char *key, struct error *err);
