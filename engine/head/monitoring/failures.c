#include "engine/head/monitoring/failures.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/random.h"
#include "base/text.h"
#include "base/thread.h"
#include "engine/head/tenants.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define PERIOD_SECONDS 60
#define LINES_PER_PERIOD 60
#define REMEMBER_SECONDS 600 /* the SDK resends a request for five minutes */
#define MAX_WAITING_LINES 256

#define HEX_DIGITS "0123456789abcdef"
#define MAX_PUBLIC_HEX 40 /* a commit has this many digits; a key and the signature of a URL have more */

#define LINE_SIZE (sizeof(struct error) + 384)

/* What one line of the log is to say: a copy of a struct failure, or else how many failures were left out. */
struct line {
    const char *key;
    enum fault fault;
    uint64_t left_out;
    const char *subject;
    char request[FAILURE_NAME_SIZE], id[ID_SIZE];
    struct error error;
};

struct failure_log {
    struct thread writer;
    pthread_mutex_t lock; /* no other lock is taken under it, and it is not held while writing */
    pthread_cond_t wake;
    bool stopping;
    struct key_failures without_key;
    LIST_HEAD(, line_limit) exceeded;
    struct line waiting[MAX_WAITING_LINES]; /* a ring */
    uint64_t added, taken;
};

static const char *const fault_names[FAULTS] = {"client", "server"};

/* Making a client's text fit for the log. */

/* Returns the length of the key or signature that starts at `text`, or 0. A message may quote one that a user has put
 * in the wrong place. */
static size_t secret_length(const char *text, bool starts_word)
{
    static const char *const prefixes[] = {"tml-", "AGE-SECRET-KEY-"};
    for (size_t i = 0; starts_word && i < COUNT_OF(prefixes); i++)
        if (text_starts_with(text, prefixes[i]))
            return strcspn(text, " \"/:,");
    size_t digits = strspn(text, HEX_DIGITS);
    return digits > MAX_PUBLIC_HEX ? digits : 0;
}

/* These are Unicode's separators of lines and paragraphs, and its controls of the direction of text. */
static bool changes_layout(uint32_t code_point)
{
    return (code_point >= 0x2028 && code_point <= 0x202e) || (code_point >= 0x2066 && code_point <= 0x2069);
}

/* Appends the text without its secrets. log_event replaces the ordinary control characters. */
static void append_cleaned(char out[LINE_SIZE], const char *text)
{
    for (const char *at = text; *at;) {
        uint32_t code_point = 0;
        size_t secret = secret_length(at, at == text || !isalnum((unsigned char)at[-1]));
        int length = text_read_utf8(at, &code_point);
        const char *replacement = secret ? "[hidden]" : length == 0 || changes_layout(code_point) ? "?" : NULL;
        if (!text_append(out, LINE_SIZE, "%.*s", replacement ? (int)strlen(replacement) : length,
                         replacement ? replacement : at))
            return;
        at += secret ? secret : (size_t)MAX(length, 1);
    }
}

/* An id stays one word, so that it cannot pass for the rest of a line. */
static void append_id(char out[LINE_SIZE], const char *id)
{
    char word[ID_SIZE];
    text_copy(word, sizeof word, id);
    for (char *at = word; *at; at++)
        if (!isgraph((unsigned char)*at))
            *at = '?';
    append_cleaned(out, word);
}

/* The writer's thread. */

static void write_line(const struct line *line)
{
    char text[LINE_SIZE];
    const char *fault = fault_names[line->fault];
    text_format(text, sizeof text, "%s%s: ", line->key ? "key " : "no key", line->key ? line->key : "");
    if (line->left_out > 0) {
        text_append(text, sizeof text,
                    "%" PRIu64 " more failed request(s) (%s's fault) were left out of the log, which takes %d a minute",
                    line->left_out, fault, LINES_PER_PERIOD);
    } else {
        text_append(text, sizeof text, "%s failed (%s's fault)", line->request, fault);
        if (line->id[0]) {
            text_append(text, sizeof text, " for %s ", line->subject);
            append_id(text, line->id);
        }
        text_append(text, sizeof text, ": ");
        append_cleaned(text, line->error.message);
    }
    log_event(line->fault == FAULT_SERVER ? LOG_ERROR : LOG_INFO, "%s", text);
}

