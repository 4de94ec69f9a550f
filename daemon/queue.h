// Bounded queues of TensorDicts. An item belongs to the queue from the moment that it is put.
#pragma once

#include "daemon/connection.h"

// Counts the connection as dead in each queue that it has put to and not finished.
void queues_forget(struct connection *connection);
