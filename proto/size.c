#include "proto/size.h"

#include <ctype.h>
#include <string.h>

// By hand, since strtod follows the locale of whichever program links this.
static double read_decimal(const char **text) {
    double value = 0;
    for (; isdigit((unsigned char)**text); ++*text) value = 10 * value + (**text - '0');
    if (**text != '.') return value;
    double scale = 1;
    for (++*text; isdigit((unsigned char)**text); ++*text, scale *= 10)
        value = 10 * value + (**text - '0');
    return value / scale;
}

tensord_status size_parse(const char *text, int64_t *bytes) {
    static const char prefixes[] = "KMGT";
    const char *unit = text;
    double value = read_decimal(&unit);
    unit += strspn(unit, " ");
    const char *prefix = *unit ? strchr(prefixes, toupper((unsigned char)*unit)) : NULL;
    if (prefix) unit++;
    bool ends_in_b = strcasecmp(unit, "B") == 0;
    bool known = ends_in_b || !*unit || (prefix && strcasecmp(unit, "iB") == 0);
    for (const char *at = prefixes; prefix && at <= prefix; at++) value *= ends_in_b ? 1000 : 1024;
    if (!known || !(value >= 1 && value < 0x1p60))
        return FAIL(TENSORD_E_VALUE, "%s is not a size such as 4GiB, 500MB or 1048576",
                    QUOTED(text));
    *bytes = (int64_t)value;
    return TENSORD_OK;
}
