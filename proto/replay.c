#include "proto/replay.h"

#include "proto/key.h"

enum { RING_BYTES = 128 << 10, ROOMY_ENTRIES = 16, ROOMY_BYTES = 2 << 20, FEWEST_ENTRIES = 2 };

void write_settings(struct writer *writer, const tensord_replay_settings *settings) {
    write_list(writer, 8);
    write_int(writer, settings->capacity);
    write_uint(writer, settings->sampler);
    write_uint(writer, settings->remover);
    write_int(writer, settings->max_samples);
    write_int(writer, settings->n_step);
    write_double(writer, settings->alpha);
    write_double(writer, settings->eps);
    write_double(writer, settings->gamma);
}

tensord_status read_settings(struct reader *reader, tensord_replay_settings *settings) {
    struct reader fields = read_list(reader);
    settings->capacity = read_int(&fields);
    uint64_t sampler = read_uint(&fields);
    uint64_t remover = read_uint(&fields);
    fields.failed |= sampler > TENSORD_SAMPLE_OLDEST || remover > TENSORD_REMOVE_LOWEST;
    settings->sampler = (tensord_sampler)sampler;
    settings->remover = (tensord_remover)remover;
    settings->max_samples = read_int(&fields);
    settings->n_step = read_int(&fields);
    settings->alpha = read_double(&fields);
    settings->eps = read_double(&fields);
    settings->gamma = read_double(&fields);
    return read_end(&fields, "settings");
}

void write_limits(struct writer *writer, const tensord_replay_limits *limits) {
    write_list(writer, 3);
    write_int(writer, limits->min_size);
    write_double(writer, limits->samples_per_insert);
    write_int(writer, limits->lead);
}

tensord_status read_limits(struct reader *reader, tensord_replay_limits *limits) {
    struct reader fields = read_list(reader);
    limits->min_size = read_int(&fields);
    limits->samples_per_insert = read_double(&fields);
    limits->lead = read_int(&fields);
    return read_end(&fields, "limits");
}

void write_rules(struct writer *writer, const tensord_key_rule *rules, size_t count) {
    write_list(writer, count);
    for (size_t at = 0; at < count; at++) {
        const tensord_key_rule *rule = &rules[at];
        write_list(writer, 4);
        write_uint(writer, rule->kind);
        write_key(writer, rule->key);
        write_key(writer, rule->base);
        write_int(writer, rule->frames);
    }
}

void write_packing(struct writer *writer, const struct packing *packing,
                   struct block_names *names) {
    write_tree(writer, packing->model, names);
    write_list(writer, (size_t)packing->field_count);
    for (int at = 0; at < packing->field_count; at++) {
        const struct field *field = &packing->fields[at];
        write_ints(writer, 3, (int64_t[]){field->roles, field->group, field->depth});
    }
}

tensord_status read_packing(struct reader *reader, struct block_names *names,
                            struct packing *packing) {
    AUTO_NODE struct node *model = NULL;
    TRY(read_tree(reader, names, NULL, &model));
    TRY(packing_begin(packing, model));
    struct reader list = read_list(reader);
    for (int at = 0; at < packing->field_count; at++) {
        int64_t numbers[3] = {0};
        read_ints(&list, 3, numbers);
        packing->fields[at].roles = (unsigned)numbers[0];
        packing->fields[at].group = (int)numbers[1];
        packing->fields[at].depth = (int)numbers[2];
    }
    TRY(read_end(&list, "list of fields"));
    return packing_finish(packing);
}

static bool is_array(const struct node *leaf, tensord_dtype dtype, int most_dims) {
    return is_leaf(leaf) && leaf->dtype == dtype && leaf->ndim && leaf->ndim <= most_dims &&
           leaf_is_contiguous(leaf);
}

static tensord_status check_blocks(const struct node *extras) {
    const struct node *blocks = dict_find(extras, "blocks");
    bool is_sound = blocks && blocks->kind == TENSORD_DICT && blocks->count;
    for (int at = 0; is_sound && at < blocks->count; at++)
        is_sound = is_array(blocks->children[at], TENSORD_UINT8, 1);
    if (!is_sound) return FAIL(TENSORD_E_PROTOCOL, "malformed blocks");
    return extras_expect(extras, "starts", blocks->count);
}

tensord_status read_extras(struct reader *reader, struct block_names *names, struct node **extras) {
    static const struct known {
        const char *name;
        tensord_dtype dtype;
        bool needs_blocks;
    } known[] = {{"ids", TENSORD_INT64},
                 {"previous", TENSORD_INT64},
                 {"priorities", TENSORD_FLOAT64},
                 {"rarities", TENSORD_FLOAT64},
                 {"starts", TENSORD_INT64},
                 {"picked", TENSORD_INT64, true},
                 {"addresses", TENSORD_INT64, true}};
    TRY(read_tree(reader, names, NULL, extras));
    if ((*extras)->kind != TENSORD_DICT) return FAIL(TENSORD_E_PROTOCOL, "malformed extras");
    bool needs_blocks = false;
    for (int at = 0; at < (*extras)->count; at++) {
        const char *name = branch_key(*extras, at);
        const struct node *leaf = (*extras)->children[at];
        const struct known *entry = known;
        const struct known *end = known + sizeof known / sizeof *known;
        while (entry < end && strcmp(entry->name, name) != 0) entry++;
        if (entry == end) continue;
        int most_dims = entry == known ? 2 : 1; // the ids of windows have two
        if (!is_array(leaf, entry->dtype, most_dims) || leaf->device)
            return FAIL(TENSORD_E_PROTOCOL, "malformed %s", name);
        needs_blocks |= entry->needs_blocks;
    }
    return needs_blocks ? check_blocks(*extras) : TENSORD_OK;
}

tensord_status extras_expect(const struct node *extras, const char *name, int64_t count) {
    const struct node *leaf = dict_find(extras, name);
    if (leaf && (count < 0 || node_numel(leaf) == count)) return TENSORD_OK;
    return FAIL(TENSORD_E_PROTOCOL, "a reply lacks %s", name);
}

static int64_t round_up(int64_t bytes, int64_t unit) { return (bytes + unit - 1) & -unit; }

struct ring_geometry ring_geometry_of(const struct packing *packing, bool on_gpu) {
    struct ring_geometry geometry;
    geometry.codes =
        (int64_t)sizeof(struct entry) + packing->reward_count * (int64_t)sizeof(double);
    geometry.row =
        round_up(geometry.codes + packing->frame_count * (int64_t)sizeof(frame_code), CELL_UNIT);
    geometry.entry_bytes = geometry.frames = geometry.row + (on_gpu ? 0 : packing->widths[0]);
    for (int at = 0; at < packing->frame_count; at++)
        geometry.entry_bytes += packing->widths[frame_field(packing, at)->group];

    geometry.capacity = RING_BYTES / geometry.entry_bytes;
    if (geometry.capacity < ROOMY_ENTRIES) geometry.capacity = ROOMY_ENTRIES;
    if (geometry.entry_bytes > ROOMY_BYTES / ROOMY_ENTRIES)
        geometry.capacity = FEWEST_ENTRIES + ROOMY_BYTES / geometry.entry_bytes;
    geometry.block_bytes =
        (int64_t)sizeof(struct step_ring) + geometry.capacity * geometry.entry_bytes;
    return geometry;
}
