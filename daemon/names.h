// The operations on names.
#pragma once

#include "daemon/request.h"

struct name {
    char chars[TENSORD_MAX_NAME + 1];
    bool is_none;
};

// Writes `[record, slot, revision, version, hold, tree]`, with its kind last if it is a service.
tensord_status reply_record(struct request *request, struct record *record, bool readonly);

// Reads `name or nil, exist_ok`. Sets `*existing`, borrowed, if that is to be used instead.
tensord_status read_new_name(struct request *request, const struct service_kind *kind,
                             struct name *name, struct record **existing);
// These take over their object, name it and write its record: if `is_brief`, with nil for the tree.
tensord_status reply_new_record(struct request *request, struct record *record, bool names,
                                bool is_brief);
tensord_status reply_new_service(struct request *request, const struct name *name,
                                 struct service *service);
