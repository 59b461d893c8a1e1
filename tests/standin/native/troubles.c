/* A dead card, for tests/standin/troubles.py. */
#include <stdlib.h>
#include <string.h>

#include "standin.h"

enum { DEVICE_SETUP_FAILED = 507033 };

int standin_open_card(int device) {
    const char *dead = getenv("STANDIN_DEAD_CARD"), *visible = getenv("ASCEND_RT_VISIBLE_DEVICES");
    for (int skipped = 0; visible && skipped < device; skipped++) visible = strchr(visible, ',') + 1;
    if (!dead || atoi(dead) != (visible ? atoi(visible) : device)) return 0;
    standin_set_error("EL9999: The device does not answer.");
    return DEVICE_SETUP_FAILED;
}
