#include "engine/worker/mailbox.h"

#include "base/clock.h"
#include "base/thread.h"

#include <stdlib.h>

/* The next command has a whole command's time to arrive, and polling takes a core from the computation. So the thread
 * polls for it as if it had been waiting for this long already. */
#define UNHURRIED_SECONDS 16e-3

struct mailbox {
    struct communicator *world;
    struct thread thread;
    struct message messages[2]; /* the present command's and the next one's, in turn */
    int present;                /* an index into those */
    uint64_t withdrawn;         /* the order of the last spare that the head has withdrawn */
    struct buffer reply_bytes;  /* always has room for a reply that only says why a command failed */

    pthread_mutex_t lock; /* the thread holds it while it calls MPI */
    pthread_cond_t wake;
    bool closing;

    /* While `delegated` is set, the fields below belong to the thread, and otherwise to the main thread. */
    bool delegated;
    double delegated_at;
    struct pending_send *reply; /* the reply that is on its way, or NULL */
    struct {
        bool received, whole;
        struct error error;
    } next;
};

static void receive_next(struct mailbox *mailbox)
{
    mailbox->next.whole =
        message_receive(mailbox->world, 0, TAG_COMMAND, &mailbox->messages[!mailbox->present], &mailbox->next.error);
    mailbox->next.received = true;
}

/* Returns whether the next command is here, and receives it if it has only begun to arrive. */
static bool poll_next(struct mailbox *mailbox)
{
    if (!mailbox->next.received && message_has_arrived(mailbox->world, 0, TAG_COMMAND))
        receive_next(mailbox);
    return mailbox->next.received;
}

static void *mailbox_thread(void *argument)
{
    struct mailbox *mailbox = argument;
    pthread_mutex_lock(&mailbox->lock);
    while (!mailbox->closing) {
        if (mailbox->delegated && mailbox->reply && message_test(mailbox->reply))
            mailbox->reply = NULL;
        if (!mailbox->delegated || (poll_next(mailbox) && !mailbox->reply))
            pthread_cond_wait(&mailbox->wake, &mailbox->lock);
        else
            clock_back_off_waiting(&mailbox->wake, &mailbox->lock,
                                   mailbox->delegated_at - (mailbox->reply ? 0 : UNHURRIED_SECONDS));
    }
    pthread_mutex_unlock(&mailbox->lock);
    return NULL;
}

static void set_delegated(struct mailbox *mailbox, bool delegated)
{
    pthread_mutex_lock(&mailbox->lock);
    mailbox->delegated = delegated;
    mailbox->delegated_at = clock_now();
    pthread_mutex_unlock(&mailbox->lock);
    if (delegated)
        pthread_cond_signal(&mailbox->wake);
}

bool mailbox_begin_command(struct mailbox *mailbox, struct message **out, struct error *err)
{
    bool was_waiting = mailbox->next.received;
    if (!was_waiting)
        receive_next(mailbox);
    bool whole = mailbox->next.whole;
    if (!whole)
        *err = mailbox->next.error;
    mailbox->next.received = false;
    mailbox->present = !mailbox->present;
    *out = &mailbox->messages[mailbox->present];
    if (was_waiting)
        set_delegated(mailbox, true);
    return whole;
}

/* Waits until the last reply has gone, and gives back the memory of a large one. */
static void finish_reply(struct mailbox *mailbox)
{
    if (mailbox->reply)
        message_wait(mailbox->reply);
    mailbox->reply = NULL;
    struct buffer *bytes = &mailbox->reply_bytes;
    uint8_t *smaller = bytes->capacity > MESSAGE_PART_SIZE ? realloc(bytes->data, MESSAGE_INLINE_SIZE) : NULL;
    if (smaller)
        *bytes = (struct buffer){smaller, 0, MESSAGE_INLINE_SIZE};
}

static void encode_reply(struct mailbox *mailbox, struct reply *reply)
{
    struct buffer *bytes = &mailbox->reply_bytes;
    struct reply failure = {.failed = true};
    bytes->size = 0;
    struct codec writer = codec_writer(bytes, &failure.error);
    if (reply_codec(&writer, reply))
        return;
    error_wrap(&failure.error, "rank %d cannot reply to the head", communicator_rank(mailbox->world));
    bytes->size = 0;
    writer = codec_writer(bytes, &reply->error);
    (void)reply_codec(&writer, &failure);
}

/* Sends the reply, or only begins to if the command is a scheduler's. */
static void send_reply(struct mailbox *mailbox, const struct command *command, struct reply *reply)
{
    const struct buffer *bytes = &mailbox->reply_bytes;
    encode_reply(mailbox, reply);
    if (command_is_scheduled(command)) {
        struct error ignored; /* a blocking send needs no memory */
        message_send(mailbox->world, 0, command->kind == COMMAND_TRAIN ? TAG_TRAINED : TAG_DECODED, "", 0);
        mailbox->reply =
            message_start_send(mailbox->world, &(int){0}, 1, command->tag, bytes->data, bytes->size, &ignored);
    }
    if (!mailbox->reply)
        message_send(mailbox->world, 0, command->tag, bytes->data, bytes->size);
}

void mailbox_end_command(struct mailbox *mailbox, const struct command *command, struct reply *reply)
{
    set_delegated(mailbox, false);
    finish_reply(mailbox);
    if (reply)
        send_reply(mailbox, command, reply);
    message_free(&mailbox->messages[mailbox->present]);
    if (!command_is_scheduled(command) || !poll_next(mailbox))
        finish_reply(mailbox);
}

static void receive_withdrawals(struct mailbox *mailbox)
{
    while (message_has_arrived(mailbox->world, 0, TAG_WITHDRAW))
        message_receive_struct(mailbox->world, 0, TAG_WITHDRAW, &mailbox->withdrawn, sizeof mailbox->withdrawn);
}

bool mailbox_is_withdrawn(struct mailbox *mailbox, const struct command *spare)
{
    receive_withdrawals(mailbox);
    return spare->order <= mailbox->withdrawn;
}

struct mailbox *mailbox_create(struct communicator *world, struct error *err)
{
    struct mailbox *mailbox = memory_new(1, sizeof *mailbox, err);
    if (!mailbox)
        return NULL;
    *mailbox = (struct mailbox){world, .lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
    if (buffer_extend(&mailbox->reply_bytes, MESSAGE_INLINE_SIZE, err) &&
        thread_start(&mailbox->thread, "mailbox", mailbox_thread, mailbox, err))
        return mailbox;
    mailbox_destroy(mailbox);
    return NULL;
}

void mailbox_destroy(struct mailbox *mailbox)
{
    pthread_mutex_lock(&mailbox->lock);
    mailbox->closing = true;
    pthread_cond_signal(&mailbox->wake);
    pthread_mutex_unlock(&mailbox->lock);
    thread_join(&mailbox->thread);
    receive_withdrawals(mailbox); /* one that came too late, which MPI must not be left with */
    buffer_free(&mailbox->reply_bytes);
    free(mailbox);
}
