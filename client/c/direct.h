// Runs a small step that copies in this process, where asking the daemon would cost much of the
// time. The board shows afterwards whether a write got in between, and then the daemon is asked.
#pragma once

#include "client/c/value.h"

// For a step with one result. Gives STATUS_DEFER where the daemon must run it.
tensord_status derive_directly(tensord_store *store, const struct moment *sources, size_t count,
                               const struct step *step, tensord_value **result);
