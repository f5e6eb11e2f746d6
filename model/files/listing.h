/* Which parts of which of the model's tensors a rank needs, and where each goes in its packed file. */
#pragma once

#include "base/buffer.h"
#include "model/files/safetensors.h"
#include "model/files/weights.h"

/* One tensor's way to the packed file, and to the field that will point at it. */
struct entry {
    struct matrix source; /* already cut to the slice; random weights have no data */
    struct random_matrix random;
    size_t stride, offset, size;
    bool is_vector;
    bool adjoins;          /* it starts where the entry before it ends, aligned or not */
    float shift;           /* to be added to a vector's items */
    struct matrix *matrix; /* NULL for a vector, and for an expert after the first */
    const float **vector;
};

struct listing {
    /* Given. */
    const struct safetensors *files; /* NULL for random weights */
    const struct weights_source *source;
    struct device *device;

    const char *prefix;    /* of the text model's tensors */
    struct buffer entries; /* in the order of the file */
    struct buffer vectors; /* their entries, until all the matrices have been listed */
    size_t size;
    uint64_t fingerprint, key; /* of the model, and of the slice */
};

/* The stored item at a row and a column of the entry's source. */
float entry_read(const struct entry *entry, size_t row, size_t column);

/* The entries point into `weights`. The caller frees the listing in any case. */
bool listing_make(struct listing *listing, struct weights *weights, struct error *err);
void listing_free(struct listing *listing);

static inline const struct entry *listing_begin(const struct listing *listing)
{
    return (const struct entry *)listing->entries.data;
}

static inline const struct entry *listing_end(const struct listing *listing)
{
    return listing_begin(listing) + listing->entries.size / sizeof(struct entry);
}
