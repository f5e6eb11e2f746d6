/* The messages between the head and the workers.
 *
 * A worker carries out its commands in the order in which they were sent. The head sends all commands of a group in
 * one global order, so that the workers' collectives line up. Each command names an MPI tag of its own, under which
 * the replies come back.
 *
 * A message of any size travels in bounded parts (collectives/message.h). If a rank has no memory for a COMMAND_TRAIN
 * or a COMMAND_DECODE, or for the reply to one, the head sees a failed reply. Unless that says `changed_nothing`, the
 * command may have been carried out or not.
 *
 * A scheduler may send a replica its next COMMAND_TRAIN or COMMAND_DECODE before it has the reply to the present one.
 * That next command is a spare. The replica declines it, and does nothing of it, unless the command that it follows
 * came just before it and succeeded. A gradient is thus summed in one order, even if a pass has to be sent again. The
 * replica also declines a spare that the head has withdrawn in time, to let other work go first. */
#pragma once

#include "engine/request.h"
#include "model/sample/decode_job.h"
#include "model/sample/report.h"

enum {
    TAG_COMMAND,
    TAG_REPORT,
    TAG_WITHDRAW, /* a spare's `order`, sent to the first rank of its replica */
    /* Notices: empty messages, each of which announces a reply to a COMMAND_TRAIN or to a COMMAND_DECODE. They let the
     * head wait for all replicas under one tag. */
    TAG_TRAINED,
    TAG_DECODED,
    FIRST_REPLY_TAG,
};

/* Each array of an adapter travels window by window, and a window as one message for each of its pieces that is not
 * empty (see model/lora/layout.h). An exported piece is only its floats. An imported one says where they go, and an
 * empty message follows the last. */
#define TRANSFER_WINDOW_FLOATS (MIB / 2)

struct import_piece {
    uint64_t first; /* the index of its first float, among all that its rank gets */
    float values[];
};

/* Advances to the next window of an array of `count` floats, or returns false after the last. It is zeroed to start. */
static inline bool command_next_window(size_t count, struct parameter_range *window)
{
    window->first += window->count;
    window->count = MIN(count - window->first, TRANSFER_WINDOW_FLOATS);
    return window->count > 0;
}

/* Everything that decides the bits of a device's results, as items with "; " between them. A CPU's description is
 * empty. */
struct device_description {
    char text[4096];
};

/* The first item in which two device descriptions differ, as each of them has it. */
struct device_difference {
    char one[256], other[256];
};

bool device_descriptions_differ(const struct device_description *one, const struct device_description *other,
                                struct device_difference *out);

/* A worker's first message, which says whether it loaded the model, and on what. */
struct worker_report {
    bool ok;
    struct error error;
    char host[256], device[128];
    char device_reason[256]; /* why that device was chosen, for the log */
    bool on_gpu;
    enum dtype activations;
    struct device_description before_load, after_load; /* loading the model chooses kernels */
    struct model_config config;
    uint64_t fingerprint, format_1_fingerprint, vision_fingerprint;
    size_t weight_bytes, pool_size, image_cache;
};

enum command_kind {
    /* These go to every worker of the group that is not parked. command_repliers says which of them reply. */
    COMMAND_CREATE,
    COMMAND_COPY, /* creates an adapter with a copy of another's weights */
    COMMAND_DROP,
    COMMAND_RECEIVE, /* starts to receive arrays for an adapter, in the background: see engine/worker/transfer.h */
    COMMAND_IMPORT,  /* puts the arrays that were received into the adapter, and clears its others */
    COMMAND_STEP,
    COMMAND_DISCARD,   /* clears the gradient */
    COMMAND_REDUCE,    /* sums the gradient onto one replica, and clears it on the others */
    COMMAND_SET_AWAKE, /* lists the replicas that are awake from now on; one that is about to park gets it too */
    COMMAND_EXIT,      /* parked workers get this too */

