/* The pattern is read once, from left to right. Each piece of it turns the set of positions in the name at which a
 * match may be before the piece into the set of those after it. */
#include "model/files/name_pattern.h"

#include <ctype.h>
#include <string.h>

#define MAX_NAME 127 /* so that a set of positions has 128 bits; longer names match nothing */
#define MAX_DEPTH 16

__extension__ typedef unsigned __int128 positions;

struct matcher {
    const char *pattern; /* what is left of it */
    const char *name;
    size_t length;
    bool has_alternatives; /* without any, the first mismatch settles it */
};

static bool escape_matches(char escape, char letter)
{
    return escape == 'd'   ? isdigit((unsigned char)letter)
           : escape == 'w' ? isalnum((unsigned char)letter) || letter == '_'
                           : escape == letter;
}

/* Returns whether the letter matches the literal, escape, dot or class in [atom, end). */
static bool atom_matches(const char *atom, const char *end, char letter)
{
    if (*atom != '[')
        return *atom == '.' || (*atom == '\\' ? escape_matches(atom[1], letter) : *atom == letter);
    bool negated = atom[1] == '^', found = false;
    for (const char *at = atom + 1 + negated; at < end - 1;) {
        bool is_escape = *at == '\\', is_range = !is_escape && at + 2 < end - 1 && at[1] == '-';
        found |= is_escape ? escape_matches(at[1], letter) : letter >= *at && letter <= at[is_range ? 2 : 0];
        at += is_range ? 3 : is_escape ? 2 : 1;
    }
    return found != negated;
}

static bool take(struct matcher *m, char letter)
{
    bool found = *m->pattern == letter;
    m->pattern += found;
    return found;
}

/* Reads an atom that stands for one letter, and any * or + after it. */
static positions match_letters(struct matcher *m, positions before)
{
    const char *atom = m->pattern;
    m->pattern += *atom == '[' ? strcspn(atom, "]") : *atom == '\\';
    m->pattern += *m->pattern != '\0';
    const char *end = m->pattern;
    bool optional = take(m, '*'), repeats = optional || take(m, '+');
    positions after = optional ? before : 0;
    for (size_t i = 0; i < m->length && (before >> i) > 0; i++) {
        if (before >> i & 1 && atom_matches(atom, end, m->name[i])) {
            after |= (positions)2 << i;
            before |= (positions)(repeats ? 2 : 0) << i;
        }
    }
    if (repeats)
        (void)take(m, '?'); /* a lazy repetition matches the same names */
    return after;
}

/* Reads alternatives up to the end of a group or of the pattern. */
static positions match_group(struct matcher *m, positions before, int depth) /* NOLINT(misc-no-recursion): bounded */
{
    positions done = 0, now = before;
    while (*m->pattern && !take(m, ')') && (now || depth > 0 || m->has_alternatives)) {
        positions previous = now;
        if (take(m, '|')) {
            done |= now;
            now = before;
        } else if (take(m, '(')) {
            m->pattern += strncmp(m->pattern, "?:", 2) == 0 ? 2 : 0;
            now = depth < MAX_DEPTH ? match_group(m, now, depth + 1) : 0;
        } else if (take(m, '^')) {
            now &= 1;
        } else if (take(m, '$')) {
            now &= (positions)1 << m->length;
        } else {
            now = match_letters(m, now);
        }
        now |= take(m, '?') ? previous : 0;
    }
    return done | now;
}

bool name_pattern_matches(const char *pattern, const char *name, bool whole_parts)
{
    struct matcher m = {pattern, name, strlen(name), strchr(pattern, '|') != NULL};
    positions ends = m.length <= MAX_NAME ? match_group(&m, 1, 0) : 0;
    for (size_t i = 0; ends && i <= m.length; i++)
        if (ends >> i & 1 && (!whole_parts || i == m.length || name[i] == '.' || (i > 0 && name[i - 1] == '.')))
            return true;
    return false;
}
