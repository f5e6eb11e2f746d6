#include "engine/head/groups/dispatcher.h"

#include "base/clock.h"
#include "base/thread.h"

#include <stdlib.h>

#define THREADS 4

struct dispatcher {
    struct communicator *world;
    int notice_tag;
    struct thread threads[THREADS];

    pthread_mutex_t lock;
    pthread_cond_t idle_wake, poller_wake;
    TAILQ_HEAD(, channel) ready; /* the channels that are woken and not being served */
    int serving;                 /* how many threads are serving channels */
    int notices_due;
    bool polling;      /* some thread is */
    double last_event; /* when a command was last sent or a notice came, from which on polling slows down */
    bool stopping, stopped;
    struct channel *channels[]; /* by the rank that sends the notice */
};

/* Call with the lock held. Returns whether the channel has joined the ready ones. */
static bool mark_woken(struct channel *channel)
{
    bool joins = !channel->woken && !channel->served;
    if (joins)
        TAILQ_INSERT_TAIL(&channel->dispatcher->ready, channel, link);
    channel->woken = true;
    return joins;
}

void channel_wake(struct channel *channel, bool has_news)
{
    struct dispatcher *dispatcher = channel->dispatcher;
    pthread_mutex_lock(&dispatcher->lock);
    channel->has_news = channel->has_news || has_news;
    if (!dispatcher->stopped && mark_woken(channel))
        pthread_cond_signal(&dispatcher->idle_wake);
    pthread_mutex_unlock(&dispatcher->lock);
}

static struct pending_call *present_call(struct channel *channel)
{
    return &channel->calls[channel->finished % CHANNEL_DEPTH];
}

void channel_send(struct channel *channel, struct command *command)
{
    struct dispatcher *dispatcher = channel->dispatcher;
    bool is_spare = channel_outstanding(channel) > 0;
    command->follows = is_spare ? present_call(channel)->order : 0;
    struct reply unsent = {.declined = is_spare, .failed = !is_spare, .changed_nothing = true};
    if (!workers_begin_call(channel->workers, channel->replica, command, &channel->calls[channel->sent % CHANNEL_DEPTH],
                            &unsent.error)) {
        channel->holds_back = is_spare;
        channel->methods->finish(channel->owner, channel->sent, &unsent);
        return;
    }
    channel->sent++;
    pthread_mutex_lock(&dispatcher->lock);
    dispatcher->notices_due++;
    dispatcher->last_event = clock_now();
    pthread_cond_signal(&dispatcher->poller_wake);
    pthread_mutex_unlock(&dispatcher->lock);
}

/* Neither wait is long: the notice says that the reply is on its way, and that all ranks have received the command. */
static void finish_present(struct channel *channel)
{
    struct received_reply received;
    workers_receive(channel->workers, present_call(channel)->tag, &received);
    workers_end_call(present_call(channel));
    uint64_t number = channel->finished++;
    channel->holds_back = channel_outstanding(channel) > 0 && (received.reply.failed || received.reply.declined);
    channel->methods->finish(channel->owner, number, &received.reply);
    received_reply_free(&received);
}

static bool may_send(struct channel *channel)
{
    return channel_outstanding(channel) == 0 || (channel_outstanding(channel) == 1 && !channel->holds_back &&
                                                 workers_is_only_call(channel->workers, present_call(channel)));
}

/* Call with the lock held, which is released meanwhile. */
static void serve(struct dispatcher *dispatcher, struct channel *channel)
{
    int notices = channel->notices;
    bool has_news = channel->has_news;
    TAILQ_REMOVE(&dispatcher->ready, channel, link);
    channel->notices = 0;
    channel->woken = channel->has_news = false;
    channel->served = true;
    dispatcher->serving++;
    if (!TAILQ_EMPTY(&dispatcher->ready) || (dispatcher->notices_due > 0 && !dispatcher->polling))
        pthread_cond_signal(&dispatcher->idle_wake);
    pthread_mutex_unlock(&dispatcher->lock);

    for (; notices > 0; notices--)
        finish_present(channel);
    if (has_news && channel_outstanding(channel) == CHANNEL_DEPTH)
        workers_withdraw_spare(channel->workers, channel->replica);
    while (may_send(channel) && channel->methods->send(channel->owner))
        continue;

    pthread_mutex_lock(&dispatcher->lock);
    dispatcher->serving--;
    channel->served = false;
    if (channel->woken)
        TAILQ_INSERT_TAIL(&dispatcher->ready, channel, link);
}

