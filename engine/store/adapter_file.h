/* An adapter on disk: a checkpoint, a snapshot or a sampler. All numbers are little-endian.
 *
 *   offset  bytes
 *        0     16  "tinkerd adapter\n"
 *       16      4  format, 2
 *       20      4  arrays: 1 for the weights alone, or more with the optimizer's state (3 with AdamW's moments)
 *       24      8  floats in each array
 *       32      8  optimizer steps taken
 *       40      8  the base model's fingerprint
 *       48      4  LoRA rank
 *       52      3  one byte each for whether attention, MLP and unembedding are trained
 *       55      1  the optimizer of the run that wrote it: an enum optimizer_id
 *       56     32  BLAKE2b-256 of the bytes before it
 *       88         the arrays, as fp32 in the order of model/lora/layout.h
 *              32  BLAKE2b-256 of the arrays; a file of format 1 ends here
 *               8  the size of the label
 *                  the label, which says whose the file is and what it is called (labels.h)
 *              32  BLAKE2b-256 of the label
 *
 * A file is valid if its hashes match and its size is exact. It is written atomically (base/file.h). */
#pragma once

#include "base/file.h"
#include "model/lora/adapter.h"

#include <sodium.h>
#include <stdio.h>

struct adapter_header {
    int arrays;
    uint64_t count;
    int64_t steps;
    uint64_t fingerprint;
    struct lora_config lora;
};

static inline size_t adapter_header_payload(const struct adapter_header *header)
{
    return (size_t)header->arrays * header->count * sizeof(float);
}

/* Writes an adapter file. After the first failure, a writer ignores what it is given, and its commit fails. */
struct adapter_writer {
    crypto_generichash_state hash;
    struct atomic_file file;
    struct buffer label;
    size_t size; /* the bytes written so far */
    bool open;
    struct error *err;
};

/* Takes over the label. The writer must then be passed to adapter_writer_commit or adapter_writer_discard. */
void adapter_writer_open(struct adapter_writer *writer, const char *path, const struct adapter_header *header,
                         struct buffer label, struct error *err);
void adapter_writer_add(struct adapter_writer *writer, const void *data, size_t size);
bool adapter_writer_commit(struct adapter_writer *writer);

/* Gives the file up, as after a failure. */
void adapter_writer_discard(struct adapter_writer *writer);

struct adapter_reader {
    crypto_generichash_state hash;
    FILE *file;
    char path[PATH_MAX];
    struct adapter_header header;
    char *label; /* NULL in format 1 */
    size_t size; /* of the file */
    size_t left; /* bytes of the arrays that are still to be read */
};

/* Opens the file, and checks its header, label and size. Close the reader even if this fails. */
bool adapter_reader_open(struct adapter_reader *reader, const char *path, struct error *err);
bool adapter_reader_read(struct adapter_reader *reader, void *data, size_t size, struct error *err);

/* Reads the rest of the file and checks the arrays' hash. Do not trust what was read before this has succeeded. */
bool adapter_reader_verify(struct adapter_reader *reader, struct error *err);
void adapter_reader_close(struct adapter_reader *reader);
