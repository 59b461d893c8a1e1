/* Hands calls to standin_cann/dispatch.py, starting an interpreter if the program has none. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "standin.h"

#define PYTHON(type, name) ((type(*)())dlsym(RTLD_DEFAULT, #name))

int (*standin_callback)(const char *name, const word *words);
static char recent_error[4096];

void standin_set_error(const char *text) { snprintf(recent_error, sizeof recent_error, "%s", text); }

/* As in CANN, reading the message clears it. */
const char *aclGetRecentErrMsg(void) {
    static __thread char taken[sizeof recent_error];
    snprintf(taken, sizeof taken, "%s", recent_error);
    recent_error[0] = 0;
    return taken;
}

int standin_missing(const char *name) {
    snprintf(recent_error, sizeof recent_error, "the stand-in does not implement %s", name);
    return 500000;
}

static void embed_python(void) {
    if (PYTHON(int, Py_IsInitialized)) return;
    if (!dlopen(LIBPYTHON, RTLD_NOW | RTLD_GLOBAL)) {
        fprintf(stderr, "the stand-in needs a shared libpython: %s\n", dlerror());
        abort();
    }
    ((void (*)(int))dlsym(RTLD_DEFAULT, "Py_InitializeEx"))(0);
    ((int (*)(const char *))dlsym(RTLD_DEFAULT, "PyRun_SimpleString"))(
        "import site; site.addsitedir('" SITE_PACKAGES "')");
    PYTHON(void *, PyEval_SaveThread)();
}

int standin_call(const char *name, const word *words) {
    if (!standin_callback) {
        static pthread_once_t once = PTHREAD_ONCE_INIT;
        pthread_once(&once, embed_python);
        int state = PYTHON(int, PyGILState_Ensure)();
        ((int (*)(const char *))dlsym(RTLD_DEFAULT, "PyRun_SimpleString"))("__import__('standin_cann.dispatch')");
        ((void (*)(int))dlsym(RTLD_DEFAULT, "PyGILState_Release"))(state);
    }
    return standin_callback ? standin_callback(name, words) : standin_missing(name);
}
