#include "engine/head/isolation.h"

static bool admit(struct isolation *isolation, bool alone)
{
    if (isolation->entered > 0 && (alone || isolation->alone))
        return false;
    isolation->entered++;
    isolation->alone = alone;
    return true;
}

static void grant_tickets(struct isolation *isolation)
{
    for (struct isolation_ticket *first;
         (first = TAILQ_FIRST(&isolation->waiting)) && admit(isolation, first->alone);) {
        TAILQ_REMOVE(&isolation->waiting, first, link);
        first->state = TICKET_GRANTED;
        first->notify(first->context);
    }
}

bool isolation_try_enter(struct isolation *isolation, bool alone)
{
    return TAILQ_EMPTY(&isolation->waiting) && admit(isolation, alone);
}

bool isolation_enter(struct isolation *isolation, struct isolation_ticket *ticket, bool alone)
{
    if (ticket->alone != alone)
        isolation_cancel(isolation, ticket);
    if (ticket->state == TICKET_WAITING)
        return false;
    if (ticket->state == TICKET_GRANTED || isolation_try_enter(isolation, alone)) {
        ticket->state = TICKET_UNUSED;
        return true;
    }
    ticket->state = TICKET_WAITING;
    ticket->alone = alone;
    TAILQ_INSERT_TAIL(&isolation->waiting, ticket, link);
    return false;
}

void isolation_cancel(struct isolation *isolation, struct isolation_ticket *ticket)
{
    if (ticket->state == TICKET_WAITING)
        TAILQ_REMOVE(&isolation->waiting, ticket, link);
    isolation->entered -= ticket->state == TICKET_GRANTED;
    ticket->state = TICKET_UNUSED;
    grant_tickets(isolation);
}

void isolation_leave(struct isolation *isolation)
{
    isolation->entered--;
    grant_tickets(isolation);
}
