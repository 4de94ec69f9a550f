// Reads scripts.txt.
#include <ctype.h>

#include "tests/fuzz/stage.h"

enum { MOST_DEFINITIONS = 32 };

static struct definition {
    struct slice name;
    struct buffer text;
} definitions[MOST_DEFINITIONS];
static int definition_count;

static size_t capitals_at(const char *text) { return strspn(text, "ABCDEFGHIJKLMNOPQRSTUVWXYZ"); }

static void expand(const char *text, struct buffer *expanded) {
    for (; *text; text += capitals_at(text) ? capitals_at(text) : 1) {
        const struct definition *found = definitions;
        while (isupper(*text) && (found->name.length != capitals_at(text) ||
                                  memcmp(found->name.bytes, text, found->name.length) != 0))
            CHECK(++found < definitions + definition_count);
        if (isupper(*text)) buffer_append(expanded, found->text.data, found->text.end);
        else buffer_append(expanded, *text == '\n' ? " " : text, 1);
    }
}

void scripts_each(void (*visit)(const char *text, struct reader script)) {
    static char *whole;
    FILE *file = fopen("tests/fuzz/scripts.txt", "re");
    CHECK(file && getdelim(&whole, &(size_t){0}, '\0', file) > 0 && !fclose(file));
    for (char *text = whole, *next; text; text = next) {
        if ((next = strstr(text, "\n\n"))) *next = '\0', next += 2;
        if (*text == '#') continue;
        size_t length = capitals_at(text);
        if (strncmp(text + length, " =", 2) == 0) {
            CHECK(definition_count < MOST_DEFINITIONS);
            expand(text + length + 2, &definitions[definition_count].text);
            definitions[definition_count++].name = (struct slice){text, length};
            continue;
        }
        AUTO_ZONE msgpack_zone *zone = zone_new();
        AUTO_BUFFER struct buffer script = {0};
        expand(text, &script);
        buffer_append(&script, "", 1);
        visit(text, values_parse(script.data, zone));
    }
}
