/* Finds out, before a Dimuon step changes anything, whether it would overflow.
 *
 * A step overflows if it would leave an element of the momentum at 1e38 or beyond. The rule squares the momentum only
 * in double precision, so it may have almost the whole range of fp32. A step also overflows if it could take a weight
 * to OVERFLOW_LIMIT, were a matrix's whole change to fall on that weight.
 *
 * As for AdamW, the adapter's bounds nearly always prove that a step is safe, and otherwise the host reads the arrays.
 * Either way the answer depends only on the arrays and the step. */
#pragma once

#include "model/lora/adapter.h"

/* Collective over the replica. `gradient_norm` is from before the gradient is scaled, and must be finite. No matrix may
 * change by more than `step_norm`. If nothing overflows, the caller must take the step, since the adapter's bounds have
 * been advanced. */
enum overflow dimuon_overflow_check(struct adapter *adapter, const struct momentum_update *update, double gradient_norm,
                                    double step_norm);