/* Takes in one notice, or else pauses. Call with the lock held, which is released meanwhile. */
static void poll_once(struct dispatcher *dispatcher)
{
    dispatcher->polling = true;
    pthread_mutex_unlock(&dispatcher->lock);
    char notice;
    int sender = message_has_arrived(dispatcher->world, ANY_RANK, dispatcher->notice_tag)
                     ? message_receive_struct(dispatcher->world, ANY_RANK, dispatcher->notice_tag, &notice, 0)
                     : -1;
    pthread_mutex_lock(&dispatcher->lock);
    if (sender >= 0) {
        dispatcher->notices_due--;
        dispatcher->last_event = clock_now();
        dispatcher->channels[sender]->notices++;
        (void)mark_woken(dispatcher->channels[sender]);
    } else {
        clock_back_off_waiting(&dispatcher->poller_wake, &dispatcher->lock, dispatcher->last_event);
    }
    dispatcher->polling = false;
}

/* The thread that finds a notice serves its channel too, and leaves the polling to another. A reply thus waits for no
 * thread to wake. */
static void *dispatcher_thread(void *argument)
{
    struct dispatcher *dispatcher = argument;
    pthread_mutex_lock(&dispatcher->lock);
    while (!dispatcher->stopped) {
        if (!TAILQ_EMPTY(&dispatcher->ready))
            serve(dispatcher, TAILQ_FIRST(&dispatcher->ready));
        else if (dispatcher->notices_due > 0 && !dispatcher->polling)
            poll_once(dispatcher);
        else if (dispatcher->stopping && dispatcher->notices_due == 0 && dispatcher->serving == 0)
            dispatcher->stopped = true;
        else
            pthread_cond_wait(&dispatcher->idle_wake, &dispatcher->lock);
    }
    pthread_cond_broadcast(&dispatcher->idle_wake);
    pthread_mutex_unlock(&dispatcher->lock);
    return NULL;
}

void channel_init(struct channel *channel, struct dispatcher *dispatcher, struct workers *workers, int replica,
                  const struct channel_methods *methods, void *owner)
{
    *channel = (struct channel){methods, owner, dispatcher, workers, replica};
    const struct group_layout *layout = workers_layout(workers);
    for (int i = 0; i < layout->ranks_per_replica; i++)
        dispatcher->channels[layout->ranks[replica * layout->ranks_per_replica + i]] = channel;
}

struct dispatcher *dispatcher_create(struct communicator *world, int notice_tag, const char *thread_name,
                                     struct error *err)
{
    struct dispatcher *dispatcher =
        memory_new(1, sizeof *dispatcher + (size_t)communicator_size(world) * sizeof(struct channel *), err);
    if (!dispatcher)
        return NULL;
    *dispatcher = (struct dispatcher){
        .world = world,
        .notice_tag = notice_tag,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .idle_wake = PTHREAD_COND_INITIALIZER,
        .poller_wake = PTHREAD_COND_INITIALIZER,
        .ready = TAILQ_HEAD_INITIALIZER(dispatcher->ready),
    };
    for (int i = 0; i < THREADS; i++) {
        if (!thread_start(&dispatcher->threads[i], thread_name, dispatcher_thread, dispatcher, err)) {
            dispatcher_stop(dispatcher);
            dispatcher_destroy(dispatcher);
            return NULL;
        }
    }
    return dispatcher;
}

void dispatcher_stop(struct dispatcher *dispatcher)
{
    if (!dispatcher)
        return;
    pthread_mutex_lock(&dispatcher->lock);
    dispatcher->stopping = true;
    pthread_cond_signal(&dispatcher->idle_wake);
    pthread_mutex_unlock(&dispatcher->lock);
    for (int i = 0; i < THREADS; i++)
        thread_join(&dispatcher->threads[i]);
}

void dispatcher_destroy(struct dispatcher *dispatcher)
{
    free(dispatcher);
}
