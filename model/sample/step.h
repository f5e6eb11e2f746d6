/* A step of decoding: one forward pass over some rows of some sequences. */
#pragma once

#include "model/sample/decoder.h"
#include "model/sample/outputs.h"
#include "model/sample/pages.h"

/* The batch of one step, and the arrays that it points at. Segment i belongs to sequences[i]. The batch stays valid
 * while the sequences go on or are preempted. It does point into their lists of penalties, but those change only after
 * the step has delivered its tokens. */
struct step {
    struct batch batch;
    struct segment segments[DECODER_MAX_STEP_SEQUENCES];
    void *const *window_pages[DECODER_MAX_STEP_SEQUENCES];
    struct sequence *sequences[DECODER_MAX_STEP_SEQUENCES];
    struct preceding_tokens preceding_tokens[DECODER_MAX_STEP_SEQUENCES];
    int32_t tokens[MAX_STEP_ROWS], positions[MAX_STEP_ROWS];
    int32_t rotary_positions[MAX_STEP_ROWS * ROPE_AXES];
    struct image_rows images[MAX_STEP_ROWS];
    const struct adapter *adapters[MAX_STEP_ROWS];
    struct outputs outputs;
    int64_t work;     /* see work.h */
    void **addresses; /* the segments' page tables, end to end; the next step in this structure reuses the memory */
    size_t address_capacity;
};

/* Empties the step. A zeroed structure may be given. */
void step_clear(struct step *step, const struct pages *pages);

/* Adds a segment with the sequence's `chosen_rows`, and its outputs. */
void step_add_segment(struct step *step, struct sequence *sequence);

/* Collective. Gives the segments their page tables, which are valid until a slab is next freed. Fails only for lack of
 * memory. */
bool step_resolve_pages(struct step *step, const struct pages *pages, struct communicator *replica, struct error *err);

void step_free(struct step *step);
