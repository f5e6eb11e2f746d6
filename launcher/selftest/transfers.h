/* Checks of transfers: to and from a device, and between ranks. They need MPI, so the unit tests leave them out. */
#pragma once

#include "collectives/tensors.h"
#include "launcher/selftest/checks/harness.h"

extern const struct check transfer_checks[];
