#include "launcher/placement/hostlist.h"

#include "base/text.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define MAX_HOSTS 16384

struct listed_host *hostlist_find(const struct hostlist *list, const char *name)
{
    for (int i = 0; i < list->count; i++) {
        struct listed_host *host = &list->hosts[i];
        size_t same = 0;
        while (name[same] && name[same] == host->name[same])
            same++;
        if (strchr(".", name[same]) && strchr(".", host->name[same]))
            return host;
    }
    return NULL;
}

bool hostlist_add(struct hostlist *list, const char *name, int ranks, struct error *err)
{
    struct listed_host added = {.ranks = ranks}, *known = hostlist_find(list, name);
    if (known) {
        known->ranks += ranks;
        return true;
    }
    if (!name[0] || !text_copy(added.name, sizeof added.name, name) || list->count == MAX_HOSTS)
        return fail(err, ERROR_USER, "a list may have %d hosts, with names of 1 to %d characters", MAX_HOSTS,
                    HOST_NAME_SIZE - 1);
    if (!buffer_append(&list->memory, &added, sizeof added, err))
        return false;
    list->hosts = (struct listed_host *)list->memory.data;
    list->count++;
    return true;
}

void hostlist_free(struct hostlist *list)
{
    buffer_free(&list->memory);
    *list = (struct hostlist){0};
}

static bool fail_malformed(struct error *err)
{
    return fail(err, ERROR_USER, "it must be a list of hosts such as cpu1,gpu[01-04,07]");
}

/* Adds every name that is `prefix` followed by an expansion of the pattern [text, end). Each level of recursion
 * lengthens the name, so the limit on a name's length bounds the depth. */
// NOLINTNEXTLINE(misc-no-recursion)
static bool expand(struct hostlist *list, const char *prefix, const char *text, const char *end, int ranks,
                   struct error *err)
{
    char name[2 * HOST_NAME_SIZE];
    const char *open = memchr(text, '[', (size_t)(end - text)),
               *close = open ? memchr(open, ']', (size_t)(end - open)) : NULL;
    if (!open)
        return text_format(name, sizeof name, "%s%.*s", prefix, (int)(end - text), text) && !strpbrk(name, "] ")
                   ? hostlist_add(list, name, ranks, err)
                   : fail_malformed(err);
    for (char *next = (char *)open; close && isdigit((unsigned char)next[1]);) {
        int digits = (int)strspn(next + 1, "0123456789");
        long first = strtol(next + 1, &next, 10), last = *next == '-' ? strtol(next + 1, &next, 10) : first;
        if (last < first || last - first > MAX_HOSTS || digits > 9)
            break;
        for (long number = first; number <= last; number++) {
            if (!text_format(name, sizeof name, "%s%.*s%0*ld", prefix, (int)(open - text), text, digits, number))
                return fail_malformed(err);
            if (!expand(list, name, close + 1, end, ranks, err))
                return false;
        }
        if (*next != ',')
            return next == close || fail_malformed(err);
    }
    return fail_malformed(err);
}

bool hostlist_parse(struct hostlist *list, const char *text, struct error *err)
{
    for (const char *end = text;; text = ++end) {
        for (bool inside = false; *end && (inside || !strchr(",:", *end)); end++)
            inside = *end == '[' || (inside && *end != ']');
        char *after = (char *)end;
        long ranks = *end == ':' ? strtol(end + 1, &after, 10) : 0;
        if ((*end == ':' && (ranks < 1 || ranks > 1 << 16)) || !strchr(",", *after))
            return fail_malformed(err);
        if (!expand(list, "", text + strspn(text, " "), end, (int)ranks, err))
            return false;
        end = after;
        if (!*end)
            return true;
    }
}

bool hostlist_format(const struct hostlist *list, bool with_ranks, struct buffer *out, struct error *err)
{
    for (int i = 0; i < list->count; i++) {
        char item[HOST_NAME_SIZE + 16];
        if (with_ranks && list->hosts[i].ranks == 0)
            continue;
        text_format(item, sizeof item, "%s%s", i ? "," : "", list->hosts[i].name);
        if (with_ranks)
            text_append(item, sizeof item, ":%d", list->hosts[i].ranks);
        if (!buffer_append(out, item, strlen(item), err))
            return false;
    }
    return buffer_terminate(out, err);
}