/* Gives the next line that is due, if any. Call with the lock held. */
static bool take_line(struct failure_log *log, struct line *out)
{
    if (log->taken < log->added) {
        *out = log->waiting[log->taken++ % MAX_WAITING_LINES];
        return true;
    }
    for (struct line_limit *limit = LIST_FIRST(&log->exceeded); limit; limit = LIST_NEXT(limit, link)) {
        if (log->stopping || limit->ends_at <= clock_now()) {
            *out = (struct line){limit->key, limit->fault, limit->left_out};
            limit->left_out = 0;
            LIST_REMOVE(limit, link);
            return true;
        }
    }
    return false;
}

static void *writer_thread(void *argument)
{
    struct failure_log *log = argument;
    pthread_mutex_lock(&log->lock);
    for (struct line line;;) {
        if (take_line(log, &line)) {
            pthread_mutex_unlock(&log->lock);
            write_line(&line);
            pthread_mutex_lock(&log->lock);
        } else if (log->stopping) {
            break;
        } else if (LIST_EMPTY(&log->exceeded)) {
            pthread_cond_wait(&log->wake, &log->lock);
        } else {
            clock_wait(&log->wake, &log->lock, 1);
        }
    }
    pthread_mutex_unlock(&log->lock);
    return NULL;
}

struct failure_log *failures_create(struct error *err)
{
    struct failure_log *log = memory_new(1, sizeof *log, err);
    if (!log)
        return NULL;
    pthread_mutex_init(&log->lock, NULL);
    pthread_cond_init(&log->wake, NULL);
    if (thread_start(&log->writer, "failure-log", writer_thread, log, err))
        return log;
    free(log);
    return NULL;
}

void failures_destroy(struct failure_log *log)
{
    if (!log)
        return;
    pthread_mutex_lock(&log->lock);
    log->stopping = true;
    pthread_cond_signal(&log->wake);
    pthread_mutex_unlock(&log->lock);
    thread_join(&log->writer);
    free(log);
}

/* Noting failures. */

/* Returns whether the identity is new to the key, and then remembers it. */
static bool remember(struct key_failures *failures, uint64_t identity, double now)
{
    for (uint64_t i = 0; i < MIN(failures->recent_count, FAILURES_REMEMBERED); i++)
        if (failures->recent[i].identity == identity && now < failures->recent[i].forget_at)
            return false;
    uint64_t slot = failures->recent_count++ % FAILURES_REMEMBERED;
    failures->recent[slot].identity = identity;
    failures->recent[slot].forget_at = now + REMEMBER_SECONDS;
    return true;
}

/* A new period begins only once the writer has reported what the last one left out. */
static void add_line(struct failure_log *log, struct line_limit *limit, const struct failure *failure, double now)
{
    if (limit->ends_at <= now && limit->left_out == 0) {
        limit->ends_at = now + PERIOD_SECONDS;
        limit->written = 0;
    }
    if (limit->written < LINES_PER_PERIOD && log->added - log->taken < MAX_WAITING_LINES) {
        limit->written++;
        struct line *line = &log->waiting[log->added++ % MAX_WAITING_LINES];
        *line = (struct line){limit->key, limit->fault, .subject = failure->subject, .error = *failure->error};
        text_copy(line->request, sizeof line->request, failure->request);
        text_copy(line->id, sizeof line->id, failure->id ? failure->id : "");
        pthread_cond_signal(&log->wake);
    } else if (limit->left_out++ == 0) {
        LIST_INSERT_HEAD(&log->exceeded, limit, link);
        pthread_cond_signal(&log->wake);
    }
}

void failures_note(struct failure_log *log, struct tenant *tenant, const struct failure *failure)
{
    struct key_failures *failures = tenant ? &tenant->failures : &log->without_key;
    enum fault fault = failure->error->kind == ERROR_SERVER ? FAULT_SERVER : FAULT_CLIENT;
    double now = clock_now();
    pthread_mutex_lock(&log->lock);
    if (!failure->identity || remember(failures, failure->identity, now)) {
        struct line_limit *limit = &failures->limits[fault];
        limit->key = tenant ? tenant->name : NULL;
        limit->fault = fault;
        failures->counts[fault]++;
        add_line(log, limit, failure, now);
    }
    pthread_mutex_unlock(&log->lock);
}

uint64_t failures_without_key(const struct failure_log *log)
{
    return log->without_key.counts[FAULT_CLIENT] + log->without_key.counts[FAULT_SERVER];
}

uint64_t failures_identity(const char *id, uint64_t number)
{
    uint64_t hash = random_at(1, number);
    for (size_t i = 0; i < CHECKPOINT_PATH_SIZE && id[i]; i++) /* a client may send a text of any length */
        hash = random_at(hash, (uint8_t)id[i]);
    return hash | 1;
}
