/* Runs decoding steps through the pipeline stages of a replica, with as many in flight as there are stages.
 *
 * The ranks advance together in "ticks". In each, a new step may begin, every stage computes one step, the last stage
 * gives all ranks its cells, and the others pass their residual stream on. With three stages:
 *
 *     tick       0  1  2  3  4
 *     stage 0:   A  B  C  D  E
 *     stage 1:      A  B  C  D
 *     stage 2:         A  B  C      so D can be the step with the tokens that A has drawn
 *
 * Every stage computes the steps, and makes the copies between them (copies.h), in the order in which they were asked
 * for. To later steps, one that has begun has therefore already written its pages and states: they may continue from
 * those, or overwrite them after a preemption. Only its cells come late. With one stage they come in the same tick.
 *
 * Steps stay in flight from one command to the next. They need the pass buffer, which holds their streams, and the
 * memory of their pages, states and adapters. The pipeline must be drained before any of those is freed, or the pass
 * buffer is put to another use: see memory_pool_drain_steps. */
#pragma once

#include "model/sample/graphs.h"
#include "model/sample/step.h"

struct step_slot;

struct step_pipeline {
    struct model *model;
    struct copies *copies;   /* the cache's, which have been asked for since the last step began */
    struct step_slot *slots; /* [stages]: a ring, of which each tick takes the next */
    int next_slot;
    uint64_t ticks; /* for the log; those of draining count too */
    struct graphs graphs;
};

/* Fails only for lack of memory, on some ranks perhaps. The pipeline must be destroyed even then. */
bool step_pipeline_create(struct step_pipeline *pipeline, struct model *model, struct copies *copies,
                          struct error *err);
void step_pipeline_destroy(struct step_pipeline *pipeline);

/* Returns the structure that the caller fills with the step of the next tick. */
struct step *step_pipeline_next(const struct step_pipeline *pipeline);

/* Collective. Reserves the pass buffer for that step, which may take memory from the KV cache. */
bool step_pipeline_reserve(struct step_pipeline *pipeline, struct error *err);

/* Collective. Runs a tick, in which the next step `begins` or is left out. Returns the step that began stages - 1 calls
 * ago, if one did, or else NULL. Its `outputs.cells` hold its results, until it is filled again. */
const struct step *step_pipeline_tick(struct step_pipeline *pipeline, bool begins);

/* Collective. Computes the steps in flight to their end, and makes all copies. step_pipeline_tick still returns each
 * step when it otherwise would have, so draining changes no decision, and may come in the middle of one. */
void step_pipeline_drain(struct step_pipeline *pipeline);

/* Collective. Drains the pipeline, and forgets the steps that have not been returned. */
void step_pipeline_clear(struct step_pipeline *pipeline);