    /* These go to the ranks of one replica, and the first rank of its last stage replies. */
    COMMAND_TRAIN,
    COMMAND_DECODE,
    COMMAND_PARK,   /* frees the model, the KV cache and all adapters */
    COMMAND_WAKE,   /* loads the model again */
    COMMAND_EXPORT, /* copies an adapter's arrays, which are then sent in the background */
};

/* Who replies to a command. The first rank of a replica's last stage speaks for the replica. A command in which, or
 * after which, the replicas wait for each other anyway gets only one reply, from the first of those that are awake. */
enum repliers { EACH_REPLICA, EACH_WORKER, FIRST_REPLICA };

enum repliers command_repliers(enum command_kind kind);

/* A sample that the replica is to start decoding, or to cancel. */
struct decode_item {
    uint64_t adapter; /* 0 for the base model */
    bool cancels;     /* cancel the earlier request with this id */
    struct decode_request request;
};

#define MAX_TRAIN_ITEMS 512 /* in one command */

/* One run's micro-batch: `training` has only that micro-batch's datums. The worker makes a train_input of it. */
struct train_item {
    uint64_t adapter;
    struct train_request training;
    int token_budget;
    bool shares_pass;
    uint64_t tenant;
};

struct command {
    enum command_kind kind;
    /* The MPI tag of the replies. */
    int tag;
    uint64_t adapter; /* a handle that the head chose */
    uint64_t order;   /* rises from each command that the head sends to the next */
    uint64_t follows; /* in a spare, the order of the command that it follows; otherwise 0 */
    union {
        struct {
            struct lora_config lora;
            bool trainable; /* a trainable adapter starts from the seed, and any other as zeros */
            uint64_t seed;
        } create;
        uint64_t source; /* COMMAND_COPY: the adapter to copy */
        int root;        /* COMMAND_REDUCE: the replica that gets the sum */
        struct {
            int count;
            const int *replicas;
            int newcomer; /* the replica that has just woken and needs the adapters, or -1 */
        } awake;
        struct {
            int arrays; /* 1 for the weights alone, or more with the optimizer's state */
            int tag;    /* of the pieces */
        } transfer;     /* COMMAND_RECEIVE, COMMAND_IMPORT and COMMAND_EXPORT */
        struct optimizer_step step;
        struct {
            int count;
            struct train_item *items; /* computed in order; their outputs come back end to end */
            bool may_overcommit;      /* the pass may exceed the memory pool: see model/memory/pool.h */
        } train;
        struct {
            int count;
            struct decode_item *items; /* only the changes: samples that were sent earlier go on decoding */
            bool clears; /* drop any earlier samples first: they moved to other replicas while this one drained */
        } decode;
    };
};

/* Returns whether the command is one that a scheduler sends, and so carries clients' data. */
static inline bool command_is_scheduled(const struct command *command)
{
    return command->kind == COMMAND_TRAIN || command->kind == COMMAND_DECODE;
}

/* Says that a training pass was refused for lack of memory. */
struct memory_shortage {
    bool occurred;
    /* The pass would fit if all adapters on the worker took no more than this many bytes. */
    size_t adapter_limit;
};

struct reply {
    bool declined; /* the command is a spare that was not carried out, which is no failure */
    bool failed;
    bool changed_nothing; /* the failure is known to have come before any work, unlike that of a lost reply */
    struct error error;
    struct memory_shortage shortage; /* set when COMMAND_TRAIN fails */
    struct step_outcome step;
    uint64_t output_count;
    const float *outputs; /* of a COMMAND_TRAIN's datums: see datum_output_count */
    struct decode_report decoded;
};

/* Each writes or reads a message (see base/codec.h), and returns false if that failed. */
bool command_codec(struct codec *codec, struct command *command);
bool reply_codec(struct codec *codec, struct reply *reply);

/* Writes or reads only the fields that every command begins with. */
void command_header_codec(struct codec *codec, struct command *command);
