/* What the head and the workers say to each other.
 *
 * A worker carries out its commands in the order they were sent, and the head sends those that span several workers in
 * one global order, so their collectives line up. The answer comes back under the command's ticket, as the tag. */
#pragma once

#include "engine/request.h"
#include "model/sample/decode_job.h"

enum { TAG_COMMAND, TAG_REPORT, FIRST_REPLY_TAG };

/* An adapter's arrays travel under the ticket in messages of this many bytes. An empty one breaks the stream off. */
#define TRANSFER_CHUNK (4 * MIB)

/* What decides the bits of a device's results, in its own words. A CPU's is empty. */
struct device_description {
    char text[4096];
};

/* The first item in which two descriptions differ, as each has it. */
struct device_difference {
    char one[256], other[256];
};

bool device_descriptions_differ(const struct device_description *one, const struct device_description *other,
                                struct device_difference *out);

/* A worker's first message. */
struct report {
    bool ok;
    struct error error;
    char host[256], device[128], device_reason[256];
    bool on_gpu;
    enum dtype activations;
    struct device_description bare, loaded; /* its device before and after it has loaded its slice of the model */
    struct model_config config;
    uint64_t fingerprint;
    size_t weight_bytes, spare_memory;
};

enum command_kind {
    /* For every worker of the group that is not parked, and each one replies. */
    COMMAND_CREATE,
    COMMAND_COPY, /* makes an adapter that is a copy of another's weights */
    COMMAND_DROP,
    COMMAND_IMPORT, /* a stream follows; the arrays that it does not bring are cleared */
    COMMAND_STEP,
    COMMAND_DISCARD,   /* clears the gradient */
    COMMAND_REDUCE,    /* moves the whole gradient to one replica */
    COMMAND_SET_AWAKE, /* says which replicas these commands will go to from now on; one that leaves gets it too */
    COMMAND_EXIT,      /* parked workers get this too */

    /* For the ranks of one replica, and its first rank replies. */
    COMMAND_TRAIN,
    COMMAND_DECODE,
    COMMAND_PARK, /* gives up the model, the cache and all adapters */
    COMMAND_WAKE, /* loads the model again */

    /* For one worker. It copies the arrays and replies; the stream then follows while the worker goes on. */
    COMMAND_EXPORT,
};

struct decode_item {
    uint64_t adapter; /* 0 for the base model */
    bool cancels;     /* the earlier one that had its id */
    struct decode_request request;
};

struct train_item {
    uint64_t adapter;
    struct train_request training;
};

struct command {
    enum command_kind kind;
    int tag;
    uint64_t adapter; /* a handle that the head chose */
    union {
        struct {
            struct lora_config lora;
            bool trainable; /* it then starts from the seed, and otherwise as zeros */
            uint64_t seed;
        } create;
        uint64_t source; /* to freeze */
        int root;        /* the replica to fold into */
        struct {
            int count;
            const int *replicas;
            int newcomer; /* one of them that has just woken and is to be given the adapters, or -1 */
        } awake;
        int arrays; /* to import or export: the first so many of enum adapter_array */
        struct {
            struct adam_settings settings;
            int64_t number;
        } step;
        struct {
            int count;
            struct train_item *items; /* for one pass; their logprobs come back end to end */
            bool may_overdraw;        /* see memory_pool_allow_overdraft */
        } train;
        struct {
            int count;
            struct decode_item *items; /* new ones; those sent earlier carry on */
        } decode;
    };
};

struct decode_outcome {
    uint64_t id;
    struct result result;
};

/* Whether a pass was refused for want of memory, and if so, how much the worker's adapters may take for it to fit. */
struct memory_shortage {
    bool occurred;
    size_t adapter_limit;
};

struct reply {
    bool failed;
    struct error error;
    struct memory_shortage shortage; /* of a training pass that failed */
    double gradient_norm;
    uint64_t logprob_count;
    const float *logprobs;
    int outcome_count;
    struct decode_outcome *outcomes;
};

bool command_codec(struct codec *codec, struct command *command);
bool reply_codec(struct codec *codec, struct reply *reply);
