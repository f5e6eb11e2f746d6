/* Finds out, before an AdamW step changes anything, whether it would overflow.
 *
 * A step overflows if it would leave a weight or a first moment at OVERFLOW_LIMIT or beyond, or a second moment at the
 * square of that.
 *
 * An adapter keeps upper bounds on its numbers. Those and the gradient's norm nearly always prove that a step is safe,
 * without reading the arrays. Otherwise the host tries the step on each parameter. Either way the answer depends only
 * on the arrays and the step, so every replica, every device and every replay gives the same. */
#pragma once

#include "kernels/device.h"
#include "model/lora/adapter.h"

/* Collective over the replica. `norm` is that of the gradient before it is scaled, and must be finite. If nothing
 * overflows, the caller must take the step, since the adapter's bounds have been advanced.
 *
 * Moments that have overflowed already, which only an unchecked step can cause, are first reset to zero. Their
 * parameters would never move again. */
enum overflow adamw_overflow_check(struct adapter *adapter, const struct adamw *step, double norm);
