/* A dispatcher drives the train schedulers or the decode schedulers of all groups, with a few threads however many
 * replicas there are.
 *
 * A scheduler has a channel to each replica. The dispatcher serves a channel when it is woken or has a reply: it hands
 * over the replies, and then asks for commands. One thread at a time serves a channel, so that thread owns the
 * scheduler's state for the replica. A slow channel holds up one thread, and the others go on. While replies are due,
 * one of the free threads polls for the notices that announce them, with a single probe for all replicas.
 *
 * A channel has up to two commands outstanding: the present one, and a spare that waits behind it (engine/command.h).
 * A replica gets a spare only while the present command is all that it has. The spare is withdrawn when the replica is
 * sent anything else, or when new work reaches the channel, so nothing waits for longer than it would without. */
#pragma once

#include "engine/head/groups/workers.h"

#include <sys/queue.h>

#define CHANNEL_DEPTH 2

/* The dispatcher calls these with no lock held. A channel numbers its commands from 0, and finishes them in order. */
struct channel_methods {
    /* Makes a command and calls channel_send, or returns false if there is nothing to send. It is always called when
     * the channel is served and has no command outstanding. */
    bool (*send)(void *owner);

    /* Takes in the reply to a command. If the command could not be sent, the reply is a failed or a declined one. */
    void (*finish)(void *owner, uint64_t number, const struct reply *reply);
};

struct channel {
    const struct channel_methods *methods;
    void *owner;
    struct dispatcher *dispatcher;
    struct workers *workers;
    int replica;

    /* These belong to the thread that serves the channel. */
    uint64_t sent, finished; /* how many commands; so also the numbers of the next one and of the present one */
    struct pending_call calls[CHANNEL_DEPTH];
    bool holds_back; /* a command was not carried out, so nor would a spare be that is sent now */

    /* These are guarded by the dispatcher's lock. */
    TAILQ_ENTRY(channel) link;
    int notices;
    bool woken, served, has_news;
};

/* `notice_tag` is the tag of the notices for the dispatcher's kind of command. */
struct dispatcher *dispatcher_create(struct communicator *world, int notice_tag, const char *thread_name,
                                     struct error *err);

/* Waits until no channel has anything left to do, and ends the threads. From then on, waking a channel does nothing,
 * and channels may be freed. Both functions accept NULL. */
void dispatcher_stop(struct dispatcher *dispatcher);
void dispatcher_destroy(struct dispatcher *dispatcher);

void channel_init(struct channel *channel, struct dispatcher *dispatcher, struct workers *workers, int replica,
                  const struct channel_methods *methods, void *owner);

/* Has the channel served once more. With `has_news`, its spare is out of date and is withdrawn. Any thread may call
 * this, also with the engine's lock held. */
void channel_wake(struct channel *channel, bool has_news);

/* Only the channel's methods may call the functions below. */

static inline int channel_outstanding(const struct channel *channel)
{
    return (int)(channel->sent - channel->finished);
}

/* Sends the channel's next command, which is a spare if another is outstanding. It does not wait for the replica, and
 * keeps nothing that the command points to. */
void channel_send(struct channel *channel, struct command *command);
